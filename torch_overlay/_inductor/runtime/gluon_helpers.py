"""What generated Gluon kernels call, under one name for every release of Triton."""

from typing import Any

from torch._inductor.runtime.gluon_compat import (
    async_copy,
    builtin,
    gl,
    gluon,
    ir,
    tl,
    tma,
)
from torch._inductor.runtime.triton_compat import libdevice


@builtin
def _tma_add(descriptor: Any, index: Any, source: Any, _semantic: Any = None) -> None:
    index = _semantic._convert_to_ir_values(index, require_i64=False)
    _semantic.builder.create_async_tma_reduce(
        ir.DESCRIPTOR_REDUCE_KIND.ADD, descriptor.handle, index, source.handle
    )


sync_threads = getattr(gl, "barrier", None) or gl.thread_barrier
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
async_load = (
    getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
)
tma_add = getattr(tma, "async_atomic_add", _tma_add)

COMPARISONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}


@builtin
def compare(a: Any, symbol: Any, b: Any, _semantic: Any = None) -> Any:
    """LLVM would vectorize a tile's comparisons, and then pack and unpack their bits."""
    name = COMPARISONS[symbol.value]
    a, b = _semantic.binary_op_type_checking_impl(*map(_semantic.to_tensor, (a, b)))
    if not a.type.is_block() or a.dtype not in (gl.int32, gl.int64):
        return getattr(a, f"__{name}__")(b, _semantic=_semantic)
    code = f"setp.{name}.s{a.dtype.int_bitwidth} $0, $1, $2;"
    registers = "=b,r,r" if a.dtype == gl.int32 else "=b,l,l"
    return gl.inline_asm_elementwise(
        code, registers, [a, b], gl.int1, is_pure=True, pack=1, _semantic=_semantic
    )


# The rest stands in for calls in Inductor's pointwise code that make a tensor with no layout.


@builtin
def full(shape: Any, value: Any, dtype: Any, _semantic: Any = None) -> Any:
    """Takes the layout of whatever it meets. A single element becomes a scalar."""
    is_scalar = all(size == 1 for size in shape)
    return gl.full([] if is_scalar else shape, value, dtype, _semantic=_semantic)


@builtin
def broadcast_to(x: Any, shape: Any, _semantic: Any = None) -> Any:
    """Leaves a scalar as it is, for the tile that it meets to broadcast."""
    x = _semantic.to_tensor(x)
    return tl.broadcast_to(x, shape, _semantic=_semantic) if x.type.is_block() else x


@builtin
def atomic_add(
    pointer: Any, value: Any, mask: Any = None, *, sem: str, _semantic: Any = None
) -> None:
    pointer, value = gl.broadcast(pointer, value, _semantic=_semantic)
    gl.atomic_add(pointer, value, mask, sem=sem, _semantic=_semantic)


@gluon.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return gl.where((a > b) | (a != a), a, b)


@gluon.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return gl.where((a < b) | (a != a), a, b)


@gluon.jit
def sum_tile(x: tl.tensor) -> tl.tensor:
    return gl.sum(gl.sum(x, 1), 0)


@gluon.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    return gl.inline_asm_elementwise(
        "rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], gl.float32, is_pure=True, pack=1
    )


@gluon.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Without libdevice's branch for each element. In float32 it is good to about 5 digits."""
    if x.dtype == gl.float32:
        inverse = reciprocal(gl.exp2(x * 2.8853900817779268) + 1.0)
        square = x * x
        series = x + x * square * (-1 / 3)
        return gl.where(square < 1 / 256, series, 1.0 - 2.0 * inverse)
    else:
        return libdevice.tanh(x)
