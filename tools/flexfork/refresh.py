"""Turns a workspace's commits back into the project's diffs, modules and tests.

Each diff is written against the base plus that patch's needs, not against the patches that
happen to precede it. So it is the diff that goes upstream, and unrelated patches never
disturb it.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from flexfork.errors import FlexforkError
from flexfork.files import read_lf, replace_files, scratch_folder
from flexfork.git import APPLY, blob_id, git, git_text, GitError
from flexfork.series import Patch, Series, SERIES_FILE
from flexfork.workspace import BASE_TAG, require_clean, State


# Spelled out, so that the workspace's git configuration cannot change the bytes.
_DIFF = ("diff-tree", "-r", "--patch", "--full-index", "--no-renames", "--unified=3")
_FIXUP_PREFIX = re.compile(r"^((fixup|squash|amend)! )+")


class _Trees:
    """Builds git trees from diffs, without touching the working files."""

    def __init__(self, folder: Path, index: Path) -> None:
        self.folder, self.index = folder, index

    def build(self, start: str, diffs: Iterable[bytes], *options: str) -> str:
        git(self.folder, "read-tree", start, index=self.index)
        for diff in filter(None, diffs):
            git(self.folder, *APPLY, "--cached", *options, stdin=diff, index=self.index)
        return git_text(self.folder, "write-tree", index=self.index)

    def diff(self, old: str, new: str, paths: Iterable[str] = ()) -> bytes:
        return git(self.folder, *_DIFF, old, new, "--", *paths)


def _commits_by_patch(series: Series, folder: Path) -> dict[str, list[str]]:
    commits = defaultdict(list)
    log = git_text(folder, "log", "--reverse", "--format=%H %s", f"{BASE_TAG}..HEAD")
    for line in log.splitlines():
        commit, _, subject = line.partition(" ")
        name = _FIXUP_PREFIX.sub("", subject)
        if name not in {patch.name for patch in series.patches}:
            raise FlexforkError(
                f"commit {commit[:8]} ({subject!r}) names no patch. Reword it to 'fixup! PATCH', "
                f"or add a [[patch]] with that name to {SERIES_FILE}."
            )
        commits[name].append(commit)
    return commits


def _upstream_edits(series: Series, folder: Path, base: str, commit: str) -> list[str]:
    """The files of upstream's that a commit edits. All others must have an owner."""
    owned = {name for patch in series.patches for name in patch.own_files(base)}
    # A file that was added and later removed again needs no owner.
    surviving = git_text(
        folder, "diff-tree", "-r", "--name-only", BASE_TAG, "HEAD"
    ).splitlines()
    names = git_text(
        folder, "diff-tree", "-r", "--name-only", f"{commit}^", commit
    ).splitlines()
    names = [name for name in names if name not in owned]
    if not names:
        return []
    in_base, in_head = (
        git_text(folder, "ls-tree", "--name-only", tree, "--", *names).splitlines()
        for tree in (BASE_TAG, "HEAD")
    )
    for name in set(names) & set(surviving):
        if name not in in_base:
            raise FlexforkError(
                f"commit {commit[:8]} adds {name}, which no patch owns. In {SERIES_FILE}, list a "
                "module below torch/ in the patch's overlay, and a file below test/ in its tests."
            )
        if name not in in_head:
            raise FlexforkError(
                f"a commit deletes upstream's {name}. Patches only edit; restore it."
            )
    return in_base


def _check_diff_is_expected(
    patch: Patch, base: str, diff: bytes, had_diff: bool
) -> None:
    if diff and not patch.has_diff(base):
        raise FlexforkError(
            f"patch {patch.name} edits upstream's files, but {SERIES_FILE} says that on {base} "
            "it does not. Change its fixed_upstream or edits_upstream."
        )
    if had_diff and not diff and patch.has_diff(base):
        raise FlexforkError(
            f"patch {patch.name} no longer edits upstream's files. Restore its commit, or in "
            f"{SERIES_FILE} remove it or set its fixed_upstream or edits_upstream."
        )


def _diffs(
    series: Series, folder: Path, state: State, trees: _Trees
) -> dict[str, bytes]:
    commits = _commits_by_patch(series, folder)
    diffs: dict[str, bytes] = {}
    edited: set[str] = set()
    for patch in series.patches:
        edits = []
        for commit in commits[patch.name]:
            if names := _upstream_edits(series, folder, state.base, commit):
                edits.append(trees.diff(f"{commit}^", commit, names))
                edited.update(names)
        diffs[patch.name] = b""
        try:
            if edits:
                needs = [diffs[need.name] for need in series.select(patch.needs)]
                before = trees.build(BASE_TAG, needs)
                diffs[patch.name] = trees.diff(
                    before, trees.build(before, edits, "--3way")
                )
        except GitError as error:
            raise FlexforkError(
                f"patch {patch.name} does not apply with only its needs ({error}). It changes "
                f"lines next to another patch's: list that one in its needs in {SERIES_FILE}."
            ) from None
        had_diff = patch.diff_path(state.base) in state.files
        _check_diff_is_expected(patch, state.base, diffs[patch.name], had_diff)

    tree = BASE_TAG
    for name, diff in diffs.items():
        try:
            tree = trees.build(tree, [diff])
        except GitError as error:
            raise FlexforkError(
                f"patch {name} does not apply after those above it ({error}). It changes lines "
                f"next to another patch's: list that one in its needs in {SERIES_FILE}."
            ) from None
    if edited and trees.diff(tree, "HEAD", edited):
        raise FlexforkError(
            f"the diffs would not add up to the files in {folder}. Put the commits in the order "
            f"of {SERIES_FILE}, and fold the fixups: git rebase -i --autosquash {BASE_TAG}"
        )
    return {
        series.named(name).diff_path(state.base): diff
        for name, diff in diffs.items()
        if diff
    }


def project_files(series: Series, folder: Path) -> dict[str, bytes]:
    """The project's files as the workspace has them."""
    state = State.load(folder)
    require_clean(folder)
    with scratch_folder() as scratch:
        files = _diffs(series, folder, state, _Trees(folder, scratch / "index"))
    for patch in series.patches:
        for name, source in patch.own_files(state.base).items():
            if (folder / name).is_file():
                files[source] = read_lf(folder / name)
            elif source in state.files:
                raise FlexforkError(
                    f"{name} is gone from {folder}. Restore it, or take it out of {SERIES_FILE}."
                )
    return files


def refresh(series: Series, folder: Path) -> list[str]:
    """Writes back what changed in the workspace, and returns those paths."""
    state = State.load(folder)
    if state.base not in series.bases:
        raise FlexforkError(
            f"{folder} is for torch {state.base}. Add that to bases in {SERIES_FILE} first."
        )
    files = project_files(series, folder)
    changed = {}
    for path, content in files.items():
        present = blob_id(series.read(path)) if (series.root / path).is_file() else None
        if blob_id(content) in (state.files.get(path), present):
            continue
        if present not in (None, state.files.get(path)):
            raise FlexforkError(
                f"{path} changed both in the project and in {folder}. Nothing was written. "
                "Carry the project's change into the workspace, delete that file, and run again."
            )
        changed[path] = content
    replace_files(series.root, changed)
    ids = {path: blob_id(content) for path, content in files.items()}
    State(state.base, git_text(folder, "rev-parse", "HEAD"), ids).save(folder)
    return sorted(changed)
