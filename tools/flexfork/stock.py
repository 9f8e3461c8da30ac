"""Finds a release's unpatched files, and downloads them only if they are not at hand."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from flexfork.git import git, git_text, GitError
from flexfork.series import Series
from flexfork.upstream import find_installed, SourceCheckout, TorchFolder, Upstream
from flexfork.wheel_source import download_wheel, open_wheel
from flexfork.workspace import BASE_TAG, default_folder, is_workspace


class _WorkspaceBase(Upstream):
    def __init__(self, location: Path, base: str) -> None:
        self.location, self._base = location, base

    def read(self, name: str) -> bytes | None:
        try:
            return git(self.location, "cat-file", "blob", f"{BASE_TAG}:{name}")
        except GitError:
            return None

    def names(self) -> list[str]:
        listing = git_text(self.location, "ls-tree", "-r", "--name-only", BASE_TAG)
        return listing.splitlines()

    def version(self) -> str:
        return self._base


def installed_stock(release: str) -> TorchFolder | None:
    installed = find_installed()
    if installed and installed.base() == release and installed.stamp() is None:
        return installed
    return None


def open_origin(origin: Path) -> AbstractContextManager[Upstream]:
    """What `--from` names: a wheel, or a checkout of PyTorch."""
    return (
        nullcontext(SourceCheckout(origin)) if origin.is_dir() else open_wheel(origin)
    )


def stock_files(release: str, origin: Path | None) -> AbstractContextManager[Upstream]:
    if origin:
        return open_origin(origin)
    installed = installed_stock(release)
    return nullcontext(installed) if installed else download_wheel(release)


def few_stock_files(
    series: Series, base: str, origin: Path | None = None
) -> AbstractContextManager[Upstream]:
    """`stock_files` for a reader of a few, whom the base's workspace can serve too."""
    folder = default_folder(series, base)
    if origin is None and not installed_stock(base) and is_workspace(folder):
        return nullcontext(_WorkspaceBase(folder, base))
    return stock_files(base, origin)
