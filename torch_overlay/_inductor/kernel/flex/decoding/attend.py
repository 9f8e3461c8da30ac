"""The first kernel. It finishes the units that lie in one share, and leaves pieces of the others."""

from typing import Any, NamedTuple

from torch._inductor.runtime.gluon_compat import tl, triton
from torch._inductor.runtime.template_tensor import row_pointer, Tensor

from . import layout, schedule
from .config import Config
from .layout import Results, Rows, Softmax
from .schedule import Blocks, Mask


LOG2_E = tl.constexpr(1.4426950408889634)


class Mods(NamedTuple):
    """The kernel's arguments, and the functions of them that Inductor generates.

    It is only ever passed on: an assignment would try to make tensors of the functions.
    """

    args: Any
    mask_mod: Any
    score_mod: Any


class Unit(NamedTuple):
    rows: Rows
    queries: Any  # the main part, and the tail if there is one
    scale: Any
    k: Tensor
    v: Tensor
    first_key: Any  # of its batch and key head
    first_value: Any


@triton.jit
def _load_columns(
    starts: tl.tensor,
    stride: tl.tensor,
    inside: tl.tensor,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    END: tl.constexpr,
) -> tl.tensor:
    columns = FIRST + tl.arange(0, COUNT)[None, :]
    mask = inside[:, None]
    if FIRST + COUNT > END:
        mask &= columns < END
    return tl.load(starts[:, None] + columns * stride, mask, 0.0)


@triton.jit
def _load_parts(
    cfg: "Config", starts: tl.tensor, stride: tl.tensor, inside: tl.tensor
) -> Any:
    main = _load_columns(starts, stride, inside, 0, cfg.qk_main, cfg.qk_dim)
    if cfg.qk_tail == 0:
        return (main,)
    else:
        return main, _load_columns(
            starts, stride, inside, cfg.qk_main, cfg.qk_tail, cfg.qk_dim
        )


@triton.jit
def _keys_of_step(
    cfg: "Config", blocks: Blocks, step: tl.tensor, kv_length: tl.tensor
) -> tuple[Any, Any]:
    """Their positions, and which of them exist. Small blocks are gathered into one step."""
    i = tl.arange(0, cfg.step)
    if cfg.kv_block % cfg.step == 0:
        PER_BLOCK: tl.constexpr = cfg.kv_block // cfg.step
        block = tl.load(blocks.entries + step // PER_BLOCK)
        n = block * cfg.kv_block + step % PER_BLOCK * cfg.step + i
        exists = tl.full(i.shape, True, tl.int1)
    else:
        i += step * cfg.step
        exists = i // cfg.kv_block < blocks.size
        block = tl.load(blocks.entries + i // cfg.kv_block, exists, 0)
        n = block * cfg.kv_block + i % cfg.kv_block
    if cfg.ragged_kv:
        exists &= n < kv_length
    return n, exists


@triton.jit
def _take_step(
    cfg: "Config",
    mods: Mods,
    unit: Unit,
    blocks: Blocks,
    step: tl.tensor,
    softmax: Softmax,
    MASKED: tl.constexpr,
    CLEANS: tl.constexpr,
    SHARES_ROWS: tl.constexpr,
) -> Softmax:
    DTYPE: tl.constexpr = unit.queries[0].dtype
    PRECISION: tl.constexpr = "tf32" if cfg.uses_tf32 else "ieee"
    n, exists = _keys_of_step(cfg, blocks, step, unit.k.size[2])
    keys = _load_parts(
        cfg, unit.first_key + n * unit.k.stride[2], unit.k.stride[3], exists
    )
    if SHARES_ROWS:
        values = keys[0]
    else:
        starts = unit.first_value + n * unit.v.stride[2]
        values = _load_columns(
            starts, unit.v.stride[3], exists, 0, cfg.v_columns, cfg.v_dim
        )
    scores = tl.dot(unit.queries[0], keys[0].to(DTYPE).T, None, PRECISION)
    if cfg.qk_tail > 0:
        scores = tl.dot(unit.queries[1], keys[1].to(DTYPE).T, scores, PRECISION)

    if cfg.ragged_kv:
        n = tl.minimum(n, unit.k.size[2] - 1)
    rows = unit.rows
    indices = (rows.b, rows.h[:, None], rows.m[:, None], n[None, :])
    scores = mods.score_mod(mods.args, scores * unit.scale, indices) * LOG2_E
    visible = exists[None, :]
    values = values.to(DTYPE)
    if MASKED:
        visible &= mods.mask_mod(mods.args, indices)
    if CLEANS:
        is_seen = tl.max(visible.to(tl.int32), 0) != 0
        values = tl.where(is_seen[:, None], values, 0.0)
    scores = tl.where(visible, scores, float("-inf"))

    maximum = tl.maximum(softmax.maximum, tl.max(scores, 1))
    shift = tl.where(maximum == float("-inf"), 0.0, maximum)
    weights, decay = tl.exp2(scores - shift[:, None]), tl.exp2(softmax.maximum - shift)
    out = softmax.out * decay[:, None]
    return Softmax(
        tl.dot(weights.to(DTYPE), values, out, PRECISION),
        maximum,
        softmax.total * decay + tl.sum(weights, 1),
    )


@triton.jit
def _shares_rows(unit: Unit) -> tl.tensor:
    return unit.first_key.to(tl.int64) == unit.first_value.to(tl.int64)


@triton.jit
def _take_steps(
    cfg: "Config",
    mods: Mods,
    unit: Unit,
    blocks: Blocks,
    first: tl.tensor,
    end: tl.tensor,
    softmax: Softmax,
    MASKED: tl.constexpr,
    CLEANS: tl.constexpr,
) -> Softmax:
    first, end = tl.maximum(first, 0), tl.minimum(end, blocks.steps)
    STAGES: tl.constexpr = cfg.rare_stages if CLEANS else cfg.stages
    # Inductor does not know whether two inputs overlap.
    if cfg.may_share_rows and _shares_rows(unit):
        for i in tl.range(first, end, num_stages=STAGES):
            softmax = _take_step(
                cfg, mods, unit, blocks, i, softmax, MASKED, CLEANS, True
            )
    else:
        APART: tl.constexpr = cfg.rare_stages if cfg.may_share_rows else STAGES
        for i in tl.range(first, end, num_stages=APART):
            softmax = _take_step(
                cfg, mods, unit, blocks, i, softmax, MASKED, CLEANS, False
            )
    return softmax


@triton.jit
def _take_partial_steps(
    cfg: "Config",
    mods: Mods,
    unit: Unit,
    blocks: Blocks,
    first: tl.tensor,
    end: tl.tensor,
) -> Softmax:
    """The rest of a page may hold anything, and a weight of 0 does not cancel a NaN.

    So a result with a NaN is found again, with zeros for the values that no row sees.
    """
    empty = layout.empty_softmax(cfg.rows, cfg.v_columns)
    softmax = _take_steps(
        cfg, mods, unit, blocks, first, end, empty, cfg.has_mask_mod, False
    )
    if cfg.has_mask_mod:
        if tl.max(tl.max((softmax.out != softmax.out).to(tl.int32), 1), 0) != 0:
            softmax = _take_steps(
                cfg, mods, unit, blocks, first, end, empty, True, True
            )
    return softmax


@triton.jit
def _as_float16(parts: tl.tuple) -> tuple[Any, Any]:
    """Float8 widens much faster to float16 than to bfloat16. Also returns each row's factor.

    That is a power of two, which brings the row's largest entry to between 2¹⁴ and 2¹⁵.
    """
    largest = tl.max(tl.abs(parts[0].to(tl.float32)), 1)
    if len(parts) > 1:
        largest = tl.maximum(largest, tl.max(tl.abs(parts[1].to(tl.float32)), 1))
    exponent = tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 64)
    factor = ((127 + 14 + 127 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]
    return [(part.to(tl.float32) * factor).to(tl.float16) for part in parts], factor


@triton.jit
def _open_unit(cfg: "Config", qkv: tl.tuple, rows: Rows, key_head: tl.tensor) -> Unit:
    q, k, v = qkv
    starts = row_pointer(q, rows.b, rows.h, rows.m)
    queries = _load_parts(cfg, starts, q.stride[3], rows.inside)
    scale = cfg.scale
    if q.pointer.dtype.element_ty.primitive_bitwidth == 8:
        queries = [part.to(tl.float16) for part in queries]
    elif cfg.has_fp8_cache and queries[0].dtype == tl.bfloat16:
        queries, factor = _as_float16(queries)
        scale = scale / factor
    keys = row_pointer(k, rows.b % k.size[0], key_head, 0)
    values = row_pointer(v, rows.b % v.size[0], key_head, 0)
    return Unit(rows, queries, scale, k, v, keys, values)


@triton.jit
def _store_piece(
    cfg: "Config", results: Results, rows: Rows, is_first: tl.tensor, softmax: Softmax
) -> None:
    i = tl.arange(0, cfg.rows)
    starts = layout.piece_pointer(results, is_first.to(tl.int32), tl.program_id(0), i)
    columns = tl.arange(0, cfg.v_columns)[None, :]
    tl.store(starts[:, None] + columns, softmax.out, rows.inside[:, None])
    tl.store(starts + cfg.v_columns, softmax.maximum, rows.inside)
    tl.store(starts + cfg.v_columns + 1, softmax.total, rows.inside)


@triton.jit
def run(cfg: "Config", qkv: tl.tuple, mask: Mask, results: Results, mods: Mods) -> None:
    out = results.out
    place = layout.place_of(cfg, out, tl.program_id(0))
    share = schedule.find_share(cfg, out, mask, place)
    index, offset, budget = share.unit, share.offset, share.budget
    while budget > 0:
        rows = layout.rows_of(cfg, out, place, index, tl.arange(0, cfg.rows))
        unit = _open_unit(cfg, qkv, rows, layout.batch_and_key_head(cfg, out, index)[1])
        partial = schedule.blocks_of(
            cfg, out, mask.partial, mask.kv_length, place, index
        )
        softmax = _take_partial_steps(cfg, mods, unit, partial, offset, offset + budget)
        cost = partial.steps
        if cfg.has_full_blocks:
            full = schedule.blocks_of(cfg, out, mask.full, mask.kv_length, place, index)
            first = offset - cost
            softmax = _take_steps(
                cfg, mods, unit, full, first, first + budget, softmax, False, False
            )
            cost += full.steps

        cost = tl.maximum(cost, 1)
        taken = tl.minimum(cost - offset, budget)
        if cfg.splits == 1:
            layout.store_rows(cfg, results, rows, softmax)
        else:
            if taken == cost:
                layout.store_rows(cfg, results, rows, softmax)
            else:
                _store_piece(cfg, results, rows, offset == 0, softmax)
            tiles = layout.count_tiles(cfg, out)
            record = results.records.pointer + 2 * (
                index * tiles + tl.program_id(0) % tiles
            )
            tl.store(record, tl.program_id(0), offset == 0)
            tl.store(record + 1, tl.cdiv(cost - taken, share.size), offset == 0)
        index, offset, budget = index + 1, tl.zeros_like(offset), budget - taken
