"""Rings: slots of shared memory that producers fill and consumers free, in turn."""

from typing import Any, NamedTuple

from torch._inductor.runtime import gluon_helpers
from torch._inductor.runtime.gluon_compat import fence_async_shared, gl, gluon, mbarrier

from . import ptx


class Ring(NamedTuple):
    buffers: Any  # each with a first dimension of slots
    full: Any  # a barrier for each slot
    free: Any


class Cursor(NamedTuple):
    """One role's place in a ring. It goes round by ``wait``, ``signal`` and ``advance``."""

    buffers: Any
    awaited: Any
    signalled: Any
    position: Any


@gluon.jit
def _barriers(SLOTS: gl.constexpr, ARRIVALS: gl.constexpr) -> Any:
    barriers = gl.allocate_shared_memory(
        gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout()
    )
    for i in gl.static_range(SLOTS):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit
def make_ring(
    buffers: gl.tuple,
    SLOTS: gl.constexpr,
    PRODUCERS: gl.constexpr,
    CONSUMERS: gl.constexpr,
) -> Ring:
    return Ring(buffers, _barriers(SLOTS, PRODUCERS), _barriers(SLOTS, CONSUMERS))


@gluon.jit
def producer(ring: Ring) -> Cursor:
    # A new barrier lets a wait for the second lap pass, so each slot starts out free.
    return Cursor(
        ring.buffers, ring.free, ring.full, gl.cast(ring.free.shape[0], gl.uint32)
    )


@gluon.jit
def consumer(ring: Ring) -> Cursor:
    return Cursor(ring.buffers, ring.full, ring.free, gl.cast(0, gl.uint32))


@gluon.jit
def advance(cursor: Cursor, moves: gl.tensor = True) -> Cursor:
    position = cursor.position + gl.cast(moves, gl.uint32)
    return Cursor(cursor.buffers, cursor.awaited, cursor.signalled, position)


@gluon.jit
def slot(cursor: Cursor, buffer: gl.shared_memory_descriptor) -> Any:
    return buffer.index(ptx.opaque(cursor.position % buffer.shape[0]))


@gluon.jit
def slots(cursor: Cursor, buffers: gl.tuple) -> Any:
    return [slot(cursor, buffer) for buffer in buffers]


@gluon.jit
def wait(cursor: Cursor, waits: gl.tensor = True) -> None:
    lap = cursor.position // cursor.awaited.shape[0]
    mbarrier.wait(slot(cursor, cursor.awaited), (lap & 1).to(gl.int32), waits)


@gluon.jit
def signal(cursor: Cursor, signals: gl.tensor = True) -> None:
    mbarrier.arrive(slot(cursor, cursor.signalled), pred=signals)


@gluon.jit
def publish(cursor: Cursor, signals: gl.tensor = True) -> None:
    """Signals that all threads have stored what a matmul or TMA will read."""
    fence_async_shared()
    gluon_helpers.sync_threads()
    signal(cursor, signals)


@gluon.jit
def signal_after(cursor: Cursor, BYTES: gl.constexpr) -> Any:
    """Signals once TMA has brought that many bytes. Returns the barrier to give to TMA."""
    barrier = slot(cursor, cursor.signalled)
    mbarrier.expect(barrier, BYTES)
    return barrier


# A record is four integers that tell a slot's consumers what it holds.


@gluon.constexpr_function
def _record_layout(warps: int) -> Any:
    return gl.BlockedLayout([4], [32], [warps], [0])


@gluon.jit
def make_records(SLOTS: gl.constexpr) -> Any:
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    return gl.allocate_shared_memory(gl.int32, [SLOTS, 4], layout)


@gluon.jit
def write_record(
    cursor: Cursor, a: gl.tensor, b: gl.tensor = 0, c: gl.tensor = 0, d: gl.tensor = 0
) -> None:
    i = gl.arange(0, 4, _record_layout(gl.num_warps()))
    values = gl.where(i < 2, gl.where(i == 0, a, b), gl.where(i == 2, c, d))
    slot(cursor, cursor.buffers.records).store(values.to(gl.int32))


@gluon.jit
def read_record(cursor: Cursor) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:
    values = slot(cursor, cursor.buffers.records).load(_record_layout(gl.num_warps()))
    i = gl.arange(0, 4, values.type.layout)
    return (
        gl.sum(gl.where(i == 0, values, 0), 0),
        gl.sum(gl.where(i == 1, values, 0), 0),
        gl.sum(gl.where(i == 2, values, 0), 0),
        gl.sum(gl.where(i == 3, values, 0), 0),
    )
