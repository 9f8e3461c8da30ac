"""Tensors in global memory, and moving their rows in and out."""

from typing import Any

from torch._inductor.runtime import gluon_helpers
from torch._inductor.runtime.gluon_compat import gl, gluon, tma
from torch._inductor.runtime.template_tensor import row_pointer, Tensor

from . import config, ptx


@gluon.constexpr_function
def shared_layout(width: int, bits: int = 16, rank: int = 2) -> Any:
    return gl.NVMMASharedLayout(min(128, width * bits // 8), bits, rank=rank)


@gluon.jit
def _tma_stride(x: Tensor, DIM: gl.constexpr) -> gl.tensor:
    # A dimension of one element can have any stride, but TMA wants an aligned one.
    return gl.where(x.size[DIM] == 1, 16, x.stride[DIM])


@gluon.jit
def describe(x: Tensor, ROWS: gl.constexpr, WIDTH: gl.constexpr) -> Any:
    """TMA reads zeros past the end of a sequence or a head, and writes nothing there."""
    return tma.make_tensor_descriptor(
        x.pointer,
        [x.size[0], x.size[1], x.size[2], x.size[3]],
        [_tma_stride(x, 0), _tma_stride(x, 1), _tma_stride(x, 2), 1],
        [1, 1, ROWS, WIDTH],
        shared_layout(WIDTH, x.pointer.dtype.element_ty.primitive_bitwidth, 4),
    )


main_width = gluon.constexpr_function(config.main_width)


@gluon.jit
def describe_parts(x: Tensor, ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> Any:
    MAIN: gl.constexpr = main_width(COLUMNS)
    if MAIN == COLUMNS:
        return (describe(x, ROWS, MAIN),)
    else:
        return describe(x, ROWS, MAIN), describe(x, ROWS, COLUMNS - MAIN)


@gluon.jit
def _make_buffer(descriptor: tma.tensor_descriptor, SLOTS: gl.constexpr) -> Any:
    ROWS: gl.constexpr = descriptor.block_type.shape[2]
    WIDTH: gl.constexpr = descriptor.block_type.shape[3]
    LAYOUT: gl.constexpr = shared_layout(WIDTH, descriptor.dtype.primitive_bitwidth)
    return gl.allocate_shared_memory(descriptor.dtype, [SLOTS, ROWS, WIDTH], LAYOUT)


@gluon.jit
def make_buffers(descriptors: gl.tuple, SLOTS: gl.constexpr) -> Any:
    return [_make_buffer(descriptor, SLOTS) for descriptor in descriptors]


@gluon.jit
def load_rows(
    descriptors: gl.tuple,
    parts: gl.tuple,
    b: gl.tensor,
    h: gl.tensor,
    first_row: gl.tensor,
    barrier: gl.shared_memory_descriptor,
    first_column: gl.tensor = 0,
) -> None:
    for i in gl.static_range(len(parts)):
        target = parts[i].reshape(descriptors[i].block_type.shape)
        corner = [b, h, first_row, first_column + i * parts[0].shape[1]]
        gluon_helpers.tma_load(descriptors[i], corner, barrier, target)


@gluon.constexpr_function
def _store_layout(width: int) -> Any:
    # A matmul's layout after one exchange between lanes, so that each has 4 adjacent columns.
    wide = [[0, 16 << i] for i in range((width // 16).bit_length() - 1)]
    return gl.DistributedLinearLayout(
        [[0, 1], [0, 2], [8, 0], *wide],
        [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]],
        [[16, 0], [32, 0]],
        [],
        [64, width],
    )


@gluon.jit
def store_rows(
    x: Tensor, b: gl.tensor, h: gl.tensor, first_row: gl.tensor, parts: gl.tuple
) -> None:
    for i in gl.static_range(len(parts)):
        part = parts[i].to(x.pointer.dtype.element_ty)
        part = gl.convert_layout(part, _store_layout(part.shape[1]))
        rows = gl.arange(0, part.shape[0], gl.SliceLayout(1, part.type.layout))
        rows = first_row + rows[:, None]
        columns = gl.arange(0, part.shape[1], gl.SliceLayout(0, part.type.layout))
        columns = i * parts[0].shape[1] + columns[None, :]
        # Or each offset would hold registers through the main loop. The factor keeps alignment.
        columns += 256 * ptx.opaque_zero(first_row)
        # Results are dense, so their rows are aligned even where the strides are symbolic.
        starts = gl.multiple_of(row_pointer(x, b, h, rows), [16, 16])
        gl.store(
            starts + columns, part, mask=(rows < x.size[2]) & (columns < x.size[3])
        )
