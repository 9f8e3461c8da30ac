"""Reads TOML that people type, and names each mistake with its file and its remedy."""

import difflib
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from flexfork.errors import FlexforkError


_TYPE_NAMES = {
    bool: "true or false",
    dict: "a list of tables",
    int: "a whole number",
    list: "a list of strings",
    str: "a string that is not empty",
}


class Mistake(Exception):
    """Raised inside `reading`, which adds the file's name."""


@contextmanager
def reading(path: Path) -> Iterator[str]:
    try:
        yield path.read_text("utf-8-sig")
    except (Mistake, tomllib.TOMLDecodeError) as mistake:
        raise FlexforkError(f"{path}: {mistake}") from None
    except UnicodeDecodeError:
        raise FlexforkError(f"{path} is not UTF-8. Save it as UTF-8.") from None


def _has_type(value: Any, kind: type) -> bool:
    if kind in (list, dict):
        item_type = str if kind is list else dict
        return type(value) is list and all(type(item) is item_type for item in value)
    return type(value) is kind and bool(str(value).strip())


def checked(
    table: dict[str, Any],
    required: dict[str, type],
    optional: dict[str, type],
    where: str,
) -> dict[str, Any]:
    """The table with tuples for lists. The type `dict` stands for a list of tables."""
    known = required | optional
    for key, value in table.items():
        if key not in known:
            choices = difflib.get_close_matches(key, known, n=1) or list(known)
            raise Mistake(
                f"{where} has the unknown key {key!r}. Use {' or '.join(choices)}."
            )
        if not _has_type(value, known[key]):
            raise Mistake(
                f"in {where}, {key} must be {_TYPE_NAMES[known[key]]}, not {value!r}."
            )
        if known[key] is list and len(set(value)) < len(value):
            raise Mistake(f"in {where}, {key} has an entry twice. Remove one.")
    for key, kind in required.items():
        if key not in table:
            raise Mistake(f"{where} has no {key}. Add it, as {_TYPE_NAMES[kind]}.")
    return {k: tuple(v) if type(v) is list else v for k, v in table.items()}
