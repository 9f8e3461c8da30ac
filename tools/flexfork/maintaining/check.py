"""Checks that the project's files and its series agree."""

from flexfork.files import scratch_folder
from flexfork.maintaining.refresh import project_files
from flexfork.maintaining.workspace import create_workspace
from flexfork.series import Series, SERIES_FILE
from flexfork.upstream import Upstream


def ownership_faults(series: Series) -> list[str]:
    owned = {SERIES_FILE}
    for patch in series.patches:
        owned.update((patch.metadata_path, patch.message_path))
        owned.update(
            patch.test_files(), (f"torch_overlay/{name}" for name in patch.overlay)
        )
        owned.update(
            patch.diff_path(base) for base in series.bases if patch.has_diff(base)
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
    with scratch_folder() as scratch:
        create_workspace(series, upstream, scratch / "workspace")
        files = project_files(series, scratch / "workspace")
    return [
        f"{path} changes under `flexfork edit` then `flexfork refresh`"
        for path, content in files.items()
        if content != series.read(path)
    ]
