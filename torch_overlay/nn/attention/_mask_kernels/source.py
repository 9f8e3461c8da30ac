"""Writes the part of a mask_mod that reads pairs as Triton source.

Numbers are arguments of the kernel, so the source depends only on operations and dtypes.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.attention._mask_analysis.program import KEY, LIMITS, Node, Program


# "@" stands for the module: exact or bounds.
_PREDICATES = {
    "eq": "@equal({0}, {1})",
    "ne": "@flip(@equal({0}, {1}))",
    "lt": "@less({0}, {1})",
    "gt": "@less({1}, {0})",
    "le": "@flip(@less({1}, {0}))",
    "ge": "@flip(@less({0}, {1}))",
    "logical_and": "@minimum(@truth({0}), @truth({1}))",
    "logical_or": "@maximum(@truth({0}), @truth({1}))",
    "logical_xor": "@flip(@equal(@truth({0}), @truth({1})))",
    "logical_not": "@flip(@truth({0}))",
}
_SELECTIONS = {
    "cast": "{0}",
    "round": "{0}",
    "minimum": "@minimum({0}, {1})",
    "maximum": "@maximum({0}, {1})",
    "clamp": "@minimum(@maximum({0}, {1}), {2})",
    "where": "@where({0}, {1}, {2})",
}
_ON_BOOLEANS = _SELECTIONS | {
    "add": _SELECTIONS["maximum"],
    "mul": _SELECTIONS["minimum"],
    "bitwise_and": _SELECTIONS["minimum"],
    "bitwise_or": _SELECTIONS["maximum"],
    "bitwise_xor": _PREDICATES["ne"],
    "bitwise_not": "@flip({0})",
}
_SQUARE = "@multiply(@magnitude({0}), @magnitude({0}))"
_ON_INTEGERS = _SELECTIONS | {
    "add": "@add({0}, {1})",
    "sub": "@add({0}, @negate({1}))",
    "neg": "@negate({0})",
    "abs": "@magnitude({0})",
    "mul": "@multiply({0}, {1})",
    "square": _SQUARE,
    "floor_divide": "@floor_divide({0}, {1})",
    "remainder": "@remainder({0}, {1})",
    "bitwise_and": "@bit_and({0}, {1})",
    "bitwise_or": "@bit_or({0}, {1})",
    "bitwise_xor": "@bit_xor({0}, {1})",
    "bitwise_not": "@bit_not({0})",
}


# Beyond these, a compile takes many seconds.
_MAX_SOURCES, _MAX_STEPS = 16, 128


class Unsupported(Exception):
    """The function needs torch's operators."""


def is_in_memory(x: torch.Tensor) -> bool:
    """Whether its values are what a kernel finds at its address."""
    return type(x) in (torch.Tensor, torch.nn.Parameter) and not x.is_neg()


def _check(node: Node) -> None:
    if node.shape or node.dtype not in LIMITS or node.dtype.is_floating_point:
        raise Unsupported


def _dtype(x: Any) -> torch.dtype:
    if isinstance(x, Node):
        return x.dtype
    if not isinstance(x, int):
        raise Unsupported
    return torch.bool if isinstance(x, bool) else torch.int64


def _compared_as(inputs: Sequence[Any]) -> torch.dtype:
    """As ``torch.result_type``: a constant has no dimensions, and a number ranks last."""
    rank = lambda x: (x.op != "constant") + 1 if isinstance(x, Node) else 0
    ranked = [(rank(x), _dtype(x)) for x in inputs if _dtype(x) != torch.bool]
    highest = max((r for r, _ in ranked), default=0)
    dtypes = [dtype for r, dtype in ranked if r == highest]
    return functools.reduce(torch.promote_types, dtypes, torch.bool)


def _converted(value: str, old: torch.dtype, new: torch.dtype) -> str:
    (old_lowest, old_highest), (lowest, highest) = LIMITS[old], LIMITS[new]
    if lowest <= old_lowest and old_highest <= highest:
        return value
    if new == torch.bool:
        return f"@truth({value})"
    return f"@wrap({value}, {lowest}, {highest})"


def _template(node: Node) -> str:
    x, y = node.inputs[0], node.inputs[-1]
    if node.op in _PREDICATES:
        return _PREDICATES[node.op]
    if node.dtype == torch.bool:
        template = _ON_BOOLEANS.get(node.op)
    elif (node.op == "mul" and x is y) or (node.op == "pow" and y == 2):
        template = _SQUARE
    else:
        template = _ON_INTEGERS.get(node.op)
    if template is None:
        raise Unsupported
    return _converted(template, torch.int64, node.dtype)


class Source:
    """The body of a function of ``(inputs, indices, b, h, q, kv)``.

    ``inputs`` has the views of each of the program's sources, and then the ``scalars``.
    ``indices`` are the mask_mod's arguments, and the others their places in the views.
    """

    def __init__(self, pairs: Program, device: torch.device) -> None:
        if len(pairs.sources) > _MAX_SOURCES or len(pairs.steps) > _MAX_STEPS:
            raise Unsupported
        self.scalars: list[Any] = []
        self._first_scalar = len(pairs.sources)
        names: dict[Node, str] = {}
        lines = []

        def assign(node: Node, value: str) -> None:
            names[node] = f"v{len(names)}"
            lines.append(f"    {names[node]} = {value}\n")

        for k, node in enumerate(pairs.sources):
            _check(node)
            position = "kv" if KEY in node.axes else "q"
            assign(node, f"@read(inputs[{k}], b, h, {position})")
        for node, _ in pairs.steps:
            _check(node)
            if node.op == "index":
                assign(node, f"indices[{min(node.axes)}]")
                continue
            if (value := node.value) is not None:
                if not is_in_memory(value):
                    raise Unsupported
                # A GPU's function may capture a number on the CPU.
                on_device = value.device == device
                assign(node, self._scalar(value if on_device else int(value)))
                continue
            template = _template(node)
            dtype = _compared_as(node.inputs) if node.op in _PREDICATES else node.dtype
            operands = [
                _converted(
                    names[x] if isinstance(x, Node) else self._scalar(x),
                    _dtype(x),
                    torch.bool if (node.op, k) == ("where", 0) else dtype,
                )
                for k, x in enumerate(node.inputs)
            ]
            assign(node, template.format(*operands))
        self.body = "".join(lines) + f"    return {names[pairs.outputs[0]]}\n"

    def _scalar(self, x: Any) -> str:
        name = f"inputs[{self._first_scalar + len(self.scalars)}]"
        if isinstance(x, torch.Tensor):
            self.scalars.append(x)
            return f"@number(tl.load({name}))"
        if not LIMITS[torch.int64][0] <= x <= LIMITS[torch.int64][1]:
            raise Unsupported
        self.scalars.append(int(x))
        return f"@number({name})"
