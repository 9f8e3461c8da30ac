"""Checks that the project's files and its series agree."""

from flexfork.files import scratch_folder, write_tree
from flexfork.maintaining.refresh import project_files
from flexfork.maintaining.workspace import create_workspace
from flexfork.patching import pristine_inputs
from flexfork.series import Series, SERIES_FILE
from flexfork.stamp import VERSION_PATH
from flexfork.upstream import TorchFolder, Upstream


def ownership_faults(series: Series) -> list[str]:
    owned = {SERIES_FILE}.union(
        *(p.project_files(series.bases) for p in series.patches)
    )
    present = {
        path.relative_to(series.root).as_posix()
        for folder in ("patches", "torch_overlay", "test")
        for path in (series.root / folder).rglob("*")
        if path.is_file()
        and path.parent.name != "__pycache__"
        and not path.is_relative_to(series.root / "test/tools")
    }
    return [f"{path} belongs to no patch" for path in sorted(present - owned)] + [
        f"{path} is missing" for path in sorted(owned - present)
    ]


def round_trip_faults(series: Series, upstream: Upstream) -> list[str]:
    # The files that no patch edits would only cost time.
    stock = pristine_inputs(series, upstream, series.patches)
    stock[VERSION_PATH] = f"__version__ = {upstream.version()!r}\n".encode()
    with scratch_folder() as scratch:
        write_tree(scratch / "stock", stock)
        create_workspace(series, TorchFolder(scratch / "stock"), scratch / "workspace")
        files = project_files(series, scratch / "workspace")
    return [
        f"{path} changes under `flexfork edit` then `flexfork refresh`"
        for path, content in files.items()
        if content != series.read(path)
    ]
