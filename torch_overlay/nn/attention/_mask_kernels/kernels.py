"""One kernel gives each block its state, and the other lists the blocks of each kind."""

import triton
import triton.language as tl

from torch.nn.attention._mask_builder.classify import FULL, PARTIAL


# The blocks of a row that one program classifies.
COLUMNS = tl.constexpr(256)
# The pairs that are evaluated at once. Most partial blocks show it in their first strip.
_STRIP_ROWS, _STRIP_COLUMNS = tl.constexpr(16), tl.constexpr(128)
_LIST_STEP = tl.constexpr(1024)
_PARTIAL, _FULL = tl.constexpr(PARTIAL), tl.constexpr(FULL)


@triton.jit
def _spread(
    strip: tl.tensor, strips: tl.tensor, size: tl.tensor, N: tl.constexpr
) -> tl.tensor:
    """A strip's share of ``size`` tokens. The first one spans them all, with both ends."""
    lanes = tl.arange(0, N)
    offsets = lanes * strips + tl.where(lanes < N // 2, strip, strips - 1 - strip)
    return tl.minimum(offsets, size - 1)


@triton.jit
def _indices(
    box: tl.tuple, b: tl.tensor, h: tl.tensor, q: tl.tensor, kv: tl.tensor
) -> tl.tuple:
    """The mask_mod's arguments. The last token stands in for those past the end."""
    first, last = box
    q_idx = tl.minimum(first[2] + q, last[0])
    return first[0] + b, first[1] + h, q_idx, tl.minimum(first[3] + kv, last[1])


@triton.jit
def _evaluate_block(
    evaluate: tl.constexpr,
    inputs: tl.tuple,
    box: tl.tuple,
    block: tl.tuple,
    tile: tl.tuple,
) -> tl.tensor:
    b, h, row, column = block
    height, width = tile[0].to(tl.int32), tile[1].to(tl.int32)
    down, across = tl.cdiv(height, _STRIP_ROWS), tl.cdiv(width, _STRIP_COLUMNS)
    strip, seen = tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    area: tl.constexpr = _STRIP_ROWS * _STRIP_COLUMNS
    while (strip < down * across) & ((seen == 0) | (seen == strip * area)):
        q = row * height + _spread(strip // across, down, height, _STRIP_ROWS)[:, None]
        kv = (
            column * width
            + _spread(strip % across, across, width, _STRIP_COLUMNS)[None, :]
        )
        allowed = evaluate(inputs, _indices(box, b, h, q, kv), b, h, q, kv).to(tl.int32)
        seen += tl.sum(allowed + tl.zeros((_STRIP_ROWS, _STRIP_COLUMNS), tl.int32))
        strip += 1
    return (seen > 0).to(tl.int32) + (seen == strip * area).to(tl.int32)


@triton.jit
def classify(
    bound: tl.constexpr,
    evaluate: tl.constexpr,
    inputs: tl.tuple,
    states: tl.tensor,
    shape: tl.tuple,
    tile: tl.tuple,
    box: tl.tuple,
) -> None:
    """Bounds a run of blocks, then evaluates the undecided ones in turn.

    ``box`` has the first index on each axis, and the last query and key of the mask.
    """
    heads, rows, columns = shape
    program, runs = tl.program_id(0).to(tl.int64), tl.cdiv(columns, COLUMNS)
    line, first = program // runs, program % runs * COLUMNS
    b, h, row = line // rows // heads, line // rows % heads, line % rows
    lanes = tl.arange(0, COLUMNS)
    inside = first + lanes < columns

    column = tl.minimum(first + lanes, columns - 1)
    lo = _indices(box, b, h, row * tile[0], column * tile[1])
    hi = _indices(box, b, h, (row + 1) * tile[0] - 1, (column + 1) * tile[1] - 1)
    ranges = (lo[0], hi[0]), (lo[1], hi[1]), (lo[2], hi[2]), (lo[3], hi[3])
    always, sometimes = bound(inputs, ranges, b, h, row, column)
    state = (always + sometimes).to(tl.int32) + tl.zeros((COLUMNS,), tl.int32)
    undecided = inside & (state == _PARTIAL)
    lane = tl.min(tl.where(undecided, lanes, COLUMNS))
    while lane < COLUMNS:
        found = _evaluate_block(evaluate, inputs, box, (b, h, row, first + lane), tile)
        state = tl.where(lanes == lane, found, state)
        lane = tl.min(tl.where(undecided & (lanes > lane), lanes, COLUMNS))
    tl.store(states + line * columns + first + lanes, state.to(tl.uint8), inside)


@triton.jit
def _listed(
    states: tl.tensor, columns: tl.tensor, length: tl.tensor, kinds: tl.tuple
) -> tl.tensor:
    state = tl.load(states + columns, columns < length, 0).to(tl.int32)
    return (state >= kinds[0]) & (state <= kinds[1])


# So that no length and no alignment causes a compile.
@triton.jit(do_not_specialize=range(16))
def list_blocks(
    states: tl.tensor,
    counts: tl.tensor,
    indices: tl.tensor,
    width: tl.int32,
    full_counts: tl.tensor,
    full_indices: tl.tensor,
    full_width: tl.int32,
    states_batch_stride: tl.int64,
    states_head_stride: tl.int64,
    counts_batch_stride: tl.int64,
    counts_head_stride: tl.int64,
    counts_offset: tl.int64,
    heads: tl.int32,
    rows: tl.int32,
    length: tl.int32,
    must_count: tl.int32,
) -> None:
    """Lists a row as a stable sort would: the chosen blocks, then the others.

    The grid has a column for each table. A lone table lists full blocks too.
    """
    line, table = tl.program_id(0), tl.program_id(1)
    b, h, row = line // rows // heads, line // rows % heads, (line % rows).to(tl.int64)
    states += b * states_batch_stride + h * states_head_stride + row * length
    place = counts_offset + b * counts_batch_stride + h * counts_head_stride + row
    if table == 1:
        counts, indices, width = full_counts, full_indices, full_width
    kinds = _PARTIAL + table, _FULL + 1 - tl.num_programs(1) + table
    lanes = tl.arange(0, _LIST_STEP)

    if must_count != 0:
        totals = tl.zeros((_LIST_STEP,), tl.int32)
        for start in range(0, length, _LIST_STEP):
            totals += _listed(states, start + lanes, length, kinds).to(tl.int32)
        count = tl.sum(totals)
        tl.store(counts + place, count)
    else:
        count = tl.load(counts + place)

    before = tl.zeros((), tl.int32)
    for start in range(0, tl.where(width > 0, length, 0), _LIST_STEP):
        columns = start + lanes
        chosen = _listed(states, columns, length, kinds)
        here = tl.sum(chosen.to(tl.int32))
        # A block that is not chosen never moves to the left.
        if (here > 0) | (start < width):
            rank = before + tl.cumsum(chosen.to(tl.int32), 0)
            slot = tl.where(chosen, rank - 1, count + columns - rank)
            fits = (columns < length) & (slot < width)
            tl.store(indices + place * width + slot, columns, fits)
        before += here
