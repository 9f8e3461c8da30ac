"""A git repository of a base's Python files, with one commit for each patch."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from pathlib import Path

from flexfork.errors import FlexforkError
from flexfork.files import replace_files, staged, write_tree
from flexfork.git import blob_id, create_repository, git, git_text, GitError
from flexfork.patching import apply_diff, pristine_inputs
from flexfork.series import Patch, Series
from flexfork.stamp import Stamp, STAMP_PATH
from flexfork.upstream import Upstream


BASE_TAG = "base"

_STATE_FILE = ".git/flexfork.json"
_EDITABLE = (".py", ".pyi", ".jinja", ".yaml", ".thrift")
_UNFINISHED_OPERATIONS = (
    "rebase-merge",
    "rebase-apply",
    "MERGE_HEAD",
    "CHERRY_PICK_HEAD",
)


@dataclass
class State:
    """What the workspace and the project last agreed on."""

    base: str
    head: str
    files: dict[str, str]  # path in the project -> git id of its content

    def save(self, folder: Path) -> None:
        replace_files(folder, {_STATE_FILE: json.dumps(asdict(self)).encode()})

    @classmethod
    def load(cls, folder: Path) -> "State":
        if not is_workspace(folder):
            raise FlexforkError(
                f"{folder} is not a workspace. Make one with `flexfork edit`."
            )
        state = cls(**json.loads((folder / _STATE_FILE).read_text()))
        # The project may have gone from format 1 to 2 since, which moves the diffs.
        for path, content in list(state.files.items()):
            if old := re.fullmatch(r"patches/([0-9.]+)/(.+)\.patch", path):
                state.files.setdefault(f"patches/{old[2]}/{old[1]}.patch", content)
        return state


class WorkspaceBase(Upstream):
    """The unpatched files, as a workspace's first commit holds them."""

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


def is_workspace(folder: Path) -> bool:
    return (folder / _STATE_FILE).is_file()


def default_folder(series: Series, base: str) -> Path:
    return series.root / ".workspace" / base


def require_clean(folder: Path) -> None:
    if any((folder / ".git" / name).exists() for name in _UNFINISHED_OPERATIONS):
        raise FlexforkError(
            f"a rebase or merge is under way in {folder}. Finish or abort it."
        )
    if changes := git(folder, "status", "--porcelain").decode().splitlines():
        raise FlexforkError(
            f"{folder} has uncommitted work ({', '.join(line[3:] for line in changes)}). "
            "Commit it there: git add -A && git commit -m 'fixup! PATCH'"
        )


def new_workspace(folder: Path) -> AbstractContextManager[Path]:
    if folder.exists() and any(folder.iterdir()):
        raise FlexforkError(
            f"{folder} exists and is not a workspace. Choose another folder."
        )
    return staged(folder)


def commit_base(upstream: Upstream, folder: Path) -> None:
    for name in upstream.names():
        if name.endswith(_EDITABLE) and not name.startswith("torch/include/"):
            write_tree(folder, {name: upstream.read(name) or b""})
    create_repository(folder, f"torch {upstream.base()}")
    write_tree(folder, {".git/info/exclude": b"__pycache__/\n"})
    git(folder, "config", "core.autocrlf", "false")
    git(folder, "tag", BASE_TAG)


def _ported(series: Series, base: str) -> list[Patch]:
    return [p for p in series.patches if (series.root / p.diff_path(base)).is_file()]


def create_workspace(series: Series, upstream: Upstream, folder: Path) -> None:
    base = upstream.require_stock(series)
    pristine_inputs(series, upstream, _ported(series, base))
    with new_workspace(folder) as stage:
        commit_base(upstream, stage)
        _commit_series(series, base, stage)


def rebuild_workspace(series: Series, folder: Path) -> None:
    """Brings a workspace up to date with the project, unless that would lose work."""
    state = State.load(folder)
    require_clean(folder)
    if git_text(folder, "rev-parse", "HEAD") != state.head:
        raise FlexforkError(
            f"{folder} has commits that are not in the project. Run `flexfork refresh` first, "
            "or delete that folder to drop them."
        )
    try:
        git(folder, "reset", "--quiet", "--hard", BASE_TAG)
        _commit_series(series, state.base, folder)
    except BaseException:
        git(folder, "add", "--all")
        git(folder, "reset", "--quiet", "--hard", state.head)
        raise


def _commit_series(series: Series, base: str, folder: Path) -> None:
    files: dict[str, str] = {}
    pristine = pristine_inputs(
        series, WorkspaceBase(folder, base), _ported(series, base)
    )
    for patch in series.patches:
        files |= _commit_patch(series, patch, base, folder, pristine)
    State(base, git_text(folder, "rev-parse", "HEAD"), files).save(folder)


def _commit_patch(
    series: Series, patch: Patch, base: str, folder: Path, pristine: Mapping[str, bytes]
) -> dict[str, str]:
    """Files that do not exist yet are left out: the workspace is where they get written."""
    files: dict[str, str] = {}
    diff_path = patch.diff_path(base)
    if patch.has_diff(base) and (series.root / diff_path).is_file():
        files[diff_path] = blob_id(series.read(diff_path))
        apply_diff(series, patch, base, folder, pristine)
    for name, source in patch.own_files(base).items():
        if (series.root / source).is_file():
            content = series.read(source)
            files[source] = blob_id(content)
            write_tree(folder, {name: content})
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--allow-empty", f"--message={patch.name}")
    return files


def _stamped(files: Mapping[str, bytes], patches: Sequence[str]) -> dict[str, bytes]:
    return {**files, STAMP_PATH: Stamp.of(patches, files).source()}


def _changes(folder: Path) -> dict[str, bytes]:
    listed = git(
        folder, "diff", "--name-only", "--no-renames", "--diff-filter=d", "-z", BASE_TAG
    )
    listed += git(folder, "ls-files", "--others", "--exclude-standard", "-z")
    names = [name for name in listed.decode().split("\0") if name.startswith("torch/")]
    return {name: (folder / name).read_bytes() for name in names}


def changed_files(folder: Path, patches: Sequence[str]) -> dict[str, bytes]:
    """What differs from the base below `torch/`, committed or not, for a view."""
    return _stamped(_changes(folder), patches)


def working_files(series: Series, folder: Path) -> dict[str, bytes]:
    """`changed_files`, with the project's modules where the workspace has not changed them."""
    state = State.load(folder)
    files = _changes(folder)
    for patch in series.patches:
        for name, source in patch.modules(state.base).items():
            if name in files:
                is_the_project_s = blob_id(files[name]) == state.files.get(source)
            else:  # A port lacks the modules of needless patches, and of those yet to come.
                is_the_project_s = state.base in series.bases
            if is_the_project_s:
                files[name] = series.read(source)
    return _stamped(files, [name for patch in series.patches for name in patch.names])
