"""One kernel gives each block its state, and the other lists the blocks of one kind."""

import triton
import triton.language as tl

from torch.nn.attention._mask_builder.classify import PARTIAL


# The blocks of a row that one program classifies.
COLUMNS = tl.constexpr(256)
# The pairs that are evaluated at once. Most partial blocks show it in their first strip.
_STRIP_ROWS, _STRIP_COLUMNS = tl.constexpr(16), tl.constexpr(128)
_LIST_STEP = tl.constexpr(1024)
_PARTIAL = tl.constexpr(PARTIAL)


@triton.jit
def _evaluate_block(
    evaluate: tl.constexpr, inputs: tl.tuple, block: tl.tuple, tile: tl.tuple
) -> tl.tensor:
    b, h, row, column = block
    height, width = tile
    across = tl.cdiv(width, _STRIP_COLUMNS)
    strip = tl.zeros((), tl.int64)
    least, most = tl.full((), 1, tl.int32), tl.zeros((), tl.int32)
    while (strip < tl.cdiv(height, _STRIP_ROWS) * across) & (least >= most):
        i = strip // across * _STRIP_ROWS + tl.arange(0, _STRIP_ROWS)
        j = strip % across * _STRIP_COLUMNS + tl.arange(0, _STRIP_COLUMNS)
        # The last token stands in for those past the block's end.
        q = row * height + tl.minimum(i, height - 1)
        kv = column * width + tl.minimum(j, width - 1)
        allowed = evaluate(inputs, b, h, q[:, None], kv[None, :]).to(tl.int32)
        allowed += tl.zeros((_STRIP_ROWS, _STRIP_COLUMNS), tl.int32)
        least = tl.minimum(least, tl.min(allowed))
        most = tl.maximum(most, tl.max(allowed))
        strip += 1
    return least + most


@triton.jit
def classify(
    bound: tl.constexpr,
    evaluate: tl.constexpr,
    inputs: tl.tuple,
    states: tl.tensor,
    shape: tl.tuple,
    tile: tl.tuple,
) -> None:
    """Bounds a run of blocks, then evaluates the undecided ones in turn."""
    heads, rows, columns = shape
    program, runs = tl.program_id(0).to(tl.int64), tl.cdiv(columns, COLUMNS)
    line, first = program // runs, program % runs * COLUMNS
    b, h, row = line // rows // heads, line // rows % heads, line % rows
    lanes = tl.arange(0, COLUMNS)
    inside = first + lanes < columns

    always, sometimes = bound(inputs, b, h, row, tl.minimum(first + lanes, columns - 1))
    state = (always + sometimes).to(tl.int32) + tl.zeros((COLUMNS,), tl.int32)
    undecided = inside & (state == _PARTIAL)
    lane = tl.min(tl.where(undecided, lanes, COLUMNS))
    while lane < COLUMNS:
        found = _evaluate_block(evaluate, inputs, (b, h, row, first + lane), tile)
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
@triton.jit(do_not_specialize=range(13))
def list_blocks(
    states: tl.tensor,
    counts: tl.tensor,
    indices: tl.tensor,
    states_batch_stride: tl.int64,
    states_head_stride: tl.int64,
    counts_batch_stride: tl.int64,
    counts_head_stride: tl.int64,
    heads: tl.int64,
    rows: tl.int32,
    length: tl.int32,
    width: tl.int32,
    first_kind: tl.int32,
    last_kind: tl.int32,
) -> None:
    """Lists a row as a stable sort would: the chosen blocks, then the others."""
    line = tl.program_id(0).to(tl.int64)
    b, h, row = line // rows // heads, line // rows % heads, line % rows
    states += b * states_batch_stride + h * states_head_stride + row * length
    place = b * counts_batch_stride + h * counts_head_stride + row
    lanes, kinds = tl.arange(0, _LIST_STEP), (first_kind, last_kind)

    totals = tl.zeros((_LIST_STEP,), tl.int32)
    for start in range(0, length, _LIST_STEP):
        totals += _listed(states, start + lanes, length, kinds).to(tl.int32)
    count = tl.sum(totals)
    tl.store(counts + place, count)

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
