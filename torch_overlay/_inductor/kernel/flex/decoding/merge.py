"""The second kernel. It merges a unit's pieces, always in the same order."""

from torch._inductor.runtime.gluon_compat import tl, triton

from . import layout
from .config import Config
from .layout import Results, Softmax


@triton.jit
def run(
    cfg: "Config",
    results: Results,
    PIECES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program takes ``ROWS`` by ``COLUMNS`` of one unit, and ``PIECES`` at a time."""
    record = results.records.pointer + 2 * tl.program_id(0)
    program, followers = tl.load(record), tl.load(record + 1)
    if followers > 0:
        SLABS: tl.constexpr = cfg.v_columns // COLUMNS
        i = tl.program_id(1) // SLABS * ROWS + tl.arange(0, ROWS)
        first_column = tl.program_id(1) % SLABS * COLUMNS
        columns = first_column + tl.arange(0, COLUMNS)[None, None, :]
        tiles = layout.count_tiles(cfg, results.out)
        place = layout.place_of(cfg, results.out, program)
        rows = layout.rows_of(cfg, results.out, place, tl.program_id(0) // tiles, i)

        out, maximum, total = layout.empty_softmax(ROWS, COLUMNS)
        for first in range(0, followers + 1, PIECES):
            piece = first + tl.arange(0, PIECES)[:, None]
            starts = layout.piece_pointer(
                results, (piece == 0).to(tl.int32), program + piece * tiles, i[None, :]
            )
            inside = (piece <= followers) & rows.inside[None, :]
            maxima = tl.load(starts + cfg.v_columns, inside, float("-inf"))
            totals = tl.load(starts + cfg.v_columns + 1, inside, 0.0)
            outs = tl.load(starts[:, :, None] + columns, inside[:, :, None], 0.0)

            highest = tl.maximum(maximum, tl.max(maxima, 0))
            shift = tl.where(highest == float("-inf"), 0.0, highest)
            weights, decay = tl.exp2(maxima - shift[None, :]), tl.exp2(maximum - shift)
            out = out * decay[:, None] + tl.sum(outs * weights[:, :, None], 0)
            total = total * decay + tl.sum(totals * weights, 0)
            maximum = highest
        layout.store_rows(
            cfg, results, rows, Softmax(out, maximum, total), first_column
        )
