"""The backward kernel. A tile holds keys and values, past which stream the queries of every head
in their group. Scores are transposed: keys run down a tile.

One warp loads. Two warpgroups share five matmuls a step, as their roles in the config say:

1. S = K Qᵀ, from which comes P.
2. dP = V dOᵀ, from which comes dS.
3. dV += P dO.
4. dQ = dSᵀ K. It needs the whole tile's dS, and takes that of the step before, so that the
   warpgroups need not run in step.
5. dK += dS Q.
"""

from typing import Any, NamedTuple

from torch._inductor.runtime.gluon_compat import (
    fence_async_shared,
    gl,
    gluon,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from torch._inductor.runtime.template_tensor import Tensor

from . import backward_loader, dq_sum, ptx, rings, scores, tiles
from .backward_config import BackwardConfig, Role
from .backward_loader import Keys, Queries
from .rings import Cursor, Ring
from .scores import Call
from .tensors import (
    describe,
    describe_parts,
    make_buffers,
    shared_layout,
    store_rows,
)


class Tensors(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    do: Tensor
    statistics: Tensor
    dq_sum: Tensor
    dk: Any  # a Tensor, or () if nothing uses it
    dv: Tensor
    counter: Any
    states: Any  # of each step's rows of dq_sum. The tiles' progress follows them.
    tables: tiles.Tables
    codes: Any  # for dropout


class Rings(NamedTuple):
    keys: Ring
    queries: Ring
    ds: Ring
    targets: Ring
    cleared: Ring
    dq: Any  # for each role


@gluon.constexpr_function
def _count(roles: Any, attribute: str) -> int:
    return sum([bool(getattr(role, attribute)) for role in roles])


@gluon.jit
def run(cfg: "BackwardConfig", call: Call) -> None:
    tensors = call.tensors(call.args)
    sources = backward_loader.Sources(
        describe_parts(tensors.q, cfg.step, cfg.qk_columns),
        describe_parts(tensors.k, cfg.tile, cfg.qk_columns),
        describe_parts(tensors.v, cfg.tile, cfg.v_columns),
        describe_parts(tensors.do, cfg.step, cfg.v_columns),
    )
    total = describe(tensors.dq_sum, 64, dq_sum.SLAB)
    FLAT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    keys = Keys(
        make_buffers(sources.k, cfg.key_slots),
        make_buffers(sources.v, cfg.key_slots),
        rings.make_records(cfg.key_slots),
    )
    queries = Queries(
        make_buffers(sources.q, cfg.stages),
        make_buffers(sources.do, cfg.stages),
        gl.allocate_shared_memory(gl.float32, [cfg.stages, cfg.step], FLAT),
        gl.allocate_shared_memory(gl.float32, [cfg.stages, cfg.step], FLAT),
        rings.make_records(cfg.stages),
    )
    ds = gl.allocate_shared_memory(
        sources.q[0].dtype, [2, cfg.tile, cfg.step], shared_layout(cfg.step)
    )
    SHARERS: gl.constexpr = _count(cfg.roles, "shares")
    shared = Rings(
        rings.make_ring(keys, cfg.key_slots, 1, 2),
        rings.make_ring(queries, cfg.stages, 1, 2),
        rings.make_ring(ds, 2, _count(cfg.roles, "finds_dk"), SHARERS),
        dq_sum.make_targets(1),
        dq_sum.make_targets(SHARERS),
        (dq_sum.make_ring(cfg, 0), dq_sum.make_ring(cfg, 1)),
    )
    fence_async_shared()
    gl.warp_specialize(
        [
            (_differentiate, (cfg, call, shared, 0)),
            (_differentiate, (cfg, call, shared, 1)),
            (backward_loader.load, (cfg, call, shared, sources)),
            (dq_sum.clear_rows, (cfg, call, shared.targets, shared.cleared)),
            (_add_shares, (cfg, call, shared, total, 0)),
            (_add_shares, (cfg, call, shared, total, 1)),
        ],
        [4, 1, 1, 1, 1],
        [
            cfg.math_registers,
            cfg.loader_registers,
            cfg.loader_registers,
            cfg.loader_registers,
            cfg.loader_registers,
        ],
    )


@gluon.jit
def _add_shares(
    cfg: "BackwardConfig",
    call: Call,
    shared: Rings,
    total: tma.tensor_descriptor,
    ROLE: gl.constexpr,
) -> None:
    if cfg.roles[ROLE].dq_slots > 0:
        dq_sum.add_shares(cfg, call, shared.cleared, shared.dq[ROLE], total, ROLE)


class Cursors(NamedTuple):
    queries: Cursor
    ds_out: Cursor
    ds_in: Cursor
    dq: Any


@gluon.jit
def _held(keys: Cursor, buffer: gl.shared_memory_descriptor, queries: Cursor) -> Any:
    return buffer.index(
        (keys.position % buffer.shape[0]).to(gl.int32)
        + ptx.opaque_zero(queries.position)
    )


@gluon.jit
def _start_held_products(
    role: "Role", keys: Cursor, held: gl.tuple, queries: Cursor, streamed: gl.tuple
) -> Any:
    own = [_held(keys, part, queries).slice(role.first_key, 64) for part in held]
    return scores.start_row_products(own, rings.slots(queries, streamed))


@gluon.jit
def _start_share(role: "Role", INDEX: gl.constexpr, keys: Cursor, at: Cursors) -> Any:
    share: gl.constexpr = role.shares[INDEX]
    ds = rings.slot(at.ds_in, at.ds_in.buffers).slice(share.first_query, 64, dim=1)
    k = _held(keys, keys.buffers.k[share.part], at.queries)
    k = k.slice(share.offset, share.width, dim=1)
    zeros = scores.zeros(share.width)
    return warpgroup_mma(ds.permute((1, 0)), k, zeros, use_acc=False, is_async=True)


@gluon.jit
def _finish_shares(
    role: "Role", keys: Cursor, at: Cursors, first: gl.tensor, has_ds: gl.tensor
) -> Cursors:
    """Hands over ``first``, and finds and hands over the role's other shares."""
    dq = at.dq
    share = first
    for i in gl.static_range(1, len(role.shares) + 1):
        if i == len(role.shares):
            rings.signal(at.ds_in, has_ds)
        elif not role.finds_dk:  # There are registers for two shares.
            pending = _start_share(role, i, keys, at)
        if has_ds:
            dq_sum.put(dq, share)
            rings.publish(dq)
            dq = rings.advance(dq)
        if i < len(role.shares):
            if role.finds_dk:
                pending = _start_share(role, i, keys, at)
            share = warpgroup_mma_wait(0, deps=[pending])
    return Cursors(at.queries, at.ds_out, rings.advance(at.ds_in, has_ds), dq)


@gluon.jit
def _widen_pairs(
    pairs: gl.tensor, DTYPE: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tensor:
    even, odd = ptx.widen_pair(pairs, DTYPE)
    return gl.convert_layout(
        gl.join(even, odd).reshape([64, 2 * pairs.shape[1]]), LAYOUT
    )


@gluon.jit
def _step(
    cfg: "BackwardConfig",
    call: Call,
    role: "Role",
    keys: Cursor,
    at: Cursors,
    b: gl.tensor,
    first_key: gl.tensor,
    has_ds: gl.tensor,
    dk: gl.tuple,
    dv: gl.tuple,
) -> Any:
    LAYOUT: gl.constexpr = scores.mma_layout(cfg.step)
    PER_QUERY: gl.constexpr = gl.SliceLayout(0, LAYOUT)
    DTYPE: gl.constexpr = at.ds_out.buffers.dtype
    K_PARTS: gl.constexpr = len(keys.buffers.k)
    V_PARTS: gl.constexpr = len(keys.buffers.v)
    EARLY_DP: gl.constexpr = role.finds_dk and not cfg.lean
    EARLY_DV: gl.constexpr = role.finds_dv and cfg.early_dv
    tensors = call.tensors(call.args)
    queries = at.queries
    streamed = queries.buffers
    ds_out = at.ds_out

    rings.wait(queries)
    products = _start_held_products(
        role, keys, keys.buffers.k, queries, streamed.q
    )  # 1
    if EARLY_DP:
        dp = _start_held_products(role, keys, keys.buffers.v, queries, streamed.do)  # 2

    h, first_query, is_partial, _unused = rings.read_record(queries)
    m = scores.column_positions(first_query, cfg.step, LAYOUT)
    n = scores.row_positions(first_key, LAYOUT)
    indices = scores.mod_indices(cfg, tensors, b, h, m, n)
    has_hidden = (is_partial != 0) & cfg.has_mask_mod
    products, tile = scores.finish_scores(
        cfg, call, products, V_PARTS if EARLY_DP else 0, indices, has_hidden
    )
    if cfg.ragged_q or cfg.ragged_kv:
        q_length, kv_length = tensors.q.size[2], tensors.k.size[2]
        if (first_query + cfg.step > q_length) | (first_key + 64 > kv_length):
            tile = scores.hide(tile, (m < q_length) & (n < kv_length))
            has_hidden = True
    lse = rings.slot(queries, streamed.lse).load(PER_QUERY)[None, :]
    p = gl.exp2(tile * scores.to_base_2(cfg) - lse)
    p_pairs = scores.pack_pairs(p, DTYPE)
    kept_pairs = p_pairs
    if cfg.dropout is not None:
        kept_pairs = scores.pack_pairs(scores.drop(cfg, tensors, p, indices), DTYPE)
    if role.finds_dk and not EARLY_DP:
        dp = _start_held_products(role, keys, keys.buffers.v, queries, streamed.do)  # 2
    if EARLY_DV:
        dv = scores.start_weighted_sums(
            kept_pairs, rings.slots(queries, streamed.do), dv
        )  # 3

    if role.finds_dk:
        rings.wait(ds_out)
        dp = warpgroup_mma_wait(V_PARTS if EARLY_DV else 0, deps=[dp])
        if cfg.lean and role.finds_dv:
            p = _widen_pairs(p_pairs, DTYPE, LAYOUT)
        delta = rings.slot(queries, streamed.delta).load(PER_QUERY)[None, :]
        if cfg.dropout is None:
            ds = p * (dp * cfg.dv_scale - delta)
        else:
            kept = _widen_pairs(kept_pairs, DTYPE, LAYOUT)
            ds = p * (gl.where(kept != 0.0, dp, 0.0) * cfg.dv_scale - delta)
        if cfg.has_score_mod:
            if not cfg.lean and cfg.qk_columns + cfg.v_columns > 128:
                # Or what the score_mod made of the indices would be kept, and spill.
                again = first_query + ptx.opaque_zero(first_query)
                m = scores.column_positions(again, cfg.step, LAYOUT)
                indices = scores.mod_indices(cfg, tensors, b, h, m, n)
            call.add_captured_gradients(
                call.args, products * cfg.scale, ds, indices, p != 0.0
            )
            ds = call.score_mod_backward(call.args, products * cfg.scale, ds, indices)
        ds_pairs = scores.pack_pairs(ds, DTYPE)
        if has_hidden:
            # A hidden pair's other factors may be infinite.
            ds_pairs = ptx.zero_where_zero(ds_pairs, p_pairs, DTYPE)
        own = rings.slot(ds_out, ds_out.buffers).slice(role.first_key, 64)
        own.store(scores.unpack_pairs(ds_pairs, DTYPE, LAYOUT))

    if role.finds_dv and not EARLY_DV:
        dv = scores.start_weighted_sums(
            kept_pairs, rings.slots(queries, streamed.do), dv
        )  # 3
    EARLY_DQ: gl.constexpr = cfg.early_dq and len(role.shares) > 0
    FREES_P: gl.constexpr = EARLY_DV and role.finds_dk and EARLY_DQ
    if FREES_P:
        dv = warpgroup_mma_wait(0, deps=dv)[:V_PARTS]
    if EARLY_DQ:
        rings.wait(at.ds_in, has_ds)
        share = _start_share(role, 0, keys, at)  # 4
    if role.finds_dk:
        dk = scores.start_weighted_sums(
            ds_pairs, rings.slots(queries, streamed.q), dk
        )  # 5
    # dK's matmul covers the handing over of a single share, and dS shares its fence.
    IS_COVERED: gl.constexpr = EARLY_DQ and len(role.shares) == 1
    if role.finds_dk and not IS_COVERED:
        rings.publish(ds_out)

    LATER: gl.constexpr = K_PARTS if role.finds_dk else 0
    if role.finds_dv and not FREES_P:
        dv = warpgroup_mma_wait(LATER + (1 if EARLY_DQ else 0), deps=dv)[:V_PARTS]
    if IS_COVERED:
        share = warpgroup_mma_wait(LATER, deps=[share])
        if has_ds:
            dq_sum.put(at.dq, share)
        rings.publish(at.dq, has_ds)
        if role.finds_dk:
            rings.signal(ds_out)
        rings.signal(at.ds_in, has_ds)
        at = Cursors(
            queries,
            ds_out,
            rings.advance(at.ds_in, has_ds),
            rings.advance(at.dq, has_ds),
        )
    if role.finds_dk:
        ds_out = rings.advance(ds_out)
        dk = warpgroup_mma_wait(0, deps=dk)[:K_PARTS]
    if len(role.shares) > 0 and not EARLY_DQ:
        rings.wait(at.ds_in, has_ds)
        share = _start_share(role, 0, keys, at)  # 4
    rings.signal(queries)
    if len(role.shares) > 0 and not IS_COVERED:
        at = _finish_shares(role, keys, at, warpgroup_mma_wait(0, deps=[share]), has_ds)
    return Cursors(rings.advance(queries), ds_out, at.ds_in, at.dq), dk, dv


@gluon.jit
def _differentiate(
    cfg: "BackwardConfig", call: Call, shared: Rings, ROLE: gl.constexpr
) -> None:
    role: gl.constexpr = cfg.roles[ROLE]
    tensors = call.tensors(call.args)
    keys = rings.consumer(shared.keys)
    at = Cursors(
        rings.consumer(shared.queries),
        rings.producer(shared.ds),
        rings.consumer(shared.ds),
        rings.producer(shared.dq[ROLE]) if role.dq_slots > 0 else (),
    )
    rings.wait(keys)
    b, kv_head, first_key, steps = rings.read_record(keys)
    while b >= 0:
        first_key += role.first_key
        dk, dv = (
            scores.zeros_like_parts(keys.buffers.k),
            scores.zeros_like_parts(keys.buffers.v),
        )
        for i in range(steps):
            at, dk, dv = _step(cfg, call, role, keys, at, b, first_key, i > 0, dk, dv)
        if len(role.shares) > 0:
            if steps > 0:
                rings.wait(at.ds_in)
                share = warpgroup_mma_wait(0, deps=[_start_share(role, 0, keys, at)])
                at = _finish_shares(role, keys, at, share, True)
        rings.signal(keys)
        if role.finds_dv:
            store_rows(
                tensors.dv, b, kv_head, first_key, [x * cfg.dv_scale for x in dv]
            )
        if role.finds_dk and len(tensors.dk) > 0:
            store_rows(tensors.dk, b, kv_head, first_key, [x * cfg.scale for x in dk])
        keys = rings.advance(keys)
        rings.wait(keys)
        b, kv_head, first_key, steps = rings.read_record(keys)
