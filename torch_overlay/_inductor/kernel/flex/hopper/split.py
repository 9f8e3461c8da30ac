"""Splits the forward of a short chunk of queries over the keys, so that it fills the GPU."""

import math

import torch
from torch._inductor.ir import ExternKernel, FixedLayout, TensorBox
from torch._inductor.kernel.flex.call_facts import is_deterministic
from torch._inductor.lowering import lowerings, to_dtype, view
from torch._inductor.virtualized import V

from .call import HopperCall
from .config import ForwardConfig


aten = torch.ops.aten

_MOST_SPLITS = 16
# Of one split. With fewer, writing and merging its result would cost more than it saves.
_LEAST_KEYS = 1024


def count_splits(call: HopperCall, config: ForwardConfig) -> int:
    """Goes by a static query alone: a cached graph serves every value of a symbolic size."""
    sizes = [V.graph.sizevars.simplify(size) for size in call.query.get_size()[:3]]
    if is_deterministic() or not all(size.is_number for size in sizes):
        return 1
    batch, heads, length = map(int, sizes)
    tiles = batch * heads * math.ceil(length / config.tile)
    keys = call.key.get_size()[2]
    is_less = V.graph.sizevars.statically_known_lt
    if is_less(keys, 4 * length):
        return 1

    def cost(splits: int) -> float:
        waves = math.ceil(tiles * splits / config.resident)
        return waves * (1 / splits + 0.01) * (1 if splits == 1 else 1.15)

    choices = range(2, _MOST_SPLITS + 1)
    return min(
        [1, *(n for n in choices if not is_less(keys, n * _LEAST_KEYS))], key=cost
    )


def merge_splits(
    out: TensorBox, lse: TensorBox, maxima: TensorBox, layout: FixedLayout
) -> tuple[TensorBox, ...]:
    """The splits of the float32 inputs follow each other along the batch."""
    splits = out.get_size()[0] // layout.size[0]
    out, lse, maxima = (
        view(x, [splits, *layout.size[: len(x.get_size())]]) for x in (out, lse, maxima)
    )

    def op(target: object, *args: object) -> TensorBox:
        return lowerings[target](*args)

    def unless_empty(x: TensorBox, other: float) -> TensorBox:
        return op(aten.where, op(aten.eq, highest, -math.inf), other, x)

    highest = op(aten.amax, lse, [0])
    weights = op(aten.exp2, op(aten.sub, lse, unless_empty(highest, 0.0)))
    total = unless_empty(op(aten.sum, weights, [0]), 1.0)
    shares = op(aten.unsqueeze, op(aten.div, weights, total), 4)
    merged = to_dtype(op(aten.sum, op(aten.mul, out, shares), [0]), layout.dtype)
    return (
        ExternKernel.require_exact_strides(merged, layout.stride),
        op(aten.add, highest, op(aten.log2, total)),
        op(aten.amax, maxima, [0]),
    )
