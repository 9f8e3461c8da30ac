"""Writes a patch and its needs as mails for `git am`, with a draft description."""

import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from flexfork.errors import FlexforkError
from flexfork.files import scratch_folder, staged, write_tree
from flexfork.git import create_repository, git
from flexfork.patching import apply_diff, pristine_inputs
from flexfork.series import Patch, Series
from flexfork.upstream import Upstream
from flexfork.upstreaming.description import commit_message, description


DESCRIPTION_FILE = "DESCRIPTION.md"
# `git am` refuses a mail without an author, and the person who submits it is not known.
NO_AUTHOR = "Author not set <nobody@example.invalid>"


def export_base(series: Series, patch: Patch, wanted: str | None = None) -> str:
    """`wanted`, or else the newest base that has a use for the patch."""
    bases = series.open_bases(patch)
    if not bases:
        raise FlexforkError(
            f"patch {patch.name} is fixed upstream in every base: there is nothing to export."
        )
    if wanted is not None and series.require_base(wanted) not in bases:
        raise FlexforkError(
            f"patch {patch.name} is fixed upstream in {wanted}. Export it for {bases[0]}."
        )
    return wanted or bases[0]


def configured_author() -> str:
    """The user's own git identity: whoever submits a patch answers for it."""
    command = ["git", "-c", "user.useConfigOnly=true", "var", "GIT_AUTHOR_IDENT"]
    try:
        identity = subprocess.run(command, capture_output=True, text=True).stdout
    except FileNotFoundError:
        return NO_AUTHOR
    return identity[: identity.rfind(">") + 1] or NO_AUTHOR


def _mails(
    series: Series, upstream: Upstream, stack: Sequence[Patch], author: str
) -> dict[str, bytes]:
    """A stored diff knows only its own needs, so each is made anew on those below it."""
    base = upstream.require_stock(series)
    mails = {}
    with scratch_folder() as folder:
        pristine = pristine_inputs(series, upstream, stack)
        write_tree(folder, pristine)
        create_repository(folder, f"torch {base}")
        for number, patch in enumerate(stack, start=1):
            apply_diff(series, patch, base, folder, pristine)
            write_tree(folder, series.read_all(patch.own_files(base)))
            git(folder, "add", "--all")
            message = commit_message(patch).encode()
            git(folder, "commit", f"--author={author}", "--file=-", stdin=message)
            mails[f"{number:04}-{patch.name}.patch"] = git(
                folder,
                "format-patch",
                "-1",
                "--stdout",
                "--zero-commit",
                "--full-index",
                "--no-signature",
                f"--subject-prefix=PATCH {number}/{len(stack)}",
            )
    return mails


def require_exportable(folder: Path, author: str) -> None:
    """For before a download. Mails of an earlier export would be applied with the new."""
    if not re.fullmatch(r"[^<>\n]*[^<>\s] <[^<>\s]+>", author):
        raise FlexforkError(f"the author {author!r} must look like 'Name <address>'.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FlexforkError(
            f"{folder} is not an empty folder. Remove it, or choose another."
        )


def export(
    series: Series, upstream: Upstream, patch: Patch, folder: Path, author: str
) -> list[Path]:
    """Returns the mails, in the order in which they apply."""
    base = upstream.base()
    mails = _mails(series, upstream, series.stack(patch, base), author)
    files = mails | {DESCRIPTION_FILE: description(series, patch, base).encode()}
    for name, content in files.items():
        text = content.decode(errors="replace").replace(author, "")
        if mention := re.search(r"^.*flexfork.*$", text, re.IGNORECASE | re.MULTILINE):
            raise FlexforkError(
                f"{name} would name flexfork, which means nothing upstream. "
                f"Reword the line {mention[0]!r}."
            )
    with staged(folder.resolve()) as stage:
        write_tree(stage, files)
    return [folder / name for name in mails]
