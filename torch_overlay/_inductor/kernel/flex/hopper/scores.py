"""A warpgroup's scores: their matmuls, their layouts, and the mods."""

from typing import Any, NamedTuple

from torch._inductor.kernel.flex.module_extras import is_kept
from torch._inductor.runtime.gluon_compat import (
    gl,
    gluon,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from . import ptx
from .config import Config


LOG2_E = gl.constexpr(1.4426950408889634)


class Call(NamedTuple):
    """The kernel's arguments, and the functions of them that Inductor generates.

    It is only ever passed on: an assignment would try to make tensors of the functions.
    """

    args: Any
    tensors: Any
    mask_mod: Any
    score_mod: Any
    score_mod_backward: Any = None
    add_captured_gradients: Any = None


@gluon.constexpr_function
def mma_layout(width: int, bits: int = 16) -> Any:
    """For the result of a matmul whose operands have ``bits``."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 256 // bits])


@gluon.jit
def zeros(WIDTH: gl.constexpr, BITS: gl.constexpr = 16) -> gl.tensor:
    return gl.zeros([64, WIDTH], gl.float32, mma_layout(WIDTH, BITS))


@gluon.jit
def zeros_like_parts(buffers: gl.tuple) -> Any:
    return [zeros(buffer.shape[2]) for buffer in buffers]


@gluon.jit
def start_row_products(a: gl.tuple, b: gl.tuple) -> Any:
    """Starts a @ b.T. Each part of the head is one group of instructions to wait for."""
    product = zeros(b[0].shape[0], b[0].dtype.primitive_bitwidth)
    for i in gl.static_range(len(a)):
        product = warpgroup_mma(
            a[i], b[i].permute((1, 0)), product, use_acc=i > 0, is_async=True
        )
    return product


@gluon.jit
def start_weighted_sums(pairs: gl.tensor, rows: gl.tuple, sums: gl.tuple) -> Any:
    """Starts sums += pairs @ rows. Returns the sums, and last the registers that they read."""
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, sums[0].type.layout, 2)
    weights = unpack_pairs(pairs, rows[0].dtype, LAYOUT)
    pending = ()
    for i in gl.static_range(len(rows)):
        operand = gl.convert_layout(
            weights, gl.DotOperandLayout(0, sums[i].type.layout, 2)
        )
        pending += (warpgroup_mma(operand, rows[i], sums[i], is_async=True),)  # type: ignore[assignment]
    return pending + (weights,)


@gluon.jit
def pack_pairs(tile: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Rounds each two columns into one word."""
    even, odd = gl.split(tile.reshape([64, tile.shape[1] // 2, 2]))
    return ptx.round_pair(even, odd, DTYPE)


@gluon.jit
def unpack_pairs(
    pairs: gl.tensor, DTYPE: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tensor:
    even, odd = ptx.split_pair(pairs)
    tile = gl.join(even, odd).reshape([64, 2 * pairs.shape[1]])
    return gl.convert_layout(tile.to(DTYPE, bitcast=True), LAYOUT)


@gluon.jit
def row_positions(first: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    # Knowing the sign and the low bits, the compiler folds most of a mod's // and %.
    first = gl.multiple_of(first & 0x7FFFFFC0, 64)
    return (first + gl.arange(0, 64, gl.SliceLayout(1, LAYOUT)))[:, None]


@gluon.jit
def column_positions(
    first: gl.tensor, COUNT: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tensor:
    """``first`` is a multiple of ``COUNT``."""
    offsets = gl.arange(0, COUNT, gl.SliceLayout(0, LAYOUT))
    # Only these two bits differ among threads, so a thread's columns are constants away from
    # its first. If they seemed fixed, each column's offset would keep a register all along.
    own = (first & (2**31 - COUNT)) + (offsets & 6 & ~ptx.opaque_zero(first))
    columns = gl.max_contiguous(own + (offsets & ~6), COUNT)
    return gl.multiple_of(columns, COUNT)[None, :]


@gluon.jit
def mod_indices(
    cfg: "Config",
    tensors: gl.tuple,
    b: gl.tensor,
    h: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
) -> Any:
    # Rows past the end repeat the last one, so that lookups stay inside their tables.
    if cfg.ragged_q:
        m = gl.minimum(m, tensors.q.size[2] - 1)
    if cfg.ragged_kv:
        n = gl.minimum(n, tensors.k.size[2] - 1)
    return b, h, m, n


@gluon.constexpr_function
def to_base_2(cfg: Config) -> float:
    """The factor for the scores that ``finish_scores`` returns."""
    return 1.0 if cfg.has_score_mod else cfg.scale * LOG2_E.value


@gluon.jit
def hide(tile: gl.tensor, visible: gl.tensor) -> gl.tensor:
    return ptx.keep_if(tile, visible.to(gl.int32), gl.cast(float("-inf"), gl.float32))


@gluon.jit
def drop(
    cfg: "Config", tensors: gl.tuple, tile: gl.tensor, indices: gl.tuple
) -> gl.tensor:
    """Zeroes the pairs that dropout drops. It does not scale the others."""
    THRESHOLD: gl.constexpr = cfg.dropout[0]  # type: ignore[index]
    return gl.where(is_kept(tensors.codes, indices, THRESHOLD), tile, 0.0)


@gluon.jit
def finish_scores(
    cfg: "Config",
    call: Call,
    pending: gl.tensor,
    LATER: gl.constexpr,
    indices: gl.tuple,
    is_partial: gl.tensor,
) -> tuple[gl.tensor, gl.tensor]:
    """Waits for the products, before ``LATER`` other groups. Returns them, and the scores."""
    if cfg.has_score_mod:
        products = warpgroup_mma_wait(LATER, deps=[pending])
        tile = call.score_mod(call.args, products * cfg.scale, indices) * LOG2_E
        if is_partial:
            tile = hide(tile, call.mask_mod(call.args, indices))
    else:
        # The scale is left for the multiply-add before exp2.
        if is_partial:
            # What the mask_mod reads is loaded while the matmul runs.
            visible = call.mask_mod(call.args, indices)
            tile = hide(warpgroup_mma_wait(LATER, deps=[pending]), visible)
        else:
            tile = warpgroup_mma_wait(LATER, deps=[pending])
        products = tile
    return products, tile
