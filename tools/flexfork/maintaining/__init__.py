"""For maintainers of the series: workspaces, generated files and ports."""
