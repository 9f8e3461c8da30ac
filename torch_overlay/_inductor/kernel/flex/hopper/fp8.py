"""The forward's second matmul in float8, which wants the values transposed.

A thread holds two adjacent scores of every eight, but must supply four adjacent weights of every
sixteen. Rather than trading weights between threads, the transposed values are put in the order
in which the threads hold them.
"""

from typing import Any

import sympy

from torch._inductor.runtime.gluon_compat import gl, gluon, warpgroup_mma
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from . import ptx


KEYS_IN_ORDER = 16


def key_at(place: sympy.Expr) -> sympy.Expr:
    """The key that stands at that place among the transposed values."""
    return (
        KEYS_IN_ORDER * FloorDiv(place, KEYS_IN_ORDER)
        + 8 * ModularIndexing(place, 2, 2)
        + 2 * ModularIndexing(place, 4, 4)
        + ModularIndexing(place, 1, 2)
    )


@gluon.jit
def pack_weights(tile: gl.tensor) -> gl.tensor:
    """Rounds four weights into each word."""
    groups = tile.reshape([64, tile.shape[1] // 16, 2, 4, 2]).permute((0, 1, 3, 2, 4))
    even, odd = gl.split(groups.reshape([64, tile.shape[1] // 4, 2, 2]))
    first, third = gl.split(even)
    second, fourth = gl.split(odd)
    return ptx.round_four(first, second, third, fourth)


@gluon.jit
def start_weighted_sums(words: gl.tensor, values: gl.tuple, sums: gl.tuple) -> Any:
    """As the function of that name for 16 bits."""
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, sums[0].type.layout, 4)
    twice = gl.join(words, words)
    repeated = gl.join(twice, twice).reshape([64, 4 * words.shape[1]])
    weights = ptx.split_four(gl.convert_layout(repeated, LAYOUT))
    columns = values[0].permute((1, 0))
    return warpgroup_mma(weights, columns, sums[0], is_async=True), words
