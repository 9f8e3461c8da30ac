"""The operations of ``exact`` on blocks. A value is a pair: its least and its greatest.

The host cannot know if a value overflows. So each block checks that for itself, and then
gets the whole range of the dtype.
"""

import triton
import triton.language as tl

from . import exact


Range = tuple[tl.tensor, tl.tensor]

_LOWEST, _HIGHEST = tl.constexpr(-(2**63)), tl.constexpr(2**63 - 1)
# Neither a sum nor a product of operands within these can overflow.
_TERM, _FACTOR = tl.constexpr(2**62 - 1), tl.constexpr(2**31)


@triton.jit
def _within(x: "Range", LIMIT: tl.constexpr) -> tl.tensor:
    return (x[0] >= -LIMIT) & (x[1] <= LIMIT)


@triton.jit
def _only_if(holds: tl.tensor, lo: tl.tensor, hi: tl.tensor) -> "Range":
    return tl.where(holds, lo, _LOWEST), tl.where(holds, hi, _HIGHEST)


@triton.jit
def _corners(
    holds: tl.tensor, operation: tl.constexpr, x: "Range", y: "Range"
) -> "Range":
    a, b = operation(x[0], y[0]), operation(x[0], y[1])
    c, d = operation(x[1], y[0]), operation(x[1], y[1])
    lo = tl.minimum(tl.minimum(a, b), tl.minimum(c, d))
    return _only_if(holds, lo, tl.maximum(tl.maximum(a, b), tl.maximum(c, d)))


@triton.jit
def read(views: tl.tuple, b: tl.tensor, h: tl.tensor, block: tl.tensor) -> "Range":
    return exact.load(views[1], b, h, block), exact.load(views[2], b, h, block)


@triton.jit
def number(x: tl.tensor) -> "Range":
    return exact.number(x), exact.number(x)


@triton.jit
def wrap(x: "Range", LOWEST: tl.constexpr, HIGHEST: tl.constexpr) -> "Range":
    fits = (x[0] >= LOWEST) & (x[1] <= HIGHEST)
    return tl.where(fits, x[0], LOWEST), tl.where(fits, x[1], HIGHEST)


@triton.jit
def truth(x: "Range") -> "Range":
    return ((x[0] > 0) | (x[1] < 0)).to(tl.int64), exact.truth(x[0] | x[1])


@triton.jit
def flip(x: "Range") -> "Range":
    return exact.flip(x[1]), exact.flip(x[0])


@triton.jit
def less(x: "Range", y: "Range") -> "Range":
    return exact.less(x[1], y[0]), exact.less(x[0], y[1])


@triton.jit
def equal(x: "Range", y: "Range") -> "Range":
    always, sometimes = (x[0] >= y[1]) & (x[1] <= y[0]), (x[0] <= y[1]) & (x[1] >= y[0])
    return always.to(tl.int64), sometimes.to(tl.int64)


@triton.jit
def minimum(x: "Range", y: "Range") -> "Range":
    return tl.minimum(x[0], y[0]), tl.minimum(x[1], y[1])


@triton.jit
def maximum(x: "Range", y: "Range") -> "Range":
    return tl.maximum(x[0], y[0]), tl.maximum(x[1], y[1])


@triton.jit
def where(condition: "Range", x: "Range", y: "Range") -> "Range":
    least, most = condition
    lo = tl.minimum(exact.where(least, x[0], y[0]), exact.where(most, x[0], y[0]))
    return lo, tl.maximum(exact.where(least, x[1], y[1]), exact.where(most, x[1], y[1]))


@triton.jit
def add(x: "Range", y: "Range") -> "Range":
    return _only_if(_within(x, _TERM) & _within(y, _TERM), x[0] + y[0], x[1] + y[1])


@triton.jit
def negate(x: "Range") -> "Range":
    return _only_if(x[0] > _LOWEST, -x[1], -x[0])


@triton.jit
def magnitude(x: "Range") -> "Range":
    nearest = tl.maximum(tl.maximum(x[0], -x[1]), 0)
    return _only_if(x[0] > _LOWEST, nearest, tl.maximum(-x[0], x[1]))


@triton.jit
def multiply(x: "Range", y: "Range") -> "Range":
    return _corners(_within(x, _FACTOR) & _within(y, _FACTOR), exact.multiply, x, y)


@triton.jit
def floor_divide(x: "Range", y: "Range") -> "Range":
    holds = (x[0] > _LOWEST) & ((y[0] > 0) | (y[1] < 0))
    return _corners(holds, exact.floor_divide, x, y)


@triton.jit
def remainder(x: "Range", y: "Range") -> "Range":
    """Within one period, it rises with ``x``."""
    first, last = exact.floor_divide(x[0], y[0]), exact.floor_divide(x[1], y[0])
    one_period = (first == last) & (y[0] == y[1])
    lo = tl.where(one_period, x[0] - first * y[0], 0)
    return _only_if(y[0] > 0, lo, tl.where(one_period, x[1] - first * y[0], y[1] - 1))


@triton.jit
def bit_not(x: "Range") -> "Range":
    return exact.bit_not(x[1]), exact.bit_not(x[0])


@triton.jit
def _unknown(x: "Range", y: "Range") -> "Range":
    return tl.full((), _LOWEST, tl.int64), tl.full((), _HIGHEST, tl.int64)


bit_and = bit_or = bit_xor = _unknown
