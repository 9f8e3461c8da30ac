"""Applies patches to upstream's files, in memory as far as the caller can tell."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from flexfork.errors import FlexforkError
from flexfork.files import scratch_folder, stays_inside, write_tree
from flexfork.git import APPLY, blob_id, git, GitError
from flexfork.merging import merge
from flexfork.series import Patch, Series
from flexfork.stamp import labelled_version_module, Stamp, STAMP_PATH, VERSION_PATH
from flexfork.upstream import Upstream


_FILE_HEADER = re.compile(
    r"^diff --git a/(torch/\S+) b/\1\nindex ([0-9a-f]{40})\.\.", re.MULTILINE
)


def files_edited_by(diff: bytes, diff_path: str) -> dict[str, str]:
    """Maps each file to the git id of the content that the diff was made against."""
    text = diff.decode(errors="replace")
    edited = dict(_FILE_HEADER.findall(text))
    if (
        not edited
        or len(edited) != len(re.findall(r"^diff --git ", text, re.MULTILINE))
        or not all(map(stays_inside, edited))
    ):
        raise FlexforkError(
            f"{diff_path} is not a diff that `flexfork refresh` wrote. Restore it from git."
        )
    return edited


def pristine_inputs(
    series: Series, upstream: Upstream, patches: Sequence[Patch]
) -> dict[str, bytes]:
    """The files that the patches edit, checked to be those of the release."""
    base = upstream.base()
    inputs: dict[str, bytes] = {}
    for patch in patches:
        if not patch.has_diff(base):
            continue
        path = patch.diff_path(base)
        # A diff is made against its needs alone, so the first to edit a file saw it pristine.
        for name, expected_id in files_edited_by(series.read(path), path).items():
            if name in inputs:
                continue
            content = upstream.read(name)
            if content is None or blob_id(content) != expected_id:
                raise FlexforkError(
                    f"{name} in {upstream.location} is not the file of torch {base} that patch "
                    f"{patch.name} was made for. Use an unmodified torch {base}."
                )
            inputs[name] = content
    return inputs


def patched_files(
    series: Series, upstream: Upstream, patches: Sequence[Patch]
) -> dict[str, bytes]:
    """Every file below `torch/` that the patches change or add, with the stamp."""
    base = upstream.require_stock(series)
    files = with_diffs(
        series, patches, base, pristine_inputs(series, upstream, patches)
    )
    for patch in patches:
        for name, source in patch.modules(base).items():
            if upstream.read(name) is not None:
                raise FlexforkError(
                    f"{source} would replace upstream's {name}. Rename it, or edit that file."
                )
            files[name] = series.read(source)
    names = [name for patch in patches for name in patch.names]
    files[STAMP_PATH] = Stamp.of(names, files).source()
    return files


def patched_package(
    series: Series, upstream: Upstream, patches: Sequence[Patch]
) -> dict[str, bytes]:
    """`patched_files` for a built torch, whose version module gets our label."""
    files = patched_files(series, upstream, patches)
    files[VERSION_PATH] = labelled_version_module(
        upstream.read(VERSION_PATH) or b"", series.release
    )
    return files


def with_diffs(
    series: Series, patches: Sequence[Patch], base: str, pristine: Mapping[str, bytes]
) -> dict[str, bytes]:
    """The `pristine` files after those patches' diffs."""
    with scratch_folder() as folder:
        write_tree(folder, pristine)
        for patch in patches:
            apply_diff(series, patch, base, folder, pristine)
        return {name: (folder / name).read_bytes() for name in pristine}


def apply_diff(
    series: Series,
    patch: Patch,
    base: str,
    folder: Path,
    pristine: Mapping[str, bytes] | None = None,
) -> None:
    """With the `pristine` files, a diff that other patches have disturbed is merged."""
    if not patch.has_diff(base):
        return
    path = patch.diff_path(base)
    try:
        try:
            git(folder, *APPLY, stdin=series.read(path))
        except GitError:
            if pristine is None:
                raise
            before = with_diffs(series, series.select(patch.needs), base, pristine)
            _merge_diff(series.read(path), path, before, folder)
    except GitError as error:
        raise FlexforkError(
            f"patch {patch.name} does not apply to torch {base} ({error}). Restore "
            f"{path} from git, or list the patch that it overlaps in its needs."
        ) from None


def _merge_diff(
    diff: bytes, diff_path: str, before: Mapping[str, bytes], folder: Path
) -> None:
    """Makes in the folder's files the changes that the diff makes in `before`."""
    names = files_edited_by(diff, diff_path)
    with scratch_folder() as after:
        write_tree(after, {name: before[name] for name in names})
        git(after, *APPLY, stdin=diff)
        for name in names:
            ours, theirs = ((tree / name).read_bytes() for tree in (folder, after))
            (folder / name).write_bytes(merge(name, ours, before[name], theirs))
