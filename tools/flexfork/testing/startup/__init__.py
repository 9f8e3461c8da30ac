"""Goes on the PYTHONPATH of tests, so that it reaches the ranks that they spawn."""
