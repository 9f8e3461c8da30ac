"""A tensor in global memory, as the device code of a ``ModuleTemplate`` gets it."""

from typing import Any, NamedTuple

from torch._inductor.runtime.gluon_compat import tl, triton


class Tensor(NamedTuple):
    pointer: Any
    size: Any
    stride: Any


@triton.jit
def tensor(pointer: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> Tensor:
    return Tensor(
        pointer,
        [tl.cast(size, tl.int32) for size in sizes],
        [tl.cast(stride, tl.int64) for stride in strides],
    )


@triton.jit
def row_pointer(x: Tensor, b: tl.tensor, h: tl.tensor, row: tl.tensor) -> tl.tensor:
    """The first three dimensions are batch, head and row."""
    return x.pointer + b * x.stride[0] + h * x.stride[1] + row * x.stride[2]
