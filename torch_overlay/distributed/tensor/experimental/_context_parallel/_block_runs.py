"""Reads a BlockMask's lists as runs of neighbouring blocks, and writes lists again.

A causal mask of a million tokens lists 34 million blocks, but has two runs a row.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask


class Runs(NamedTuple):
    """Row ``row`` of batch and head ``plane`` lists the blocks from ``start`` to before ``stop``."""

    plane: Tensor
    row: Tensor
    start: Tensor
    stop: Tensor


def _read(
    counts: Tensor, indices: Tensor, rows: int, columns: int, is_sorted: bool
) -> Runs:
    counts = counts[..., :rows].flatten().long()
    indices = indices[..., :rows, :].flatten(0, -2)
    first = indices[:, 0].long()
    last = indices.gather(1, (counts - 1).clamp(min=0)[:, None])[:, 0]
    is_run = (last - first + 1 == counts) & (counts > 0) & is_sorted
    whole = is_run.nonzero()[:, 0]

    # Any other row is read entry by entry.
    lengths = counts * ~is_run
    line = torch.repeat_interleave(lengths)
    entry = torch.arange(len(line), device=line.device)
    entry -= (lengths.cumsum(0) - lengths)[line]
    column = indices[line, entry].long()
    opens = (entry == 0) | (column != column.roll(1) + 1)

    line = torch.cat([whole, line[opens]])
    start = torch.cat([first[whole], column[opens]])
    stop = torch.cat([last[whole], column[opens.roll(-1)]]) + 1
    # Lists that were made for longer keys may go past their end.
    fields = [line // rows, line % rows, start, stop.clamp(max=columns)]
    return Runs(*torch.stack(fields)[:, start < columns].cpu())


def read_runs(mask: BlockMask) -> list[Runs]:
    """The runs of the partial blocks and, if the mask has lists for them, of the full ones."""
    rows, columns = (
        -(-n // size) for n, size in zip(mask.seq_lengths, mask.BLOCK_SIZE)
    )
    if mask.kv_num_blocks.size(-1) < rows:
        raise ValueError(
            f"block_mask has lists for {mask.kv_num_blocks.size(-1)} blocks, too few for "
            f"seq_lengths={mask.seq_lengths}. Create it for these lengths."
        )
    tables = [
        (mask.kv_num_blocks, mask.kv_indices),
        (mask.full_kv_num_blocks, mask.full_kv_indices),
    ]
    # create_block_mask lists blocks in ascending order.
    return [
        _read(counts, indices, rows, columns, bool(mask._from_mask_mod))
        for counts, indices in tables
        if counts is not None
    ]


def covered(
    line: Tensor, start: Tensor, stop: Tensor, lines: int, width: int
) -> Tensor:
    """``(lines, width)``: whether any of a line's runs covers a column."""
    steps = line.new_zeros(lines * (width + 1), dtype=torch.int32)
    ones = steps.new_ones(len(line))
    steps.index_add_(0, line * (width + 1) + start, ones)
    steps.index_add_(0, line * (width + 1) + stop, ones, alpha=-1)
    return steps.view(lines, -1).cumsum_(1)[:, :width].bool()


def write_lists(listed: Tensor, rows: int, width: int) -> tuple[Tensor, Tensor]:
    """The counts and indices of ``listed``, which is the top left of a larger table."""
    counts = listed.new_zeros((*listed.shape[:2], rows), dtype=torch.int32)
    indices = counts.new_zeros((*counts.shape, width))
    height, columns = listed.shape[2:]
    # Each listed block goes to its place in the row, and all others to a spare first one.
    places = listed.cumsum(-1)
    counts[..., :height] = places[..., -1]
    blocks = torch.arange(columns, dtype=torch.int32, device=listed.device)
    packed = counts.new_zeros((*listed.shape[:3], columns + 1))
    packed.scatter_(-1, places.mul_(listed), blocks.expand(listed.shape))
    indices[..., :height, :columns] = packed[..., 1:]
    return counts, indices
