"""Finds, reads and validates series.toml and the patches' folders.

At the top of series.toml, `format` is 2, `release` is the number in the version label, and
`bases` and `default_base` name the releases. Each [[group]] lists `patches` in order, and its
`title` is a heading in the catalogue.

docs/patches.md shows the usual keys of a patch.toml. These are the others:

    aliases         The names of patches that were merged into it. They work in every command.
    fixed_upstream  Bases that need none of it. Its tests still run there.
    edits_upstream  `false` for a patch with no diff. A missing diff is otherwise an error.
    reproduction    The name of the test that shows the fault best, if that is not the first.
    figures         Sections of the docs that hold its figures, as "page.md#heading", or
                    "page.md" for the opening.
    upstream_tests  PyTorch's own tests that it changes on purpose.

The last three go into the description for upstream. Each changed test has a table at the end:

    [[upstream_tests]]
    file = "inductor/test_flex_attention.py"  # below test/
    test = "test_invalid_block_size"  # the function: its devices and parameters match too
    change = "The call now compiles, so expect no error."
    bases = ["2.11.0"]  # optional: by default, wherever the patch is open

Every command also takes format 1. There series.toml has a [[patch]] table for each patch, with
`name`, `summary`, `why` and `compatibility` beside the keys of patch.toml, and the diffs are
patches/<base>/<name>.patch.
"""

import re
import tomllib
from pathlib import Path
from typing import Any

from flexfork.errors import FlexforkError
from flexfork.files import stays_inside
from flexfork.series import (
    MESSAGE_FILE,
    METADATA_FILE,
    Patch,
    Series,
    SERIES_FILE,
    UpstreamTest,
)
from flexfork.toml_tables import checked, Mistake, reading


FORMAT = 2

_SERIES_KEYS: dict[str, type] = {
    "format": int,
    "release": int,
    "bases": list,
    "default_base": str,
}
_PATCH_KEYS: dict[str, type] = {"upstream": str, "tests": list}
_OPTIONAL_PATCH_KEYS: dict[str, type] = {
    "aliases": list,
    "needs": list,
    "test_needs": list,
    "overlay": list,
    "fixed_upstream": list,
    "edits_upstream": bool,
    "reproduction": str,
    "figures": list,
    "upstream_tests": dict,
}
_UPSTREAM_TEST_KEYS: dict[str, type] = {"file": str, "test": str, "change": str}
# In format 1, a comment that stands alone above a patch is the title of a group.
_FORMAT_1_TITLE = re.compile(r'\n\n# (.+)\n\n\[\[patch\]\]\nname = "(.+)"')


def find_series() -> Series:
    """The series of the checkout that we are in, or else the one that came with the tool."""
    package = Path(__file__).resolve().parent
    for root in (
        Path.cwd(),
        *Path.cwd().parents,
        package / "data",
        package.parent.parent,
    ):
        if (root / SERIES_FILE).is_file():
            return load_series(root)
    raise FlexforkError(
        f"{SERIES_FILE} was not found. Reinstall flexfork, or go to its checkout."
    )


def load_series(root: Path) -> Series:
    with reading(root / SERIES_FILE) as text:
        table = tomllib.loads(text)
        version = table.get("format")
        if type(version) is int and not 1 <= version <= FORMAT:
            raise Mistake(
                f"this flexfork reads formats 1 to {FORMAT}, not {version}. Upgrade it."
            )
        listing = "patch" if version == 1 else "group"
        table = checked(table, _SERIES_KEYS, {listing: dict}, "the top level")
        _check_releases(table)
        bases, entries = table["bases"], table.get(listing, ())
        if version == 1:
            patches = _read_format_1(text, entries, bases)
        else:
            patches = _read_groups(root, entries, bases)
    return Series(root, table["release"], bases, table["default_base"], tuple(patches))


def _check_releases(table: dict[str, Any]) -> None:
    for base in table["bases"]:
        if not re.fullmatch(r"[0-9]+\.[0-9]+\.[0-9]+", base):
            raise Mistake(f"the base {base!r} is not a release number such as 2.11.0.")
    if table["default_base"] not in table["bases"]:
        raise Mistake(
            f"default_base {table['default_base']!r} must be one of the bases."
        )
    if table["release"] < 1:
        raise Mistake("release must be 1 or more.")


def _read_groups(
    root: Path, groups: tuple[dict[str, Any], ...], bases: tuple[str, ...]
) -> list[Patch]:
    patches: list[Patch] = []
    for number, group in enumerate(groups, start=1):
        where = f"group {group.get('title', number)!r}"
        group = checked(group, {"patches": list}, {"title": str}, where)
        for name in group["patches"]:
            _check_name(name, patches)
            folder = root / "patches" / name
            for file in (METADATA_FILE, MESSAGE_FILE):
                if not (folder / file).is_file():
                    raise Mistake(
                        f"patch {name!r} has no patches/{name}/{file}. "
                        "Write it, or correct the name."
                    )
            with reading(folder / MESSAGE_FILE) as text:
                message = _message_fields(text)
            with reading(folder / METADATA_FILE) as text:
                fields = _patch_fields(tomllib.loads(text), {}, {}, name, bases)
                patch = Patch(name, group=group.get("title", ""), **message, **fields)
                _check_patch(patch, patches, bases)
            patches.append(patch)
    return patches


def _patch_fields(
    table: dict[str, Any],
    required: dict[str, type],
    optional: dict[str, type],
    name: object,
    bases: tuple[str, ...],
) -> dict[str, Any]:
    where = f"patch {name!r}"
    fields = checked(
        table, required | _PATCH_KEYS, optional | _OPTIONAL_PATCH_KEYS, where
    )
    fields["upstream_tests"] = tuple(
        _upstream_test(entry, bases, f"entry {number} of the upstream_tests of {where}")
        for number, entry in enumerate(fields.get("upstream_tests", ()), start=1)
    )
    return fields


def _upstream_test(
    table: dict[str, Any], bases: tuple[str, ...], where: str
) -> UpstreamTest:
    test = UpstreamTest(**checked(table, _UPSTREAM_TEST_KEYS, {"bases": list}, where))
    is_below_test = stays_inside(test.file) and not test.file.startswith("test/")
    if not is_below_test or not test.file.endswith(".py"):
        raise Mistake(
            f"in {where}, {test.file!r} must be a path below test/, "
            "such as inductor/test_flex_attention.py."
        )
    if not re.fullmatch(r"test\w*", test.test):
        raise Mistake(f"in {where}, {test.test!r} must be the name of a test function.")
    if "bases" in table and not (test.bases and set(test.bases) <= set(bases)):
        raise Mistake(f"in {where}, bases must list some of {', '.join(bases)}.")
    return test


def _message_fields(text: str) -> dict[str, Any]:
    """As in a commit: a summary line, the reason, and last any `Compatibility:`."""
    summary, *body = re.split(r"\n\s*\n", text.strip(), maxsplit=1)
    why, *compatibility = re.split(r"(?im)^Compatibility:", "".join(body), maxsplit=1)
    if "\n" in summary or not why.strip():
        raise Mistake(
            "write a summary of one line, an empty line, and why the patch exists."
        )
    return {
        "summary": summary.strip(),
        "why": why.strip(),
        "compatibility": "".join(compatibility).strip(),
    }


def _read_format_1(
    text: str, entries: tuple[dict[str, Any], ...], bases: tuple[str, ...]
) -> list[Patch]:
    """All metadata and messages are in series.toml, and the diffs in a folder a base."""
    required: dict[str, type] = {"name": str, "summary": str, "why": str}
    titles = {name: title for title, name in _FORMAT_1_TITLE.findall(text)}
    patches: list[Patch] = []
    group = ""
    for number, entry in enumerate(entries, start=1):
        fields = _patch_fields(
            entry, required, {"compatibility": str}, entry.get("name", number), bases
        )
        _check_name(fields["name"], patches)
        group = titles.get(fields["name"], group)
        patch = Patch(**fields, group=group, has_folder=False)
        _check_patch(patch, patches, bases)
        patches.append(patch)
    return patches


def _check_name(name: str, earlier: list[Patch]) -> None:
    if not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", name):
        raise Mistake(
            f"patch {name!r} must be named with lower-case words joined by hyphens."
        )
    if any(name in other.names for other in earlier):
        raise Mistake(f"patch {name!r} is listed twice. Rename or remove one.")


def _check_patch(patch: Patch, earlier: list[Patch], bases: tuple[str, ...]) -> None:
    where = f"patch {patch.name!r}"
    for alias in patch.aliases:
        _check_name(alias, earlier)
    if not patch.tests:
        raise Mistake(f"{where} has no tests. List at least one file below test/.")
    for need in (*patch.needs, *patch.test_needs):
        if not any(need in other.names for other in earlier):
            raise Mistake(
                f"{where} needs {need!r}, which must be a patch listed above it."
            )
    for base in patch.fixed_upstream:
        if base not in bases:
            raise Mistake(
                f"{where} is fixed upstream in {base!r}, which is not one of the bases."
            )
    for key, folder in (("overlay", "torch_overlay"), ("tests", "test")):
        for path in getattr(patch, key):
            if not stays_inside(path):
                raise Mistake(
                    f"in {where}, {path!r} must be a plain path below {folder}/."
                )
            for other in earlier:
                if path in getattr(other, key):
                    raise Mistake(
                        f"{where} and {other.name!r} both own {path}. Keep one owner."
                    )
