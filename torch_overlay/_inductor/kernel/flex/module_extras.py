"""Sinks and dropout in the device code of FlexAttention's kernels in Python modules."""

from typing import Any

from torch._inductor.runtime.gluon_compat import tl, triton
from torch._inductor.runtime.template_tensor import row_pointer, Tensor


@triton.jit
def count_sink(maximum: tl.tensor, total: tl.tensor, sink: tl.tensor) -> Any:
    """The rows' maximum and total with a natural ``sink``, and the factor for their output."""
    sink *= 1.4426950408889634
    highest = tl.maximum(maximum, sink)
    shift = tl.where(highest == float("-inf"), 0.0, highest)
    decay = tl.exp2(maximum - shift)
    return highest, total * decay + tl.exp2(sink - shift), decay


@triton.jit
def is_kept(codes: tl.tuple, indices: tl.tuple, THRESHOLD: tl.constexpr) -> tl.tensor:
    """``codes`` are those of the queries and the keys."""
    b, h, m, n = indices
    return _code(codes[0], b, h, m) * _code(codes[1], b, h, n) > THRESHOLD


@triton.jit
def _code(codes: Tensor, b: tl.tensor, h: tl.tensor, i: tl.tensor) -> tl.tensor:
    return tl.load(row_pointer(codes, b, h, 0) + i)
