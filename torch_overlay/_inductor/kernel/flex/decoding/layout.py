"""Where a unit's queries, lists and results are."""

from typing import Any, NamedTuple

from torch._inductor.kernel.flex.module_extras import count_sink
from torch._inductor.runtime.gluon_compat import tl, triton
from torch._inductor.runtime.template_tensor import row_pointer, Tensor

from .config import Config


class Results(NamedTuple):
    out: Tensor
    lse: Tensor
    maxima: Tensor
    # [2, programs, rows, columns]: pieces that go on with a unit, then those that start one.
    # After the output's columns come a row's maximum and its sum.
    pieces: Tensor
    # [units * tiles, 2]: the program that starts a unit, and how many others finish it.
    records: Tensor
    sinks: Any


class Softmax(NamedTuple):
    """Of some rows, over the keys so far. ``out`` is not yet divided by ``total``."""

    out: Any
    maximum: Any
    total: Any


class Place(NamedTuple):
    """Of a tile, within any batch and key head."""

    first_head: Any
    block: Any
    first_row: Any


class Rows(NamedTuple):
    b: Any
    h: Any
    m: Any
    inside: Any


@triton.jit
def empty_softmax(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Softmax:
    return Softmax(
        tl.zeros([ROWS, COLUMNS], tl.float32),
        tl.full([ROWS], float("-inf"), tl.float32),
        tl.zeros([ROWS], tl.float32),
    )


@triton.jit
def _tiles_per_block(cfg: "Config", out: Tensor) -> tl.tensor:
    return tl.cdiv(tl.minimum(out.size[2], cfg.q_block) * cfg.packed, cfg.rows)


@triton.jit
def count_tiles(cfg: "Config", out: Tensor) -> tl.tensor:
    blocks = (out.size[2] - 1) // cfg.q_block + 1
    return blocks * _tiles_per_block(cfg, out) * (cfg.group // cfg.packed)


@triton.jit
def place_of(cfg: "Config", out: Tensor, program: tl.tensor) -> Place:
    """Neighbouring programs take different tiles over the same keys, and so share the cache."""
    tile = program % count_tiles(cfg, out)
    first_head, tile = (
        tile % (cfg.group // cfg.packed),
        tile // (cfg.group // cfg.packed),
    )
    per_block = _tiles_per_block(cfg, out)
    return Place(first_head, tile // per_block, tile % per_block * cfg.rows)


@triton.jit
def batch_and_key_head(cfg: "Config", out: Tensor, unit: tl.tensor) -> tuple[Any, Any]:
    key_heads = out.size[1] // cfg.group
    return unit // key_heads, unit % key_heads


@triton.jit
def rows_of(
    cfg: "Config", out: Tensor, place: Place, unit: tl.tensor, i: tl.tensor
) -> Rows:
    """The tile's rows ``i``. Those past the end repeat the last, so that lookups stay valid."""
    b, key_head = batch_and_key_head(cfg, out, unit)
    first_query = place.block * cfg.q_block
    count = tl.minimum(out.size[2] - first_query, cfg.q_block) * cfg.packed
    row = tl.minimum(place.first_row + i, count - 1)
    h = key_head * cfg.group + place.first_head + row % cfg.packed
    return Rows(b, h, first_query + row // cfg.packed, place.first_row + i < count)


@triton.jit
def piece_pointer(
    results: Results, is_first: tl.tensor, program: tl.tensor, i: tl.tensor
) -> tl.tensor:
    return row_pointer(results.pieces, is_first % results.pieces.size[0], program, i)


@triton.jit
def store_rows(
    cfg: "Config",
    results: Results,
    rows: Rows,
    softmax: Softmax,
    first_column: tl.tensor = 0,
) -> None:
    highest, total, decay = softmax.maximum, softmax.total, 1.0
    if cfg.has_sinks:
        highest, total, decay = count_sink(
            highest, total, tl.load(results.sinks + rows.h)
        )
    # A row that sees no key gets zeros, and a logsumexp of minus infinity.
    total = tl.where(total == 0.0, 1.0, total)
    columns = first_column + tl.arange(0, softmax.out.shape[1])[None, :]
    starts = row_pointer(results.out, rows.b, rows.h, rows.m)[:, None]
    tl.store(
        starts + columns * results.out.stride[3],
        softmax.out * (decay / total)[:, None],
        rows.inside[:, None] & (columns < cfg.v_dim),
    )
    if cfg.stores_lse:
        lse = highest + tl.log2(total)
        tl.store(row_pointer(results.lse, rows.b, rows.h, rows.m), lse, rows.inside)
    if cfg.stores_max:
        maxima = row_pointer(results.maxima, rows.b, rows.h, rows.m)
        tl.store(maxima, softmax.maximum, rows.inside)
