"""The rules of PyTorch's linters and packaging that ruff and mypy do not check here."""

import posixpath
import re
from collections.abc import Iterator

from flexfork.series import Patch, Series
from flexfork.upstream import Upstream


_LARGEST_PATCH = 2000
_TEMPLATES = "torch/_inductor/kernel/flex/templates"
# The files that a rule is for, the new lines that break it, and the remedy.
_LINE_RULES = (
    (r"", r"\t|[ ]$", "remove the tab or the trailing space"),
    (r"\.py$", r"# (noqa|type: ignore)(?![:\[])", "name the error that is ignored"),
    (r"^torch/.*\.py$", r"^ *assert ", "raise an error in place of assert"),
    (r"^torch/_inductor/.*\.py$", r"(?<![\w.])set[(\[]", "use OrderedSet in Inductor"),
)
# The files that a rule is for, what each must hold, and the remedy.
_FILE_RULES = (
    (r"", r"[^\n]\n\Z", "end it with one newline"),
    (
        r"^test/",
        r'\A# Owner\(s\): \["(module|oncall): ',
        "start it with an Owner(s) line",
    ),
    (
        r"^test/",
        r'\nif __name__ == "__main__":\n(    .*\n)* +run_tests\(',
        'call run_tests() under `if __name__ == "__main__"`',
    ),
    (
        r"^torch(/[a-z]\w*)+(/__init__)?\.py$",
        r"\n__all__\b",
        "give a public module __all__",
    ),
)


def _new_file_faults(
    name: str, text: str, packages: set[str], upstream: Upstream
) -> Iterator[str]:
    for files, required, remedy in _FILE_RULES:
        if re.search(files, name) and not re.search(required, text):
            yield remedy
    folder = posixpath.dirname(name)
    if name.startswith("torch/") and not name.endswith(".py"):
        if folder != _TEMPLATES or not name.endswith(".jinja"):
            yield f"PyTorch would not package it: make it a .jinja file in {_TEMPLATES}"
    elif name.startswith("torch/") and folder not in packages:
        if upstream.read(f"{folder}/__init__.py") is None:
            yield "give its folder an __init__.py"


def convention_faults(series: Series, upstream: Upstream, patch: Patch) -> list[str]:
    base = upstream.base()
    packages = {
        name.removesuffix("/__init__.py")
        for need in series.select([patch.name])
        for name in need.modules(base)
    }
    faults = []
    changes = series.changes(patch, base)
    for name, (added, removed) in changes.items():
        for files, forbidden, remedy in _LINE_RULES:
            is_inherited = any(re.search(forbidden, line) for line in removed)
            if re.search(files, name) and not is_inherited:
                lines = [line for line in added if re.search(forbidden, line)]
                faults += [f"{name}: {remedy}: {line.strip()[:60]}" for line in lines]
    for name, source in patch.own_files(base).items():
        text = series.read(source).decode()
        remedies = _new_file_faults(name, text, packages, upstream)
        faults += [f"{name}: {remedy}" for remedy in remedies]
    size = sum(len(added) + len(removed) for added, removed in changes.values())
    if size > _LARGEST_PATCH:
        faults.append(f"it changes {size} lines: split it, to {_LARGEST_PATCH} at most")
    return [f"patch {patch.name}: {fault}" for fault in faults]
