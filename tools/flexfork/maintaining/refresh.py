"""Turns a workspace's commits back into the project's diffs, modules and tests.

Each diff is written against the base plus that patch's needs, not against the patches that
happen to precede it. So it is the diff that goes upstream, and unrelated patches never
disturb it.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from flexfork.errors import FlexforkError
from flexfork.files import read_lf, replace_files, scratch_folder, write_tree
from flexfork.git import blob_id, git, git_text, GitError
from flexfork.maintaining.workspace import BASE_TAG, require_clean, State
from flexfork.merging import merge
from flexfork.patching import with_diffs
from flexfork.series import Patch, Series, SERIES_FILE


_FIXUP_PREFIX = re.compile(r"^((fixup|squash|amend)! )+")


def _commits_by_patch(series: Series, folder: Path) -> dict[str, list[str]]:
    commits = defaultdict(list)
    log = git_text(folder, "log", "--reverse", "--format=%H %s", f"{BASE_TAG}..HEAD")
    for line in log.splitlines():
        commit, _, subject = line.partition(" ")
        name = _FIXUP_PREFIX.sub("", subject)
        if not any(name in patch.names for patch in series.patches):
            raise FlexforkError(
                f"commit {commit[:8]} ({subject!r}) names no patch. Reword it to 'fixup! PATCH', "
                f"or add a patch with that name to {SERIES_FILE}."
            )
        commits[series.named(name).name].append(commit)
    return commits


def _upstream_edits(
    folder: Path, commit: str, owned: set[str], in_base: set[str], in_head: set[str]
) -> list[str]:
    """The files of upstream's that a commit edits. All others must have an owner."""
    names = git_text(
        folder, "diff-tree", "-r", "--name-only", f"{commit}^", commit
    ).splitlines()
    names = [name for name in names if name not in owned]
    # A file that was added and later removed again needs no owner.
    for name in set(names) & (in_base | in_head):
        if name not in in_base:
            raise FlexforkError(
                f"commit {commit[:8]} adds {name}, which no patch owns. List a "
                "module below torch/ in the patch's overlay, and a file below test/ in its tests."
            )
        if name not in in_head:
            raise FlexforkError(
                f"a commit deletes upstream's {name}. Patches only edit; restore it."
            )
    return [name for name in names if name in in_base]


def _check_diff_is_expected(
    patch: Patch, base: str, diff: bytes, had_diff: bool
) -> None:
    if diff and not patch.has_diff(base):
        raise FlexforkError(
            f"patch {patch.name} edits upstream's files, but {patch.metadata_path} says that on {base} "
            "it does not. Change its fixed_upstream or edits_upstream."
        )
    if had_diff and not diff and patch.has_diff(base):
        raise FlexforkError(
            f"patch {patch.name} no longer edits upstream's files. Restore its commit, or in "
            f"{patch.metadata_path} set its fixed_upstream or edits_upstream."
        )


def _diff(before: Mapping[str, bytes], after: Mapping[str, bytes]) -> bytes:
    with scratch_folder() as folder:
        write_tree(folder / "a", {name: before[name] for name in after})
        write_tree(folder / "b", after)
        options = ("--no-index", "--no-prefix", "--full-index")
        return git(folder, "diff", *options, "a", "b", allowed=1)  # 1: they differ


def _file_at(folder: Path, commit: str, name: str) -> bytes:
    return git(folder, "cat-file", "blob", f"{commit}:{name}")


def _replayed(
    patch: Patch,
    edits: Mapping[str, list[str]],
    before: Mapping[str, bytes],
    folder: Path,
) -> dict[str, bytes]:
    """The files that the patch's commits edit, with those edits made in `before`."""
    after: dict[str, bytes] = {}
    for commit, names in edits.items():
        for name in names:
            old, new = (_file_at(folder, c, name) for c in (f"{commit}^", commit))
            try:
                after[name] = merge(name, after.get(name, before[name]), old, new)
            except GitError as error:
                raise FlexforkError(
                    f"patch {patch.name} does not apply with only its needs ({error}). It "
                    "changes lines next to another patch's: list that one in its needs in "
                    f"{patch.metadata_path}."
                ) from None
    return after


def _diffs(series: Series, folder: Path, state: State) -> dict[str, bytes]:
    base = state.base
    owned = {name for patch in series.patches for name in patch.own_files(base)}
    trees = [
        set(git_text(folder, "ls-tree", "-r", "--name-only", tree).splitlines())
        for tree in (BASE_TAG, "HEAD")
    ]
    edits = {
        name: {c: _upstream_edits(folder, c, owned, *trees) for c in commits}
        for name, commits in _commits_by_patch(series, folder).items()
    }
    edited = {n for each in edits.values() for names in each.values() for n in names}
    pristine = {name: _file_at(folder, BASE_TAG, name) for name in edited}
    diffs: dict[str, bytes] = {}
    with scratch_folder() as root:
        draft = replace(series, root=root)  # holds the new diffs

        def with_drafts(patches: Sequence[Patch]) -> dict[str, bytes]:
            drafted = [patch for patch in patches if patch.diff_path(base) in diffs]
            return with_diffs(draft, drafted, base, pristine)

        for patch in series.patches:
            diff, path = b"", patch.diff_path(base)
            if any(edits.get(patch.name, {}).values()):
                before = with_drafts(series.select(patch.needs))
                diff = _diff(
                    before, _replayed(patch, edits[patch.name], before, folder)
                )
            _check_diff_is_expected(patch, base, diff, had_diff=path in state.files)
            if diff:
                diffs[path] = diff
                write_tree(root, {path: diff})
        total = with_drafts(series.patches)
    if names := sorted(n for n in total if total[n] != _file_at(folder, "HEAD", n)):
        raise FlexforkError(
            f"the diffs would not add up to {', '.join(names)} in {folder}. Sort any new imports, "
            f"put the commits in the order of {SERIES_FILE}, and fold the fixups: "
            f"git rebase -i --autosquash {BASE_TAG}"
        )
    return diffs


def project_files(series: Series, folder: Path) -> dict[str, bytes]:
    """The project's files as the workspace has them."""
    state = State.load(folder)
    require_clean(folder)
    files = _diffs(series, folder, state)
    for patch in series.patches:
        for name, source in patch.own_files(state.base).items():
            if (folder / name).is_file():
                files[source] = read_lf(folder / name)
            elif source in state.files:
                raise FlexforkError(
                    f"{name} is gone from {folder}. Restore it, or take it out of {patch.metadata_path}."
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
