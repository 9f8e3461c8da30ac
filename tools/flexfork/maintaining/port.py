"""Ports the series to another release, one three-way merge for each patch.

The release's files come from --from, from the installed torch, or from pip. The merge also needs
each base's files, which come from its workspace, or from pip.

Each patch is taken from the nearest base, or from --base. If that conflicts and another base lies
on the far side of the release, its diff is tried too, and the smaller conflict is kept. A conflict
shows the release's lines, then those that the patch was made for, then the patch's.

A patch is needless if a base no later than the release has it fixed, if its merge changes nothing,
or if its tests pass without it. The tests are tried only if the release is installed, no later
base needs the patch, and the patch conflicts or is fixed in a later base.
"""

import json
import re
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

from flexfork.errors import FlexforkError
from flexfork.files import replace_files, scratch_folder, write_tree
from flexfork.git import blob_id, create_repository, git, git_text, GitError
from flexfork.maintaining.stock import few_stock_files, installed_stock, stock_files
from flexfork.maintaining.workspace import (
    changed_files,
    commit_base,
    new_workspace,
    require_clean,
    State,
)
from flexfork.patching import apply_diff, pristine_inputs
from flexfork.series import Patch, release_number, Series, SERIES_FILE
from flexfork.testing.prove import passes_in_full


_PORT_FILE = ".git/flexfork-port.json"
_CONFLICT_MARKER = re.compile(rb"^(<{7}|\|{7}|>{7}) ", re.MULTILINE)


@dataclass
class Port:
    release: str
    source: str  # the base whose diffs are merged
    done: list[str] = field(default_factory=list)
    merged_from: dict[str, str] = field(default_factory=dict)  # patch -> base
    by_hand: list[str] = field(default_factory=list)
    needless: dict[str, str] = field(default_factory=dict)  # patch -> how that is known
    current: str = ""  # the patch that is half merged
    below_current: str = ""  # the commit that it goes on

    def save(self, folder: Path) -> None:
        replace_files(folder, {_PORT_FILE: json.dumps(asdict(self)).encode()})

    @classmethod
    def load(cls, folder: Path) -> "Port":
        return cls(**json.loads((folder / _PORT_FILE).read_text()))


def is_port(folder: Path) -> bool:
    return (folder / _PORT_FILE).is_file()


def start_port(
    series: Series, release: str, source: str | None, origin: Path | None, folder: Path
) -> None:
    if not re.fullmatch(r"[0-9]+\.[0-9]+\.[0-9]+", release):
        raise FlexforkError(f"{release!r} is not a release number such as 2.13.0.")
    if release in series.bases:
        raise FlexforkError(
            f"{release} is a base: use `flexfork edit --base {release}`."
        )
    source = series.require_base(source or series.nearest_first(release)[0])
    with new_workspace(folder) as stage, stock_files(release, origin) as upstream:
        if upstream.base() != release:
            raise FlexforkError(
                f"{upstream.location} holds torch {upstream.base()}, not {release}."
            )
        upstream.require_stock(series.with_base(release))
        commit_base(upstream, stage)
        git(stage, "config", "merge.conflictStyle", "diff3")
        # Everything after the base counts as work that `refresh` has not seen.
        State(release, git_text(stage, "rev-parse", "HEAD"), {}).save(stage)
        Port(release, source).save(stage)


def _source_commit(series: Series, patch: Patch, base: str, folder: Path) -> str:
    """The patch as a commit on the files that its diff was made for."""
    branch = f"from-{base}"
    if not git_text(folder, "branch", "--list", branch):
        with few_stock_files(series, base) as upstream, scratch_folder() as scratch:
            pristine = pristine_inputs(series, upstream, series.patches)
            write_tree(scratch, pristine)
            create_repository(scratch, f"torch {base}")
            for each in series.patches:
                apply_diff(series, each, base, scratch, pristine)
                write_tree(scratch, series.read_all(each.modules(base)))
                git(scratch, "add", "--all")
                git(scratch, "commit", "--allow-empty", f"--message={each.name}")
            git(folder, "fetch", "--quiet", str(scratch), f"series:{branch}")
    commit = git_text(folder, "rev-list", f"--grep=^{patch.name}$", branch)
    if not commit:
        raise FlexforkError(
            f"patch {patch.name} is newer than this port. Run `git branch -D {branch}` in "
            f"{folder}, and then this command again."
        )
    return commit


def _unmerged(folder: Path) -> list[str]:
    return git_text(folder, "diff", "--name-only", "--diff-filter=U").splitlines()


def _merges_cleanly(commit: str, folder: Path) -> bool:
    try:
        git(folder, "cherry-pick", "--no-commit", commit)
    except GitError:
        if not _unmerged(folder):
            raise
        return False
    return True


def _staged_files(folder: Path) -> list[str]:
    return git_text(folder, "diff", "--cached", "--name-only").splitlines()


def _tests_pass_without(series: Series, patch: Patch, port: Port, folder: Path) -> bool:
    """Not worth trying if a later release still needs the patch."""
    installed = installed_stock(port.release)
    newest = series.open_bases(patch)[0]
    if installed is None or release_number(newest) > release_number(port.release):
        return False
    print(f"Testing whether {port.release} needs {patch.name}", file=sys.stderr)
    return passes_in_full(series, installed, changed_files(folder, port.done), patch)


def _bases_to_try(series: Series, patch: Patch, port: Port) -> list[str]:
    """A release between two bases has some code of each, so the far side gets a turn."""
    bases = [port.source, *series.nearest_first(port.release)]
    bases = [base for base in bases if base not in patch.fixed_upstream]
    is_older = [release_number(base) < release_number(port.release) for base in bases]
    far_side = [base for base, older in zip(bases, is_older) if older != is_older[0]]
    return bases[:1] + far_side[:1]


def _merge(series: Series, patch: Patch, port: Port, folder: Path) -> str | None:
    """Stages the patch, or its conflicts. If it is needless, returns how that is known."""
    for base in patch.fixed_upstream:
        if release_number(base) <= release_number(port.release):
            return f"fixed upstream in {base}"
    bases = _bases_to_try(series, patch, port)
    if not bases:
        return "fixed upstream in every base"
    conflict_sizes = {}
    for base in bases:
        port.merged_from[patch.name] = base
        port.save(folder)
        is_clean = _merges_cleanly(_source_commit(series, patch, base, folder), folder)
        if is_clean and not _staged_files(folder):
            is_empty = not (patch.edits_upstream or patch.overlay)
            return None if is_empty else "upstream has the same change"
        if is_clean and not patch.fixed_upstream:
            return None
        conflict_sizes[base] = len(git(folder, "diff"))
        git(folder, "reset", "--quiet", "--hard")
    # Upstream's own fix rarely has our words, so only the tests can tell.
    if _tests_pass_without(series, patch, port, folder):
        return "its tests pass without it"
    base = port.merged_from[patch.name] = min(bases, key=conflict_sizes.__getitem__)
    port.save(folder)
    _merges_cleanly(_source_commit(series, patch, base, folder), folder)
    return None


def _require_resolved(patch: Patch, port: Port, folder: Path) -> None:
    changed = git_text(folder, "diff", "--name-only", port.below_current).splitlines()
    marked = [
        name
        for name in changed
        if (folder / name).is_file()
        and _CONFLICT_MARKER.search((folder / name).read_bytes())
    ]
    if names := sorted({*_unmerged(folder), *marked}):
        raise FlexforkError(
            f"patch {patch.name}, as it is for {port.merged_from[patch.name]}, "
            f"conflicts with torch {port.release} in {', '.join(names)}. "
            f"Resolve that in {folder}, `git add` it, and run this command again. If upstream "
            "has made the patch needless, run it again with --skip."
        )


def _commit(series: Series, patch: Patch, port: Port, folder: Path) -> None:
    tests = {test: series.read(test) for test in patch.test_files()}
    write_tree(folder, tests)
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--allow-empty", f"--message={patch.name}")
    state = State.load(folder)
    state.files |= {test: blob_id(content) for test, content in tests.items()}
    if patch.name not in port.needless:
        # As they were merged: if the project has moved on, `refresh` must not undo that.
        commit = _source_commit(series, patch, port.merged_from[patch.name], folder)
        for name, source in patch.modules(port.release).items():
            state.files[source] = git_text(folder, "rev-parse", f"{commit}:{name}")
    state.save(folder)
    port.done.append(patch.name)
    port.current = ""
    port.save(folder)


def _resume(series: Series, port: Port, folder: Path, skip: bool) -> None:
    """Takes the user's resolution. If they undid the merge, it will be tried again."""
    patch = series.named(port.current)
    if skip:
        git(folder, "reset", "--quiet", "--hard", port.below_current)
        port.needless[patch.name] = "you skipped it"
    else:
        _require_resolved(patch, port, folder)
        git(folder, "reset", "--quiet", "--soft", port.below_current)
        git(folder, "add", "--all")
        if not _staged_files(folder):
            return
        port.by_hand.append(patch.name)
    _commit(series, patch, port, folder)


def continue_port(series: Series, release: str, folder: Path, skip: bool) -> Port:
    """Goes on to the end of the series, or raises at the next conflict."""
    port = Port.load(folder)
    if port.release != release:
        raise FlexforkError(f"{folder} is a port to {port.release}. Choose another.")
    if port.current:
        _resume(series, port, folder, skip)
    elif skip:
        raise FlexforkError("the port has not stopped at a patch. Leave out --skip.")
    for patch in series.patches:
        if patch.name in port.done:
            continue
        require_clean(folder)
        port.current = patch.name
        port.below_current = git_text(folder, "rev-parse", "HEAD")
        port.save(folder)
        if reason := _merge(series, patch, port, folder):
            port.needless[patch.name] = reason
            print(f"needless: {patch.name}: {reason}", file=sys.stderr)
        _require_resolved(patch, port, folder)
        _commit(series, patch, port, folder)
    return port


def port_report(port: Port, folder: Path) -> str:
    def listed(name: str) -> str:
        base = port.merged_from[name]
        return f"    {name}" + ("" if base == port.source else f", from {base}")

    clean = [n for n in port.done if n not in port.by_hand and n not in port.needless]
    lines = [
        f"The series is ported from {port.source} to {port.release} in {folder}",
        f"Merged cleanly: {len(clean)}",
        *(listed(n) for n in clean if port.merged_from[n] != port.source),
        f"Resolved by hand: {len(port.by_hand)}",
        *map(listed, port.by_hand),
        f"Needless: {len(port.needless)}",
        *(f"    {name}: {reason}" for name, reason in port.needless.items()),
        "A clean merge can still be wrong, and a later release's diff lacks what upstream had",
        f"fixed by then. With torch {port.release} installed, test the port:",
        "    flexfork run --edited -- python -m pytest test --ignore test/tools",
        f"To keep it, add {port.release} to bases in {SERIES_FILE}, and to the fixed_upstream",
        f"of each needless patch. Then run `flexfork refresh --base {port.release}`.",
    ]
    return "\n".join(lines)
