"""Chooses the boxes of blocks that are classified at once."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch.nn.attention._mask_analysis.program import KEY, Node, QUERY

from .chunks import Box, chunks, sizes_of
from .classify import ByBounding, EMPTY, Grid


# The states that are held at once: a million tokens in blocks of 128.
_PANEL_BLOCKS = 1 << 26
# A band has this many groups of blocks, and a side of the mask at most this many.
_GROUPS_IN_BAND, _MOST_GROUPS = 8, 1024
_LEAST_GROUP = 16


class Panel(NamedTuple):
    """Holds every listed block of its rows (``QUERY``), of its columns (``KEY``), or of both."""

    box: Box
    axes: tuple[int, ...]


def _count_blocks(panels: Sequence[Panel]) -> int:
    return sum(math.prod(sizes_of(panel.box)) for panel in panels)


def fit_at_once(panels: Sequence[Panel]) -> bool:
    return len(panels) == 1 or _count_blocks(panels) <= _PANEL_BLOCKS


def _cut(planes: Sequence[int], axis: int, along: slice, across: slice) -> list[Panel]:
    length, width = sizes_of((along, across))
    panels = []
    for b, h, part in chunks(
        (*planes, length), lambda n: math.prod(n) * width, _PANEL_BLOCKS
    ):
        part = slice(along.start + part.start, along.start + part.stop)
        box = (b, h, part, across) if axis == QUERY else (b, h, across, part)
        panels.append(Panel(box, (axis,)))
    return panels


def whole_panels(planes: Sequence[int], shape: Sequence[int]) -> list[Panel]:
    rows, columns = (slice(0, n) for n in shape[2:])
    panels = _cut(planes, QUERY, rows, columns)
    if panels[0].box[QUERY] == rows:
        return [Panel(panel.box, (QUERY, KEY)) for panel in panels]
    return panels + _cut(planes, KEY, columns, rows)


def narrow_panels(planes: Sequence[int], output: Node, grid: Grid) -> list[Panel]:
    """Bands of rows and of columns, without the ends that bounds prove empty, if that saves work."""
    whole, longest = whole_panels(planes, grid.shape), max(grid.shape[2:])
    group = max(_LEAST_GROUP, longest // _MOST_GROUPS)
    if longest <= 4 * group * _GROUPS_IN_BAND:
        return whole
    coarse = Grid(
        grid.lengths, (1, 1, *(n * group for n in grid.block[2:])), grid.device
    )
    box = tuple(slice(0, n) for n in (*planes, *coarse.shape[2:]))
    may_see = (ByBounding(output, coarse).estimate(box) != EMPTY).flatten(0, 1).any(0)
    panels, step = [], group * _GROUPS_IN_BAND
    for axis, other, lines in ((QUERY, KEY, may_see), (KEY, QUERY, may_see.T)):
        for i, band in enumerate(lines.split(_GROUPS_IN_BAND)):
            seen = band.any(0).nonzero().flatten().tolist() or [0]
            along = slice(i * step, min((i + 1) * step, grid.shape[axis]))
            across = slice(
                seen[0] * group, min((seen[-1] + 1) * group, grid.shape[other])
            )
            panels += _cut(planes, axis, along, across)
    return panels if 2 * _count_blocks(panels) <= _count_blocks(whole) else whole
