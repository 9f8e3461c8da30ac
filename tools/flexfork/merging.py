"""A three-way merge of one file, in which neighbouring imports do not conflict."""

import ast
import re
from dataclasses import dataclass

from flexfork.files import scratch_folder, write_tree
from flexfork.git import git, GitError


_LINE_LENGTH = 88


@dataclass(frozen=True)
class _Import:
    text: str  # with the comments and empty lines above it
    node: ast.Import | ast.ImportFrom

    @property
    def module(self) -> str:
        if isinstance(self.node, ast.Import):
            return ast.unparse(self.node.names[0])
        return "." * self.node.level + (self.node.module or "")

    @property
    def names(self) -> set[str]:
        return set(map(ast.unparse, self.node.names))

    @property
    def rank(self) -> tuple[bool, bool, int, bool, str]:
        """PyTorch's order: absolute before relative, and `import` before `from`."""
        level = getattr(self.node, "level", 0)
        is_from = isinstance(self.node, ast.ImportFrom)
        is_future = self.module == "__future__"
        return not is_future, level > 0, -level, is_from, self.module.lower()


# Keyed by the kind of statement, its module, and how many such come before it.
_Imports = dict[tuple[type, str, int], _Import]


def _split(source: str) -> tuple[str, _Imports, str]:
    """A module's first run of imports, and the text before and after it."""
    lines = [f"{line}\n" for line in source.removesuffix("\n").split("\n")]
    imports: _Imports = {}
    start = end = 0
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            if not imports:
                start = end = node.lineno - 1
            each = _Import("".join(lines[end : node.end_lineno]), node)
            kind = type(node), each.module
            imports[*kind, sum(key[:2] == kind for key in imports)] = each
            end = node.end_lineno or end
        elif imports:
            break
    return "".join(lines[:start]), imports, "".join(lines[end:])


def _merge_import(
    ours: _Import | None, base: _Import | None, theirs: _Import | None
) -> str:
    old, mine, other = (each.text if each else "" for each in (base, ours, theirs))
    if other in (old, mine):
        return mine
    if mine == old:
        return other
    before, *after = (each.names if each else set() for each in (base, ours, theirs))
    names = (after[0] & after[1]) | ((after[0] | after[1]) - before)
    model = ours or theirs
    if not names or model is None:
        return ""
    above, keyword, statement = model.text.rpartition(f"from {model.module} import")
    # The statement is written anew, so only comments that both have above it can stay.
    comments = {
        tuple(re.findall("#.*", text)) for text in (above, mine or other, other or mine)
    }
    if not keyword or len(comments) > 1 or "*" in names:
        raise GitError(f"both sides change the import of {model.module}")
    listed = sorted(names, key=str.lower)
    line = f"{keyword} {', '.join(listed)}"
    if len(line) > _LINE_LENGTH or statement.endswith(",\n)\n"):
        line = f"{keyword} (\n" + "".join(f"    {name},\n" for name in listed) + ")"
    return f"{above}{line}\n"


def _merge_imports(ours: _Imports, base: _Imports, theirs: _Imports) -> str:
    if [key for key in base if key in theirs] != [key for key in theirs if key in base]:
        raise GitError("one side reorders the imports that the other changes")
    order = list(ours)
    place = 0
    for key, each in theirs.items():
        if key not in order:
            # Imports that only our side has are in the same gap, in an unknown order.
            while (
                place < len(order)
                and order[place] not in theirs
                and ours[order[place]].rank < each.rank
            ):
                place += 1
            order.insert(place, key)
        place = order.index(key) + 1
    return "".join(
        _merge_import(ours.get(key), base.get(key), theirs.get(key)) for key in order
    )


def _merge_lines(name: str, *versions: bytes) -> bytes:
    files = dict(zip(("ours", "base", "theirs"), versions))
    with scratch_folder() as folder:
        write_tree(folder, files)
        try:
            return git(folder, "merge-file", "--stdout", *files)
        except GitError:
            raise GitError(f"both sides change the same lines of {name}") from None


def merge(name: str, ours: bytes, base: bytes, theirs: bytes) -> bytes:
    """Makes in `ours` the changes from `base` to `theirs`, or raises GitError."""
    if ours == base:
        return theirs
    try:
        return _merge_lines(name, ours, base, theirs)
    except GitError as conflict:
        try:
            parts = [_split(version.decode()) for version in (ours, base, theirs)]
        except (SyntaxError, ValueError):
            raise conflict from None
    imports = _merge_imports(*(imports for _, imports, _ in parts))
    return _merge_lines(
        name, *(f"{head}{imports}{rest}".encode() for head, _, rest in parts)
    )
