"""The page of the docs that lists the patches."""

from itertools import groupby

from flexfork.files import replace_files
from flexfork.series import Patch, Series


CATALOGUE = "docs/catalogue.md"

_INTRODUCTION = """\
# The patches

<!-- Generated from patches/ by `flexfork catalogue`. Do not edit. -->

In the order in which they apply. `flexfork list -v` says why each exists, and `--only PATCH...`
takes some of them, with what their code needs. A name links to the patch's edits to PyTorch's own files.
"""


def _row(series: Series, patch: Patch) -> str:
    name, summary = patch.name, patch.summary.replace("|", r"\|")
    if patch.edits_upstream and (bases := series.open_bases(patch)):
        name = f"[{name}](../{patch.diff_path(bases[0])})"
    if patch.aliases:
        name += f", also {', '.join(patch.aliases)}"
    if patch.fixed_upstream:
        summary += f". **Fixed upstream in {', '.join(patch.fixed_upstream)}**"
    return f"| {name} | {summary} | {', '.join(patch.needs)} |"


def _page(series: Series) -> bytes:
    lines = _INTRODUCTION.splitlines()
    for title, patches in groupby(series.patches, lambda patch: patch.group):
        if title:
            lines += ["", f"## {title}"]
        lines += ["", "| Patch | What it does | Needs |", "| --- | --- | --- |"]
        lines += [_row(series, patch) for patch in patches]
    return "\n".join([*lines, ""]).encode()


def catalogue_is_stale(series: Series) -> bool:
    exists = (series.root / CATALOGUE).is_file()
    return exists and series.read(CATALOGUE) != _page(series)


def write_catalogue(series: Series) -> None:
    replace_files(series.root, {CATALOGUE: _page(series)})
