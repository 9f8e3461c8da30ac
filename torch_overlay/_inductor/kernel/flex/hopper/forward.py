"""The forward kernel. A tile holds queries, past which stream keys and values.

One warp loads. Each warpgroup attends for 64 of the queries, with two matmuls a step:

1. S = Q Kᵀ, for this step.
2. O += P V, for the step before. It runs during this step's softmax, also across tiles.
"""

from typing import Any, NamedTuple

from torch._inductor.kernel.flex.module_extras import count_sink
from torch._inductor.runtime import gluon_helpers
from torch._inductor.runtime.gluon_compat import (
    fence_async_shared,
    gl,
    gluon,
    warpgroup_mma_wait,
)
from torch._inductor.runtime.template_tensor import row_pointer, Tensor

from . import fp8, rings, scores, tiles
from .config import ForwardConfig
from .rings import Cursor, Ring
from .scores import Call
from .tensors import (
    describe,
    describe_parts,
    load_rows,
    make_buffers,
    store_rows,
)


class Tensors(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor  # transposed in float8
    out: Any  # a Tensor, or () if nothing uses it
    lse: Tensor
    maxima: Tensor
    counter: Any
    tables: tiles.Tables
    sinks: Any
    codes: Any  # for dropout


class Buffers(NamedTuple):
    parts: Any
    # Of queries: the batch of the results, or -1 after the last tile; h; the first query.
    # Of keys: the first key; whether the block is partial; whether the step is the tile's
    # last; how many keys are left.
    records: Any


class Rings(NamedTuple):
    q: Ring
    k: Ring
    v: Ring
    turns: Ring  # of two warpgroups, at the tensor cores


@gluon.jit
def _make_ring(cfg: "ForwardConfig", source: gl.tuple, SLOTS: gl.constexpr) -> Ring:
    buffers = Buffers(make_buffers(source, SLOTS), rings.make_records(SLOTS))
    return rings.make_ring(buffers, SLOTS, 1, cfg.warpgroups)


@gluon.jit
def run(cfg: "ForwardConfig", call: Call) -> None:
    tensors = call.tensors(call.args)
    if cfg.is_fp8:
        values = (describe(tensors.v, cfg.v_columns, cfg.step),)
    else:
        values = describe_parts(tensors.v, cfg.step, cfg.v_columns)
    sources = (
        describe_parts(tensors.q, cfg.tile, cfg.qk_columns),
        describe_parts(tensors.k, cfg.step, cfg.qk_columns),
        values,
    )
    shared = Rings(
        _make_ring(cfg, sources[0], cfg.q_stages),
        _make_ring(cfg, sources[1], cfg.stages),
        _make_ring(cfg, sources[2], cfg.stages),
        rings.make_ring((), 1, 1, 1),
    )
    fence_async_shared()
    if cfg.warpgroups == 1:
        gl.warp_specialize(
            [(_attend, (cfg, call, shared, 0)), (_load, (cfg, call, shared, sources))],
            [1],
            [cfg.loader_registers],
        )
    else:
        gl.warp_specialize(
            [
                (_attend, (cfg, call, shared, 0)),
                (_attend, (cfg, call, shared, 64)),
                (_load, (cfg, call, shared, sources)),
            ],
            [4, 1],
            [cfg.math_registers, cfg.loader_registers],
        )


@gluon.jit
def _input_batch(cfg: "ForwardConfig", tensors: Tensors, b: gl.tensor) -> gl.tensor:
    """For that batch of the results."""
    return b if cfg.splits == 1 else b % tensors.q.size[0]


# The loading warp


@gluon.jit
def _fill(
    cursor: Cursor,
    source: gl.tuple,
    BYTES: gl.constexpr,
    corner: gl.tuple,
    record: gl.tuple,
) -> Cursor:
    rings.wait(cursor)
    if len(record) > 0:
        rings.write_record(cursor, *record)
    parts = rings.slots(cursor, cursor.buffers.parts)
    barrier = rings.signal_after(cursor, BYTES)
    load_rows(source, parts, corner[0], corner[1], corner[2], barrier, *corner[3:])
    return rings.advance(cursor)


@gluon.jit
def _fill_values(
    cfg: "ForwardConfig", cursor: Cursor, source: gl.tuple, keys: gl.tuple
) -> Cursor:
    BYTES: gl.constexpr = cfg.item_bytes * cfg.step * cfg.v_columns
    if cfg.is_fp8:
        # TMA starts at a multiple of 16 bytes, also past the end.
        corner = (keys[0], keys[1], 0, (keys[2] + 15) // 16 * 16)
    else:
        corner = keys
    return _fill(cursor, source, BYTES, corner, ())


@gluon.jit
def _first_key(
    cfg: "ForwardConfig", row: tiles.BlockRow, step: gl.tensor
) -> tuple[Any, Any]:
    """Also says whether its block is partial. Those come first."""
    i = step // row.steps_per_block
    is_partial = i < row.partial_count
    entry = gl.where(
        is_partial, row.partial_list + i, row.full_list + i - row.partial_count
    )
    block = gl.load(entry, mask=step < tiles.count_steps(row), other=0).to(gl.int32)
    return block * cfg.kv_block + step % row.steps_per_block * cfg.step, is_partial


@gluon.jit
def _load(cfg: "ForwardConfig", call: Call, shared: Rings, sources: gl.tuple) -> None:
    tensors = call.tensors(call.args)
    heads, q_length = tensors.q.size[1], tensors.q.size[2]
    batch, kv_length = tensors.q.size[0], tensors.k.size[2]
    Q_BYTES: gl.constexpr = cfg.item_bytes * cfg.tile * cfg.qk_columns
    K_BYTES: gl.constexpr = cfg.item_bytes * cfg.step * cfg.qk_columns
    q, k, v = (
        rings.producer(shared.q),
        rings.producer(shared.k),
        rings.producer(shared.v),
    )
    # Values come a step after their keys. Before the first step they are zeros.
    values = (0, 0, kv_length)
    spent = 0
    order = tiles.make_order(
        cfg, cfg.splits * batch * heads, q_length, heads // tensors.k.size[1]
    )
    head, place = tiles.draw_tile(cfg, order, tensors.counter, spent)
    while head >= 0:
        b, h = _input_batch(cfg, tensors, head // heads), head % heads
        # The last queries mostly see most, so they go first.
        first_query = (order.tiles_per_head - 1 - place) * cfg.tile
        queries, results = (b, h, first_query), (head // heads, h, first_query)
        kv_batch, kv_head = b % tensors.k.size[0], h // (heads // tensors.k.size[1])
        row = tiles.block_row(cfg, tensors.tables, b, h, first_query, kv_length)
        if cfg.q_stages > 1:
            q = _fill(q, sources[0], Q_BYTES, queries, results)
        skipped, steps = 0, tiles.count_steps(row)
        if cfg.splits > 1:
            split = head // heads // batch
            skipped = split * steps // cfg.splits
            steps = (split + 1) * steps // cfg.splits - skipped
        for step in range(gl.maximum(steps, 1)):
            first_key, is_partial = _first_key(cfg, row, skipped + step)
            # A tile with no step gets one that lies past the end.
            keys = (kv_batch, kv_head, gl.where(steps == 0, kv_length, first_key))
            record = (first_key, is_partial, step + 1 >= steps, kv_length - keys[2])
            k = _fill(k, sources[1], K_BYTES, keys, record)
            v = _fill_values(cfg, v, sources[2], values)
            values = keys
            if cfg.q_stages == 1:
                if step == 0:
                    q = _fill(q, sources[0], Q_BYTES, queries, results)
        spent += steps + 1
        head, place = tiles.draw_tile(cfg, order, tensors.counter, spent)
    _fill_values(cfg, v, sources[2], values)
    rings.wait(q)
    rings.write_record(q, -1)
    rings.signal(q)


# The attending warpgroups


@gluon.jit
def _fold(tile: gl.tensor) -> gl.tensor:
    """Reducing the middle dimension needs no other lane."""
    return tile.reshape([64, tile.shape[1] // 8, 8])


@gluon.jit
def _scale_rows(tile: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return (
        tile * gl.convert_layout(factors, gl.SliceLayout(1, tile.type.layout))[:, None]
    )


@gluon.jit
def _update_softmax(
    cfg: "ForwardConfig", tile: gl.tensor, row_max: gl.tensor, row_sums: gl.tensor
) -> Any:
    """``row_sums`` has eight terms a row, which are added up once a tile."""
    tile_max = gl.convert_layout(gl.max(gl.max(_fold(tile), 1), 1), row_max.type.layout)
    new_max = gl.maximum(row_max, tile_max * scores.to_base_2(cfg))
    shift = gl.where(new_max == float("-inf"), 0.0, new_max)
    decay = gl.exp2(row_max - shift)
    if cfg.p_shift:
        shift -= cfg.p_shift
    weights = gl.exp2(tile * scores.to_base_2(cfg) - shift[:, None])
    sums = gl.convert_layout(gl.sum(_fold(weights), 1), row_sums.type.layout)
    return weights, decay, new_max, _scale_rows(row_sums, decay) + sums


@gluon.jit
def _store_statistics(
    cfg: "ForwardConfig",
    tensors: Tensors,
    queries: gl.tuple,
    row_max: gl.tensor,
    row_sums: gl.tensor,
) -> gl.tensor:
    """Returns the factors of the output's rows."""
    row_sum = gl.convert_layout(gl.sum(row_sums, 1), row_max.type.layout)
    b, h, first_query = queries
    m = first_query + gl.arange(0, 64, row_max.type.layout)
    inside = m < tensors.q.size[2]
    if cfg.stores_max:
        gl.store(row_pointer(tensors.maxima, b, h, m), row_max, mask=inside)
    factor = 2.0**-cfg.p_shift
    row_sum *= factor
    if cfg.has_sinks:
        # Only the first split counts it.
        sink = gl.load(tensors.sinks + h, b < tensors.q.size[0], float("-inf"))
        row_max, row_sum, decay = count_sink(row_max, row_sum, sink)
        factor *= decay
    if cfg.dropout is not None:
        factor *= cfg.dropout[1]
    # A row that sees no key gets zeros, and a logsumexp of minus infinity.
    row_sum = gl.where(row_sum == 0.0, 1.0, row_sum)
    if cfg.stores_lse:
        lse = row_max + gl.log2(row_sum)
        gl.store(row_pointer(tensors.lse, b, h, m), lse, mask=inside)
    return factor / row_sum


@gluon.jit
def _store_output(
    tensors: Tensors, queries: gl.tuple, out: gl.tuple, factors: gl.tensor
) -> None:
    if len(tensors.out) > 0:
        scaled = [_scale_rows(part, factors) for part in out]
        store_rows(tensors.out, queries[0], queries[1], queries[2], scaled)


@gluon.jit
def _receive_queries(q: Cursor, OFFSET: gl.constexpr) -> tuple[Any, Any, Any]:
    rings.wait(q)
    b, h, first_query, _unused = rings.read_record(q)
    return b, h, first_query + OFFSET


@gluon.jit
def _start_values(
    cfg: "ForwardConfig", v: Cursor, packed: gl.tensor, out: gl.tuple
) -> Any:
    rings.wait(v)
    values = rings.slots(v, v.buffers.parts)
    if cfg.is_fp8:
        return fp8.start_weighted_sums(packed, values, out)
    else:
        return scores.start_weighted_sums(packed, values, out)


@gluon.jit
def _pack(cfg: "ForwardConfig", weights: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    if cfg.is_fp8:
        return fp8.pack_weights(weights)
    else:
        return scores.pack_pairs(weights, DTYPE)


@gluon.jit
def _empty_output(cfg: "ForwardConfig", v: Cursor) -> Any:
    if cfg.is_fp8:
        return (scores.zeros(cfg.v_columns, 8),)
    else:
        return scores.zeros_like_parts(v.buffers.parts)


@gluon.jit
def _attend(
    cfg: "ForwardConfig", call: Call, shared: Rings, OFFSET: gl.constexpr
) -> None:
    BITS: gl.constexpr = 8 * cfg.item_bytes
    LAYOUT: gl.constexpr = scores.mma_layout(cfg.step, BITS)
    PER_QUERY: gl.constexpr = gl.SliceLayout(1, LAYOUT)
    PER_KEY: gl.constexpr = gl.SliceLayout(0, LAYOUT)
    DTYPE: gl.constexpr = shared.q.buffers.parts[0].dtype
    PARTS: gl.constexpr = len(shared.v.buffers.parts)
    tensors = call.tensors(call.args)
    q, k, v = (
        rings.consumer(shared.q),
        rings.consumer(shared.k),
        rings.consumer(shared.v),
    )
    turn = rings.producer(shared.turns) if OFFSET == 0 else rings.consumer(shared.turns)

    out = _empty_output(cfg, v)
    packed = _pack(cfg, scores.zeros(cfg.step, BITS), DTYPE)
    row_max = gl.full([64], float("-inf"), gl.float32, PER_QUERY)
    row_sums = scores.zeros(8)
    # The tile before, whose output is complete after this one's first step.
    finished, factors = (0, 0, tensors.q.size[2]), gl.zeros([64], gl.float32, PER_QUERY)
    is_first = True
    queries = _receive_queries(q, OFFSET)
    while queries[0] >= 0:
        rings.wait(k)
        if cfg.takes_turns:
            rings.wait(turn)
        own = [rows.slice(OFFSET, 64) for rows in rings.slots(q, q.buffers.parts)]
        products = scores.start_row_products(own, rings.slots(k, k.buffers.parts))  # 1
        pending = _start_values(cfg, v, packed, out)  # 2
        first_key, is_partial, is_last, keys = rings.read_record(k)
        if cfg.takes_turns:
            rings.signal(turn)

        m = scores.row_positions(queries[2], LAYOUT)
        n = scores.column_positions(first_key, cfg.step, LAYOUT)
        b = _input_batch(cfg, tensors, queries[0])
        indices = scores.mod_indices(cfg, tensors, b, queries[1], m, n)
        tile = scores.finish_scores(
            cfg, call, products, PARTS, indices, (is_partial != 0) & cfg.has_mask_mod
        )[1]
        rings.signal(k)
        if is_last != 0:
            rings.signal(q)
        if keys < cfg.step:
            tile = scores.hide(tile, gl.arange(0, cfg.step, PER_KEY)[None, :] < keys)
        weights, decay, row_max, row_sums = _update_softmax(
            cfg, tile, row_max, row_sums
        )
        if cfg.dropout is not None:
            weights = scores.drop(cfg, tensors, weights, indices)
        if cfg.packs_early:
            packed = _pack(cfg, weights, DTYPE)
        # Outside a branch, the assembler would move the wait to before the softmax. The
        # barrier makes the branches differ, so that it stays inside.
        if is_first:
            gluon_helpers.sync_threads()
            out = warpgroup_mma_wait(0, deps=pending)[:PARTS]
            rings.signal(v)
            _store_output(tensors, finished, out, factors)
            out = _empty_output(cfg, v)
        else:
            out = warpgroup_mma_wait(0, deps=pending)[:PARTS]
            out = [_scale_rows(part, decay) for part in out]
            rings.signal(v)
        if not cfg.packs_early:
            packed = _pack(cfg, weights, DTYPE)

        k, v, turn = rings.advance(k), rings.advance(v), rings.advance(turn)
        is_first = is_last != 0
        if is_first:
            finished = queries
            factors = _store_statistics(cfg, tensors, queries, row_max, row_sums)
            row_max, row_sums = (
                gl.full_like(row_max, float("-inf")),
                gl.zeros_like(row_sums),
            )
            q = rings.advance(q)
            queries = _receive_queries(q, OFFSET)
    out = warpgroup_mma_wait(0, deps=_start_values(cfg, v, packed, out))[:PARTS]
    _store_output(tensors, finished, out, factors)
