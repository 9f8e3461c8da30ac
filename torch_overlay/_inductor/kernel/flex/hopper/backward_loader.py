"""The backward's loading warp, which walks the mask and tells the other roles of each step."""

from typing import Any, NamedTuple

from torch._inductor.runtime import gluon_helpers
from torch._inductor.runtime.gluon_compat import async_copy, gl, gluon
from torch._inductor.runtime.template_tensor import row_pointer

from . import dq_sum, rings, tiles
from .backward_config import BackwardConfig
from .rings import Cursor
from .scores import Call
from .tensors import load_rows


class Sources(NamedTuple):
    q: Any
    k: Any
    v: Any
    do: Any


class Keys(NamedTuple):
    k: Any
    v: Any
    # b, or -1 after the last tile; the key head; the first key; the number of steps.
    records: Any


class Queries(NamedTuple):
    q: Any
    do: Any
    lse: Any
    delta: Any
    # h; the first query; whether the block is partial.
    records: Any


@gluon.jit
def _fill_keys(
    cfg: "BackwardConfig",
    tensors: gl.tuple,
    cursor: Cursor,
    sources: Sources,
    record: gl.tuple,
) -> None:
    b, kv_head, first_key, _steps = record
    b %= tensors.k.size[0]
    rings.wait(cursor)
    rings.write_record(cursor, *record)
    BYTES: gl.constexpr = 2 * cfg.tile * (cfg.qk_columns + cfg.v_columns)
    barrier = rings.signal_after(cursor, BYTES)
    load_rows(
        sources.k, rings.slots(cursor, cursor.buffers.k), b, kv_head, first_key, barrier
    )
    load_rows(
        sources.v, rings.slots(cursor, cursor.buffers.v), b, kv_head, first_key, barrier
    )


@gluon.jit
def _fill_queries(
    cfg: "BackwardConfig",
    tensors: gl.tuple,
    cursor: Cursor,
    sources: Sources,
    b: gl.tensor,
    record: gl.tuple,
) -> Cursor:
    h, first_query = record[0], record[1]
    buffers = cursor.buffers
    rings.wait(cursor)
    LAYOUT: gl.constexpr = gl.BlockedLayout([cfg.step // 32], [32], [1], [0])
    # A ragged block's last steps can lie past the end, where every pair is hidden.
    inside = gl.minimum(first_query, tensors.statistics.size[3] - cfg.step)
    start = gl.multiple_of(row_pointer(tensors.statistics, b, h, 0) + inside, 16)
    lse = start + gl.arange(0, cfg.step, LAYOUT)
    delta = gl.multiple_of(start + tensors.statistics.stride[2], 16) + gl.arange(
        0, cfg.step, LAYOUT
    )
    gluon_helpers.async_load(rings.slot(cursor, buffers.lse), lse)
    gluon_helpers.async_load(rings.slot(cursor, buffers.delta), delta)
    async_copy.mbarrier_arrive(rings.slot(cursor, cursor.signalled))
    rings.write_record(cursor, *record)
    gluon_helpers.sync_threads()
    BYTES: gl.constexpr = 2 * cfg.step * (cfg.qk_columns + cfg.v_columns)
    barrier = rings.signal_after(cursor, BYTES)
    load_rows(sources.q, rings.slots(cursor, buffers.q), b, h, first_query, barrier)
    load_rows(sources.do, rings.slots(cursor, buffers.do), b, h, first_query, barrier)
    return rings.advance(cursor)


@gluon.jit
def _ascends(entries: gl.tensor, count: gl.tensor) -> gl.tensor:
    ascends = True
    for first in range(1, count, 32):
        i = gl.minimum(first + tiles.lanes(), count - 1)
        ascends &= gl.min(gl.load(entries + i) - gl.load(entries + i - 1), 0) > 0
    return ascends


@gluon.jit
def _last_block(entries: gl.tensor, count: gl.tensor) -> gl.tensor:
    return gl.load(entries + count - 1, mask=count > 0, other=-1).to(gl.int32)


@gluon.jit
def load(cfg: "BackwardConfig", call: Call, shared: gl.tuple, sources: Sources) -> None:
    tensors = call.tensors(call.args)
    kv_heads, q_length = tensors.k.size[1], tensors.q.size[2]
    group = tensors.q.size[1] // kv_heads
    keys, queries = rings.producer(shared.keys), rings.producer(shared.queries)
    targets = rings.producer(shared.targets)
    spent = 0
    heads = tensors.q.size[0] * kv_heads
    order = tiles.make_order(cfg, heads, tensors.k.size[2], 1)
    head, place = tiles.draw_tile(cfg, order, tensors.counter, spent)
    while head >= 0:
        # The first keys are mostly seen most, so they go first.
        b, kv_head, first_key = head // kv_heads, head % kv_heads, place * cfg.tile
        tile = head * order.tiles_per_head + place
        steps, in_order = 0, True
        for h in range(kv_head * group, (kv_head + 1) * group):
            row = tiles.block_row(cfg, tensors.tables, b, h, first_key, q_length)
            steps += tiles.count_steps(row)
            if cfg.ordered:
                in_order &= _ascends(row.partial_list, row.partial_count)
                in_order &= _ascends(row.full_list, row.full_count)
        record = (b, kv_head, first_key, steps)
        first_position = queries.position

        for h in range(kv_head * group, (kv_head + 1) * group):
            row = tiles.block_row(cfg, tensors.tables, b, h, first_key, q_length)
            partials, fulls = row.partial_count, row.full_count
            while partials + fulls > 0:
                # Merges the two lists, from the last queries to the first.
                partial = _last_block(row.partial_list, partials)
                full = _last_block(row.full_list, fulls)
                is_partial = (partials > 0) & ((fulls == 0) | (partial > full))
                partials -= is_partial.to(gl.int32)
                fulls -= 1 - is_partial.to(gl.int32)
                first_of_block = gl.where(is_partial, partial, full) * cfg.q_block
                for i in range(row.steps_per_block):
                    first_query = (
                        first_of_block + (row.steps_per_block - 1 - i) * cfg.step
                    )
                    step = (h, first_query, is_partial)
                    queries = _fill_queries(cfg, tensors, queries, sources, b, step)
                    targets = dq_sum.announce(targets, h, first_query, tile, in_order)
                    # The keys' slot is the last to come free.
                    if queries.position == first_position + 1:
                        _fill_keys(cfg, tensors, keys, sources, record)
        if steps == 0:
            rings.wait(keys)
            rings.write_record(keys, *record)
            rings.signal(keys)
        keys = rings.advance(keys)
        if cfg.ordered:
            targets = dq_sum.announce(targets, dq_sum.TILE_ENDS, 0, tile, True)
        spent += steps + 1
        head, place = tiles.draw_tile(cfg, order, tensors.counter, spent)
    dq_sum.announce(targets, dq_sum.PROGRAM_ENDS, 0, 0, False)
    rings.wait(keys)
    rings.write_record(keys, -1)
    rings.signal(keys)
