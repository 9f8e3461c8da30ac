"""What generated Gluon kernels call, under one name for every release of Triton."""

from typing import Any

import triton.language as tl
from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import tma


@builtin
def _tma_add(descriptor: Any, index: Any, source: Any, _semantic: Any = None) -> None:
    index = _semantic._convert_to_ir_values(index, require_i64=False)
    _semantic.builder.create_async_tma_reduce(
        ir.DESCRIPTOR_REDUCE_KIND.ADD, descriptor.handle, index, source.handle
    )


sync_threads = getattr(gl, "barrier", None) or gl.thread_barrier
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_add = getattr(tma, "async_atomic_add", _tma_add)


# The rest stands in for calls in Inductor's pointwise code that make a tensor with no layout.


@builtin
def full(shape: Any, value: Any, dtype: Any, _semantic: Any = None) -> Any:
    """Takes the layout of whatever it meets. A single element becomes a scalar."""
    is_scalar = all(size == 1 for size in shape)
    return gl.full([] if is_scalar else shape, value, dtype, _semantic=_semantic)


@gluon.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return gl.where((a > b) | (a != a), a, b)


@gluon.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return gl.where((a < b) | (a != a), a, b)


@gluon.jit
def sum_tile(x: tl.tensor) -> tl.tensor:
    return gl.sum(gl.sum(x, 1), 0)
