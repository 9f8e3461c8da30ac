"""Summing dQ. A warpgroup puts its shares in shared memory, and a warp has TMA add them to a
float32 sum in global memory.

In each eight rows of that sum, row r lies at 2 * (r % 4) + r // 4. In that order a warpgroup's
stores meet no bank conflict.

The sum starts as garbage. The first program to reach a step's rows clears them, just before they
are added to, so the zeros stay in the cache. Rows that no program reached count as zero.

When the sum is ordered, each element gets its terms in the order of the tiles of keys. A tile
publishes how far it has come, and adds only where all earlier tiles of its head have passed.
Those have earlier tickets and so are running, whatever the mask's lists hold.
"""

from typing import Any, NamedTuple

from torch._inductor.runtime import gluon_helpers
from torch._inductor.runtime.gluon_compat import gl, gluon, tma
from torch._inductor.runtime.template_tensor import row_pointer

from . import backward_config, ptx, rings, tiles
from .backward_config import BackwardConfig
from .rings import Cursor, Ring
from .scores import Call
from .tensors import main_width, shared_layout


SLAB = gl.constexpr(backward_config.SLAB_COLUMNS)
FINISHED = gl.constexpr(2**31 - 1)
# What a target's head can be otherwise.
TILE_ENDS, PROGRAM_ENDS = gl.constexpr(-1), gl.constexpr(-2)
# The states of a step's rows. They start at 0.
CLEARING, CLEARED = gl.constexpr(1), gl.constexpr(2)


class Targets(NamedTuple):
    # For each step: h; the first query; the tile's number; whether its steps are in order.
    records: Any


@gluon.jit
def _make_slab(SLOTS: gl.constexpr) -> Any:
    return gl.allocate_shared_memory(
        gl.float32, [SLOTS, 64, SLAB], shared_layout(SLAB, 32)
    )


@gluon.jit
def make_ring(cfg: "BackwardConfig", ROLE: gl.constexpr) -> Any:
    role: gl.constexpr = cfg.roles[ROLE]
    if role.dq_slots == 0:
        return ()
    else:
        slabs = _make_slab(role.dq_slots)
        if role.dq_slabs == 1:
            return rings.make_ring((slabs,), role.dq_slots, 1, 1)
        else:
            return rings.make_ring(
                (slabs, _make_slab(role.dq_slots)), role.dq_slots, 1, 1
            )


@gluon.jit
def announce(
    targets: Cursor,
    h: gl.tensor,
    first_query: gl.tensor,
    tile: gl.tensor,
    in_order: gl.tensor,
) -> Cursor:
    rings.wait(targets)
    rings.write_record(targets, h, first_query, tile, in_order)
    rings.signal(targets)
    return rings.advance(targets)


@gluon.jit
def make_targets(CONSUMERS: gl.constexpr) -> Ring:
    return rings.make_ring(Targets(rings.make_records(4)), 4, 1, CONSUMERS)


@gluon.jit
def _receive(targets: Cursor) -> tuple[Cursor, Any]:
    rings.wait(targets)
    record = rings.read_record(targets)
    rings.signal(targets)
    return rings.advance(targets), record


@gluon.jit
def _state(
    cfg: "BackwardConfig",
    tensors: gl.tuple,
    b: gl.tensor,
    h: gl.tensor,
    first_query: gl.tensor,
) -> gl.tensor:
    heads, steps = tensors.dq_sum.size[1], tensors.dq_sum.size[2] // cfg.step
    return tensors.states + (b * heads + h) * steps + first_query // cfg.step


@gluon.jit
def clear_rows(cfg: "BackwardConfig", call: Call, targets: Ring, cleared: Ring) -> None:
    """Passes each target on once its rows can be added to."""
    tensors = call.tensors(call.args)
    total = tensors.dq_sum
    tiles_per_batch = tensors.k.size[1] * gl.cdiv(tensors.k.size[2], cfg.tile)
    incoming, outgoing = rings.consumer(targets), rings.producer(cleared)
    h = TILE_ENDS
    while h != PROGRAM_ENDS:
        incoming, record = _receive(incoming)
        h, first_query, tile, in_order = record
        if (h >= 0) & (first_query >= 0) & (first_query < total.size[2]):
            b = tile // tiles_per_batch
            state = _state(cfg, tensors, b, h, first_query)
            seen = gl.atomic_max(state, CLEARING, sem="acquire")
            if seen == 0:
                rows = gl.multiple_of(row_pointer(total, b, h, first_query), 16)
                lane = gl.arange(0, 128, gl.BlockedLayout([4], [32], [1], [0]))
                for first in range(0, cfg.step * cfg.qk_dim, 512):
                    for part in gl.static_range(0, 512, 128):
                        gl.store(rows + first + part + lane, 0.0)
                ptx.fence_before_tma()
                gl.atomic_xchg(state, CLEARED, sem="release")
            else:
                while seen != CLEARED:
                    seen = ptx.load_acquire(state)
                ptx.fence_before_tma()
        outgoing = announce(outgoing, h, first_query, tile, in_order)


@gluon.jit
def put(cursor: Cursor, share: gl.tensor) -> None:
    WIDTH: gl.constexpr = share.shape[1]
    share = share.reshape([8, 2, 4, WIDTH]).permute((0, 2, 1, 3)).reshape([64, WIDTH])
    if WIDTH == 2 * SLAB:
        slabs = gl.split(share.reshape([64, 2, SLAB]).permute((0, 2, 1)))
    elif WIDTH == SLAB:
        slabs = (share,)
    else:  # The head ends here, so TMA drops the second copy.
        slabs = (gl.join(share, share).permute((0, 2, 1)).reshape([64, SLAB]),)
    rings.wait(cursor)
    for i in gl.static_range(len(slabs)):
        rings.slot(cursor, cursor.buffers[i]).store(slabs[i])


@gluon.jit
def _rank(
    cfg: "BackwardConfig", tensors: gl.tuple, h: gl.tensor, first_query: gl.tensor
) -> gl.tensor:
    """Rises along a tile whose steps are in order."""
    group = tensors.q.size[1] // tensors.k.size[1]
    steps = gl.cdiv(tensors.q.size[2], cfg.step)
    later = steps - 1 - first_query // cfg.step
    return h % group * steps + later


@gluon.jit
def _least_progress(head: gl.tensor, place: gl.tensor) -> gl.tensor:
    """Of the tiles before ``place``. A head's first word counts tiles known to be finished."""
    least = FINISHED
    for first in range(ptx.load_acquire(head), place, 32):
        earlier = gl.minimum(first + tiles.lanes(), place - 1)
        least = gl.minimum(least, gl.min(ptx.load_acquire(head + 1 + earlier), 0))
        if (least == FINISHED) & (first + 32 <= place):
            gl.atomic_max(head, first + 32, sem="release")
    return least


@gluon.jit
def add_shares(
    cfg: "BackwardConfig",
    call: Call,
    targets: Ring,
    ring: Ring,
    total: tma.tensor_descriptor,
    ROLE: gl.constexpr,
) -> None:
    role: gl.constexpr = cfg.roles[ROLE]
    tensors = call.tensors(call.args)
    tiles_per_head = gl.cdiv(tensors.k.size[2], cfg.tile)
    target, shares = rings.consumer(targets), rings.consumer(ring)
    passed = 0  # the earlier tiles have added at every lower rank
    h = TILE_ENDS
    while h != PROGRAM_ENDS:
        target, record = _receive(target)
        h, first_query, tile, in_order = record
        head, place = tile // tiles_per_head, tile % tiles_per_head
        if cfg.ordered:
            progress = _state(cfg, tensors, tensors.q.size[0], 0, 0)
            progress += (2 * head + ROLE) * (tiles_per_head + 1)
            rank = gl.where(h < 0, FINISHED, _rank(cfg, tensors, h, first_query))
            if in_order != 0:
                ptx.wait_for_tma_writes()
                gl.atomic_xchg(progress + 1 + place, rank, sem="release")
            if h < 0:
                passed = 0
            else:
                while passed <= rank:
                    passed = _least_progress(progress, place)
        if h >= 0:
            for i in gl.static_range(len(role.shares)):
                rings.wait(shares)
                for slab in gl.static_range(2 if role.shares[i].width > SLAB else 1):
                    column = (
                        role.shares[i].part * main_width(cfg.qk_columns)
                        + role.shares[i].offset
                        + slab * SLAB
                    )
                    corner = [
                        head // tensors.k.size[1],
                        h,
                        first_query + role.shares[i].first_query,
                        column,
                    ]
                    source = rings.slot(shares, shares.buffers[slab])
                    gluon_helpers.tma_add(
                        total, corner, source.reshape(total.block_type.shape)
                    )
                tma.store_wait(0)
                rings.signal(shares)
                shares = rings.advance(shares)
