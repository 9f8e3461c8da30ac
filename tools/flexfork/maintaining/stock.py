"""Finds a release's unpatched files, and downloads them only if they are not at hand."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from flexfork.building.wheel_source import download_wheel, open_wheel
from flexfork.maintaining.workspace import (
    default_folder,
    is_workspace,
    WorkspaceBase,
)
from flexfork.series import Series
from flexfork.upstream import find_installed, SourceCheckout, TorchFolder, Upstream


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
        return nullcontext(WorkspaceBase(folder, base))
    return stock_files(base, origin)
