"""Finds, reads and validates series.toml."""

import difflib
import re
import tomllib
from pathlib import Path
from typing import Any

from flexfork.errors import FlexforkError
from flexfork.files import stays_inside
from flexfork.series import Patch, Series, SERIES_FILE


FORMAT = 1

_TYPE_NAMES = {
    bool: "true or false",
    dict: "a list of [[patch]] tables",
    int: "a whole number",
    list: "a list of strings",
    str: "a string that is not empty",
}
_SERIES_KEYS: dict[str, type] = {
    "format": int,
    "release": int,
    "bases": list,
    "default_base": str,
}
_PATCH_KEYS: dict[str, type] = {
    "name": str,
    "summary": str,
    "why": str,
    "upstream": str,
    "tests": list,
}
_OPTIONAL_PATCH_KEYS: dict[str, type] = {
    "needs": list,
    "overlay": list,
    "fixed_upstream": list,
    "edits_upstream": bool,
    "reproduction": str,
    "compatibility": str,
    "figures": list,
}


class _Mistake(Exception):
    pass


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
    try:
        return _parse(root, tomllib.loads((root / SERIES_FILE).read_text("utf-8-sig")))
    except (_Mistake, tomllib.TOMLDecodeError) as mistake:
        raise FlexforkError(f"{root / SERIES_FILE}: {mistake}") from None
    except UnicodeDecodeError:
        raise FlexforkError(
            f"{root / SERIES_FILE} is not UTF-8. Save it as UTF-8."
        ) from None


def _has_type(value: Any, kind: type) -> bool:
    if kind in (list, dict):
        item_type = str if kind is list else dict
        return type(value) is list and all(type(item) is item_type for item in value)
    return type(value) is kind and bool(str(value).strip())


def _check_keys(
    table: dict[str, Any],
    required: dict[str, type],
    optional: dict[str, type],
    where: str,
) -> None:
    known = required | optional
    for key, value in table.items():
        if key not in known:
            choices = difflib.get_close_matches(key, known, n=1) or list(known)
            raise _Mistake(
                f"{where} has the unknown key {key!r}. Use {' or '.join(choices)}."
            )
        if not _has_type(value, known[key]):
            raise _Mistake(
                f"in {where}, {key} must be {_TYPE_NAMES[known[key]]}, not {value!r}."
            )
        if known[key] is list and len(set(value)) < len(value):
            raise _Mistake(f"in {where}, {key} has an entry twice. Remove one.")
    for key, kind in required.items():
        if key not in table:
            raise _Mistake(f"{where} has no {key}. Add it, as {_TYPE_NAMES[kind]}.")


def _parse(root: Path, table: dict[str, Any]) -> Series:
    if type(table.get("format")) is int and table["format"] != FORMAT:
        raise _Mistake(
            f"this flexfork reads format {FORMAT}, not {table['format']}. Upgrade it."
        )
    _check_keys(table, _SERIES_KEYS, {"patch": dict}, "the top level")
    bases = tuple(table["bases"])
    for base in bases:
        if not re.fullmatch(r"[0-9]+\.[0-9]+\.[0-9]+", base):
            raise _Mistake(f"the base {base!r} is not a release number such as 2.11.0.")
    if table["default_base"] not in bases:
        raise _Mistake(
            f"default_base {table['default_base']!r} must be one of the bases."
        )
    if table["release"] < 1:
        raise _Mistake("release must be 1 or more.")

    patches: list[Patch] = []
    for number, entry in enumerate(table.get("patch", []), start=1):
        where = f"patch {entry.get('name', number)!r}"
        _check_keys(entry, _PATCH_KEYS, _OPTIONAL_PATCH_KEYS, where)
        fields: dict[str, Any] = {
            k: tuple(v) if type(v) is list else v for k, v in entry.items()
        }
        patches.append(Patch(**fields))
        _check_patch(patches[-1], patches[:-1], bases, where)
    return Series(root, table["release"], bases, table["default_base"], tuple(patches))


def _check_patch(
    patch: Patch, earlier: list[Patch], bases: tuple[str, ...], where: str
) -> None:
    names = {other.name for other in earlier}
    if not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", patch.name):
        raise _Mistake(
            f"{where} must be named with lower-case words joined by hyphens."
        )
    if patch.name in names:
        raise _Mistake(f"{where} is listed twice. Rename or remove one.")
    if not patch.tests:
        raise _Mistake(f"{where} has no tests. List at least one file below test/.")
    for need in patch.needs:
        if need not in names:
            raise _Mistake(
                f"{where} needs {need!r}, which must be a patch listed above it."
            )
    for base in patch.fixed_upstream:
        if base not in bases:
            raise _Mistake(
                f"{where} is fixed upstream in {base!r}, which is not one of the bases."
            )
    for key, folder in (("overlay", "torch_overlay"), ("tests", "test")):
        for path in getattr(patch, key):
            if not stays_inside(path):
                raise _Mistake(
                    f"in {where}, {path!r} must be a plain path below {folder}/."
                )
            for other in earlier:
                if path in getattr(other, key):
                    raise _Mistake(
                        f"{where} and {other.name!r} both own {path}. Keep one owner."
                    )
