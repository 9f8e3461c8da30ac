"""Dealing out the steps. Every program works out its own share from the mask's counts.

A unit costs its steps, and at least one, so that some program writes its results.
"""

from typing import Any, NamedTuple

from torch._inductor.runtime.gluon_compat import tl, triton
from torch._inductor.runtime.template_tensor import row_pointer, Tensor

from . import layout
from .config import Config
from .layout import Place


class Table(NamedTuple):
    counts: Tensor
    lists: Tensor


class Mask(NamedTuple):
    partial: Table
    full: Table
    kv_length: Any


class Blocks(NamedTuple):
    """A unit's row of a table."""

    entries: Any
    size: Any
    steps: Any


class Share(NamedTuple):
    """A program starts at ``offset`` in ``unit``. Those after it take ``size`` each."""

    unit: Any
    offset: Any
    budget: Any
    size: Any


@triton.jit
def _table_row(x: Tensor, b: tl.tensor, h: tl.tensor, row: tl.tensor) -> tl.tensor:
    return row_pointer(x, b % x.size[0], h % x.size[1], row)


@triton.jit
def blocks_of(
    cfg: "Config",
    out: Tensor,
    table: Table,
    kv_length: tl.tensor,
    place: Place,
    unit: tl.tensor,
) -> Blocks:
    b, key_head = layout.batch_and_key_head(cfg, out, unit)
    h = key_head * cfg.group + place.first_head
    count = tl.load(_table_row(table.counts, b, h, place.block)).to(tl.int32)
    most = tl.minimum((kv_length - 1) // cfg.kv_block + 1, table.lists.size[3])
    count = tl.maximum(tl.minimum(count, most), 0)
    # With no mask, one huge block spans the keys.
    steps = tl.cdiv(count * tl.minimum(cfg.kv_block, kv_length), cfg.step)
    return Blocks(_table_row(table.lists, b, h, place.block), count, steps)


@triton.jit
def _cost(
    cfg: "Config", out: Tensor, mask: Mask, place: Place, unit: tl.tensor
) -> tl.tensor:
    cost = blocks_of(cfg, out, mask.partial, mask.kv_length, place, unit).steps
    if cfg.has_full_blocks:
        cost += blocks_of(cfg, out, mask.full, mask.kv_length, place, unit).steps
    return tl.maximum(cost, 1)


@triton.jit
def _varies(mask: Mask, DIM: tl.constexpr) -> tl.tensor:
    return (mask.partial.counts.size[DIM] > 1) | (mask.full.counts.size[DIM] > 1)


@triton.jit
def _run_costs(
    cfg: "Config",
    out: Tensor,
    mask: Mask,
    place: Place,
    first: tl.tensor,
    runs: tl.tensor,
    alike: tl.tensor,
) -> tl.tensor:
    run = first + tl.arange(0, cfg.scanned)
    cost = _cost(cfg, out, mask, place, tl.minimum(run, runs - 1) * alike)
    return tl.where(run < runs, cost * alike, 0)


@triton.jit
def _even_share(
    cfg: "Config",
    out: Tensor,
    mask: Mask,
    place: Place,
    index: tl.tensor,
    shares: tl.tensor,
) -> Share:
    # Units come in runs of `alike` that read the same counts.
    key_heads = out.size[1] // cfg.group
    units = out.size[0] * key_heads
    alike = tl.where(_varies(mask, 1), 1, tl.where(_varies(mask, 0), key_heads, units))
    runs = units // alike

    total = 0
    for first in range(0, runs, cfg.scanned):
        total += tl.sum(_run_costs(cfg, out, mask, place, first, runs, alike))
    size = tl.cdiv(total, shares)
    start = tl.minimum(index * size, total - 1)

    run, before, passed = 0, 0, 0
    for first in range(0, runs, cfg.scanned):
        costs = _run_costs(cfg, out, mask, place, first, runs, alike)
        is_done = passed + tl.cumsum(costs) <= start
        run += tl.sum(is_done.to(tl.int32))
        before += tl.sum(tl.where(is_done, costs, 0))
        passed += tl.sum(costs)
    cost = _cost(cfg, out, mask, place, run * alike)
    unit, offset = run * alike + (start - before) // cost, (start - before) % cost
    return Share(unit, offset, tl.minimum(size, total - index * size), size)


@triton.jit
def find_share(cfg: "Config", out: Tensor, mask: Mask, place: Place) -> Share:
    tiles = layout.count_tiles(cfg, out)
    index = tl.program_id(0) // tiles
    if cfg.splits == 0:
        return _even_share(cfg, out, mask, place, index, tl.num_programs(0) // tiles)
    else:
        unit = index // cfg.splits
        cost = _cost(cfg, out, mask, place, unit)
        size = tl.maximum(tl.cdiv(cost, cfg.splits), cfg.least_piece)
        offset = index % cfg.splits * size
        return Share(unit, offset, tl.minimum(size, cost - offset), size)
