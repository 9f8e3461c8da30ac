"""Which tests a change to the project can affect."""

from dataclasses import dataclass

from flexfork.errors import FlexforkError
from flexfork.git import git, git_text, GitError
from flexfork.series import Patch, Series, SERIES_FILE


# What the tests in test/tools run.
_TOOL = (
    *("tools/", "test/tools/", "examples/", "benchmarks/", SERIES_FILE),
    *("CMakeLists.txt", "MANIFEST.in", "pyproject.toml", "setup.py"),
)


@dataclass(frozen=True)
class Changes:
    since: str
    touched: list[Patch]
    dependents: list[Patch]
    tool: bool

    def __str__(self) -> str:
        names = [patch.name for patch in self.touched] + ["the tool"] * self.tool
        text = f"Changed since {self.since}: {', '.join(names) or 'nothing with tests'}"
        if self.dependents:
            text += f"\nThese need them: {', '.join(p.name for p in self.dependents)}"
        return text


def _fork_point(series: Series, revision: str) -> str | None:
    try:
        return git_text(series.root, "merge-base", "--end-of-options", revision, "HEAD")
    except GitError:
        return None


def _start(series: Series, since: str | None) -> tuple[str, str]:
    """By default where this branch left main, or where main left its remote."""
    try:
        git(series.root, "rev-parse", "HEAD")
        is_main = git_text(series.root, "branch", "--show-current") == "main"
    except GitError as error:
        raise FlexforkError(
            f"--changed needs a git checkout of flexfork, with a commit ({error})."
        ) from None
    defaults = ["@{upstream}"] if is_main else ["main", "origin/main", "@{upstream}"]
    for revision in [*defaults, "HEAD"] if since is None else [since]:
        if commit := _fork_point(series, revision):
            return revision, commit
    raise FlexforkError(
        f"git knows no revision {since!r} that shares history with HEAD. Name one, such as HEAD~3."
    )


def find_changes(series: Series, since: str | None) -> Changes:
    revision, commit = _start(series, since)
    listed = git(series.root, "diff", "--name-only", "--no-renames", "-z", commit, "--")
    listed += git(series.root, "ls-files", "--others", "--exclude-standard", "-z")
    paths = set(listed.decode(errors="replace").split("\0"))
    touched = [p for p in series.patches if paths & p.project_files(series.bases)]
    dependents = [
        patch
        for patch in series.patches
        if patch not in touched
        and any(p in touched for p in series.tested_with([patch]))
    ]
    return Changes(
        revision, touched, dependents, any(p.startswith(_TOOL) for p in paths)
    )
