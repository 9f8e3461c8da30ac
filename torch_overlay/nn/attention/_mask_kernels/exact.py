"""A mask_mod's operations on pairs of tokens. Every value is an int64, and a boolean is 0 or 1."""

import triton
import triton.language as tl


@triton.jit
def load(view: tl.tuple, b: tl.tensor, h: tl.tensor, position: tl.tensor) -> tl.tensor:
    return tl.load(view[0] + b * view[1] + h * view[2] + position * view[3]).to(
        tl.int64
    )


@triton.jit
def read(views: tl.tuple, b: tl.tensor, h: tl.tensor, token: tl.tensor) -> tl.tensor:
    return load(views[0], b, h, token)


@triton.jit
def number(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int64)


@triton.jit
def wrap(x: tl.tensor, LOWEST: tl.constexpr, HIGHEST: tl.constexpr) -> tl.tensor:
    """What a narrower integer keeps of ``x``."""
    return ((x - LOWEST) & (HIGHEST - LOWEST)) + LOWEST


@triton.jit
def truth(x: tl.tensor) -> tl.tensor:
    return (x != 0).to(tl.int64)


@triton.jit
def flip(x: tl.tensor) -> tl.tensor:
    return x ^ 1


@triton.jit
def less(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return (x < y).to(tl.int64)


@triton.jit
def equal(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return (x == y).to(tl.int64)


@triton.jit
def minimum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.minimum(x, y)


@triton.jit
def maximum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y)


@triton.jit
def where(condition: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.where(condition != 0, x, y)


@triton.jit
def add(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x + y


@triton.jit
def negate(x: tl.tensor) -> tl.tensor:
    return -x


@triton.jit
def magnitude(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, -x, x)


@triton.jit
def multiply(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x * y


@triton.jit
def floor_divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    # The compiler may assume that no division is by zero or overflows, even a hidden one.
    divisor = tl.where((y == 0) | (y == -1), 1, y)
    quotient = x // divisor
    rounded_up = (quotient * divisor != x) & ((x < 0) != (divisor < 0))
    return tl.where(y == -1, -x, quotient - rounded_up.to(tl.int64))


@triton.jit
def remainder(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x - floor_divide(x, y) * y


@triton.jit
def bit_and(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x & y


@triton.jit
def bit_or(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x | y


@triton.jit
def bit_xor(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x ^ y


@triton.jit
def bit_not(x: tl.tensor) -> tl.tensor:
    return x ^ -1
