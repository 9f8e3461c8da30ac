"""The page of the docs that lists the patches."""

import re

from flexfork.files import replace_files
from flexfork.series import Patch, Series, SERIES_FILE


CATALOGUE = "docs/catalogue.md"

_INTRODUCTION = f"""\
# The patches

<!-- Generated from {SERIES_FILE} by `flexfork catalogue`. Do not edit. -->

In the order in which they apply. `flexfork list -v` says why each exists, and `--only PATCH...`
takes some of them, with what they need. A name links to the patch's edits to PyTorch's own files.
"""
# A comment that stands alone above a patch is the heading of a group.
_HEADING = re.compile(r'\n\n# (.+)\n\n\[\[patch\]\]\nname = "(.+)"')


def _row(series: Series, patch: Patch) -> str:
    name, summary = patch.name, patch.summary.replace("|", r"\|")
    if patch.edits_upstream and (bases := series.open_bases(patch)):
        name = f"[{name}](../{patch.diff_path(bases[0])})"
    if patch.fixed_upstream:
        summary += f". **Fixed upstream in {', '.join(patch.fixed_upstream)}**"
    return f"| {name} | {summary} | {', '.join(patch.needs)} |"


def _page(series: Series) -> bytes:
    found = _HEADING.findall(series.read(SERIES_FILE).decode())
    headings = {name: heading for heading, name in found}
    lines = _INTRODUCTION.splitlines()
    for patch in series.patches:
        if patch.name in headings:
            lines += ["", f"## {headings[patch.name]}"]
        if patch.name in headings or patch is series.patches[0]:
            lines += ["", "| Patch | What it does | Needs |", "| --- | --- | --- |"]
        lines.append(_row(series, patch))
    return "\n".join([*lines, ""]).encode()


def catalogue_is_stale(series: Series) -> bool:
    exists = (series.root / CATALOGUE).is_file()
    return exists and series.read(CATALOGUE) != _page(series)


def write_catalogue(series: Series) -> None:
    replace_files(series.root, {CATALOGUE: _page(series)})
