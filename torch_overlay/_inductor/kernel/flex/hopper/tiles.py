"""Dealing out the tiles, and finding each one's steps in the BlockMask.

Rows of a mask differ in length, so each program's loading warp draws ticket after ticket from a
counter in global memory. The grid also has spare programs. While one is left, a program that has
run for its lifetime ends, so that a kernel of higher priority, such as a collective, can start.
"""

from typing import Any, NamedTuple

from torch._inductor.runtime.gluon_compat import gl, gluon
from torch._inductor.runtime.template_tensor import row_pointer, Tensor

from .config import Config


class Tables(NamedTuple):
    """A BlockMask's tables, with a row for each block of the sequence that is held."""

    partial_counts: Tensor
    partial_lists: Tensor
    full_counts: Tensor
    full_lists: Tensor


class BlockRow(NamedTuple):
    partial_count: Any
    partial_list: Any
    full_count: Any
    full_list: Any
    steps_per_block: Any


class Order(NamedTuple):
    """Heads advance in groups, tile by tile. Heads count over the batch."""

    heads: Any
    tiles_per_head: Any
    together: Any


@gluon.jit
def lanes() -> gl.tensor:
    """For a role of one warp."""
    return gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))


@gluon.jit
def _table_row(table: Tensor, b: gl.tensor, h: gl.tensor, row: gl.tensor) -> gl.tensor:
    return row_pointer(table, b % table.size[0], h % table.size[1], row)


@gluon.jit
def block_row(
    cfg: "Config",
    tables: Tables,
    b: gl.tensor,
    h: gl.tensor,
    first_held: gl.tensor,
    streamed_length: gl.tensor,
) -> BlockRow:
    row = first_held // cfg.held_block
    blocks = (streamed_length - 1) // cfg.streamed_block + 1
    steps_per_block = cfg.streamed_block // cfg.step
    if cfg.streamed_block > 128:
        # With no mask, one huge block spans the sequence.
        steps_per_block = gl.minimum(
            steps_per_block, gl.cdiv(streamed_length, cfg.step)
        )
    partial_count = gl.load(_table_row(tables.partial_counts, b, h, row)).to(gl.int32)
    full_count = 0
    if cfg.has_full_blocks:
        full_count = gl.load(_table_row(tables.full_counts, b, h, row)).to(gl.int32)
    return BlockRow(
        gl.maximum(gl.minimum(partial_count, blocks), 0),
        _table_row(tables.partial_lists, b, h, row),
        gl.maximum(gl.minimum(full_count, blocks), 0),
        _table_row(tables.full_lists, b, h, row),
        steps_per_block,
    )


@gluon.jit
def count_steps(row: BlockRow) -> gl.tensor:
    return (row.partial_count + row.full_count) * row.steps_per_block


@gluon.jit
def make_order(
    cfg: "Config", heads: gl.tensor, length: gl.tensor, alike: gl.tensor
) -> Order:
    """``length`` is that of the sequence that is held. ``alike`` heads stream the same rows.

    With more heads together, the tiles that run at one time would share too little in the cache.
    """
    tiles_per_head = gl.cdiv(length, cfg.tile)
    most = gl.minimum(cfg.waves * cfg.resident // tiles_per_head, 2 * cfg.waves)
    least = gl.maximum(cfg.resident // tiles_per_head, 1)
    return Order(heads, tiles_per_head, gl.maximum(most, least) * alike)


@gluon.jit
def draw_tile(
    cfg: "Config", order: Order, counter: gl.tensor, spent: gl.tensor
) -> tuple[Any, Any]:
    """The next tile's head and its place there, after ``spent`` steps. The head is -1 for none."""
    program = gl.program_id(0)
    # The first programs' lifetimes differ, so that one or another ends all the time.
    lifetime = cfg.lifetime * gl.minimum(program + 1, cfg.resident) // cfg.resident
    has_successor = program + cfg.resident < gl.num_programs(0)
    head, place = -1, 0
    if (spent <= lifetime) | ~has_successor:
        ticket = gl.atomic_add(counter, 1, sem="relaxed")
        if ticket < order.heads * order.tiles_per_head:
            # The last two groups are joined, or their longest tiles would start too late.
            later = (order.heads - 1 - ticket // order.tiles_per_head) // order.together
            end = order.heads - gl.where(later < 2, 0, later) * order.together
            first = order.heads - (gl.maximum(later, 1) + 1) * order.together
            first = gl.maximum(first, 0)
            together = end - first
            ticket -= first * order.tiles_per_head
            head, place = first + ticket % together, ticket // together
    return head, place
