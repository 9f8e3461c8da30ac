"""Interval arithmetic: bounds on a value of a mask_mod over whole blocks.

A rule applies the traced function itself to the ends of its operands' intervals, so
that it promotes and rounds as the exact evaluation does. It returns None where it
cannot prove a bound, for example if an integer might overflow.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .program import LIMITS, Node


# Bounding a lookup takes up to eight times the size of its table.
_MAX_TABLE_BYTES = 8 << 20


class Interval:
    """For each block, ``lo <= value <= hi``. Floating-point bounds are finite.

    For a boolean, ``lo`` means "everywhere" and ``hi`` means "perhaps somewhere".
    """

    __slots__ = ("lo", "hi", "known_extent")

    def __init__(self, lo: Any, hi: Any, extent: Sequence[float] | None = None) -> None:
        self.lo, self.hi, self.known_extent = lo, hi, extent

    @property
    def extent(self) -> Sequence[float]:
        """Bounds over all blocks, as Python numbers. May wait for the device."""
        if self.known_extent is None:
            self.known_extent = torch.stack((self.lo.min(), self.hi.max())).tolist()
        return self.known_extent

    @property
    def ends(self) -> tuple[Any, ...]:
        return (self.lo,) if self.lo is self.hi else (self.lo, self.hi)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Interval":
        """Selects from the blocks, or rearranges them."""
        ends = [function(end) for end in self.ends]
        return Interval(ends[0], ends[-1], self.known_extent)


def can_bound(node: Node) -> bool:
    return not node.shape and node.dtype in LIMITS


def extent_of(node: Node, lengths: Sequence[int]) -> tuple[int, int] | None:
    """The extent of an index or of its coordinates, which spares a wait for the device."""
    if node.op == "index":
        return 0, lengths[min(node.axes)] - 1
    if node.op in ("floor_divide", "remainder"):
        x, n = node.inputs
        if type(n) is int and n > 0 and (extent := extent_of(x, lengths)):
            return (0, n - 1) if node.op == "remainder" else (0, extent[1] // n)
    return None


def _fits(extent: Sequence[float], dtype: torch.dtype) -> bool:
    lowest, highest = LIMITS[dtype]
    return lowest <= extent[0] and extent[1] <= highest  # False for NaN.


def if_finite(x: Interval) -> Interval | None:
    return None if x.lo.is_floating_point() and not _fits(x.extent, x.lo.dtype) else x


def _increasing(node: Node, *operands: Interval) -> Interval:
    return Interval(
        node.call(*[x.lo for x in operands]), node.call(*[x.hi for x in operands])
    )


def _decreasing(node: Node, x: Interval) -> Interval:
    return Interval(node.call(x.hi), node.call(x.lo))


def _difference(node: Node, x: Interval, y: Interval) -> Interval:
    """Rises with ``x`` and falls with ``y``."""
    return Interval(node.call(x.lo, y.hi), node.call(x.hi, y.lo))


def _less(node: Node, x: Interval, y: Interval) -> Interval:
    return Interval(node.call(x.hi, y.lo), node.call(x.lo, y.hi))


def _corners(node: Node, *operands: Interval) -> Interval:
    """Monotonic in each operand, in either direction."""
    values = [
        node.call(*ends) for ends in itertools.product(*[x.ends for x in operands])
    ]
    return Interval(
        functools.reduce(torch.minimum, values), functools.reduce(torch.maximum, values)
    )


def _magnitude(node: Node, x: Interval, *rest: Interval) -> Interval:
    """Rises with the distance of ``x`` from zero."""
    if x.lo.dtype == torch.bool:
        return _increasing(node, x, *rest)
    nearest = torch.maximum(x.lo, x.hi.clamp(max=0))
    others = [y.lo for y in rest]
    farthest = torch.maximum(node.call(x.lo, *others), node.call(x.hi, *others))
    return Interval(node.call(nearest, *others), farthest)


def _without_overflow(
    rule: Callable[..., Interval], exact: Callable[..., float]
) -> Callable[..., Interval | None]:
    """Applies ``rule`` if ``exact``, in Python's integers, stays within the dtype."""

    def checked(node: Node, *operands: Interval) -> Interval | None:
        if node.dtype.is_floating_point or node.dtype == torch.bool:
            return rule(node, *operands)
        values = [
            exact(*ends) for ends in itertools.product(*[x.extent for x in operands])
        ]
        extent = (0 if rule is _magnitude else min(values), max(values))
        if not _fits(extent, node.dtype):
            return None
        result = rule(node, *operands)
        return Interval(result.lo, result.hi, extent)

    return checked


_square = _without_overflow(_magnitude, lambda x, *_: x * x)
_product = _without_overflow(_corners, operator.mul)


def _mul(node: Node, x: Interval, y: Interval) -> Interval | None:
    if node.dtype == torch.bool:
        return _increasing(node, x, y)
    if x is y:
        return _square(Node("square", node.dtype, call=torch.square), x)
    return _product(node, x, y)


def _pow(node: Node, x: Interval, y: Interval) -> Interval | None:
    return _square(node, x, y) if not isinstance(y.lo, Tensor) and y.lo == 2 else None


def _div(node: Node, x: Interval, y: Interval) -> Interval | None:
    if y.extent[0] <= 0 <= y.extent[1]:
        return None
    if node.dtype.is_floating_point:
        return _corners(node, x, y) if node.op == "div" else None
    if y.extent[0] < 0 and x.extent[0] == LIMITS[node.dtype][0]:
        return None
    return _corners(node, x, y)


def _remainder(node: Node, x: Interval, y: Interval) -> Interval | None:
    if node.dtype.is_floating_point or y.extent[0] <= 0 or not isinstance(x.lo, Tensor):
        return None
    if node.op == "fmod" and x.extent[0] < 0:
        return None
    # Within one period, the remainder rises with x.
    lo, hi = node.call(x.lo, y.lo), node.call(x.hi, y.lo)
    one_period = (x.lo // y.lo == x.hi // y.lo) & (y.lo == y.hi)
    largest = torch.zeros_like(hi).add_(y.hi).sub_(1)
    return Interval(
        lo * one_period, hi.where(one_period, largest), (0, y.extent[1] - 1)
    )


def _right_shift(node: Node, x: Interval, y: Interval) -> Interval | None:
    if y.extent[0] < 0 or y.extent[1] >= 8 * node.dtype.itemsize - 1:
        return None
    return _corners(node, x, y)


def _eq(node: Node, x: Interval, y: Interval) -> Interval:
    return Interval((x.lo >= y.hi) & (x.hi <= y.lo), (x.lo <= y.hi) & (x.hi >= y.lo))


def _ne(node: Node, x: Interval, y: Interval) -> Interval:
    return Interval((x.lo > y.hi) | (x.hi < y.lo), (x.lo < y.hi) | (x.hi > y.lo))


def _truth(node: Node, x: Interval) -> Interval:
    return x if x.lo.dtype == torch.bool else _ne(node, x, Interval(0, 0))


def _logical(rule: Callable[..., Interval]) -> Callable[..., Interval]:
    return lambda node, *operands: rule(node, *[_truth(node, x) for x in operands])


def _where(node: Node, condition: Interval, x: Interval, y: Interval) -> Interval:
    return Interval(
        torch.minimum(
            *[node.call(c, x.lo, y.lo) for c in (condition.lo, condition.hi)]
        ),
        torch.maximum(
            *[node.call(c, x.hi, y.hi) for c in (condition.lo, condition.hi)]
        ),
    )


def _cast(node: Node, x: Interval) -> Interval | None:
    if node.dtype == torch.bool:
        return _truth(node, x)
    if x.lo.dtype == torch.bool or _fits(x.extent, node.dtype):
        return _increasing(node, x)
    return None


def _lookup(node: Node, table: Tensor, *indices: Interval) -> Interval | None:
    """Bounds the table between the first and the last entry that a block may read."""
    first: Any = 0
    last: Any = 0
    for index, size in zip(indices, table.shape):
        if index.extent[0] < -size or index.extent[1] >= size:
            return None
        lo, hi = index.lo.long(), index.hi.long()
        wraps = (lo < 0) & (hi >= 0)
        first = first * size + (lo % size).masked_fill(wraps, 0)
        last = last * size + (hi % size).masked_fill(wraps, size - 1)

    # Level k of a heap has the extremes of aligned runs of 2**k entries. Any range
    # that is no longer than those lies within the runs of its two ends.
    depth = (table.numel() - 1).bit_length()
    flat = table.flatten()
    leaves = torch.cat((flat, flat[-1:].expand(2**depth - len(flat))))
    powers = 1 << torch.arange(depth + 1, device=table.device)
    level = torch.bucketize((last - first).contiguous(), powers, right=True)
    bounds = []
    for extreme in (torch.minimum, torch.maximum):
        levels = [leaves]
        for _ in range(depth):
            levels.append(extreme(levels[-1][::2], levels[-1][1::2]))
        heap = torch.cat(levels[::-1])
        runs = [heap[((end + 2**depth) >> level) - 1] for end in (first, last)]
        bounds.append(extreme(*runs))
    return Interval(*bounds)


_RULES: dict[str, Callable[..., Interval | None]] = {
    "add": _without_overflow(_increasing, operator.add),
    "sub": _without_overflow(_difference, operator.sub),
    "neg": _without_overflow(_decreasing, operator.neg),
    "abs": _without_overflow(_magnitude, abs),
    "square": _square,
    "pow": _pow,
    "mul": _mul,
    "div": _div,
    "floor_divide": _div,
    "trunc_divide": _div,
    "remainder": _remainder,
    "fmod": _remainder,
    "bitwise_right_shift": _right_shift,
    "minimum": _increasing,
    "maximum": _increasing,
    "clamp": _increasing,
    "round": _increasing,
    "eq": _eq,
    "ne": _ne,
    "lt": _less,
    "le": _less,
    "gt": _difference,
    "ge": _difference,
    "bitwise_and": _increasing,
    "bitwise_or": _increasing,
    "bitwise_xor": _ne,
    "bitwise_not": _decreasing,
    "logical_and": _logical(_increasing),
    "logical_or": _logical(_increasing),
    "logical_xor": _logical(_ne),
    "logical_not": _logical(_decreasing),
    "where": _where,
    "cast": _cast,
}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def unbounded(node: Node, device: torch.device) -> Interval | None:
    """The whole range of the dtype. None for a float, which may be NaN."""
    if not can_bound(node) or node.dtype.is_floating_point:
        return None
    limits = LIMITS[node.dtype]
    ends = [
        torch.full((1, 1, 1, 1), x, dtype=node.dtype, device=device) for x in limits
    ]
    return Interval(ends[0], ends[1], limits)


def _operand(x: Any, device: torch.device) -> Interval | None:
    if x is None or isinstance(x, Interval):
        return x
    if not isinstance(x, Tensor):
        return Interval(x, x, (x, x)) if math.isfinite(x) else None
    x = x.to(device)
    return if_finite(Interval(x, x)) if x.dtype in LIMITS else None


def has_rule(node: Node) -> bool:
    """Whether the step may have bounds. Its operands' values decide if it does."""
    if node.op in ("bitwise_and", "bitwise_or", "bitwise_xor"):
        return can_bound(node) and node.dtype == torch.bool
    if node.op == "lookup":
        return can_bound(node) and node.inputs[0].nbytes <= _MAX_TABLE_BYTES
    return can_bound(node) and node.op in _RULES


def _apply_rule(node: Node, inputs: Sequence[Any], device: torch.device) -> Any:
    if not has_rule(node):
        return None
    is_lookup = node.op == "lookup"
    operands: list[Any] = [_operand(x, device) for x in inputs[is_lookup:]]
    if None in operands:
        return None
    if is_lookup:
        return _lookup(node, inputs[0], *operands)

    # A constant is converted to the others' dtype, in which it might wrap around.
    for x in operands:
        if not isinstance(x.lo, Tensor) or x.lo.dim() == 0:
            dtype = node.dtype
            if node.op in _COMPARISONS:
                dtype = torch.result_type(operands[0].lo, operands[1].lo)
            if dtype not in LIMITS:  # An integer and a float meet in the default dtype.
                return None
            if getattr(x.lo, "dtype", None) != dtype and not _fits(x.extent, dtype):
                return None
    return _RULES[node.op](node, *operands)


def bound(device: torch.device, node: Node, inputs: Sequence[Any]) -> Any:
    """A step of a program on intervals. Constants stay tensors."""
    if node.op == "constant":
        return node.value
    result = _apply_rule(node, inputs, device)
    return (result and if_finite(result)) or unbounded(node, device)
