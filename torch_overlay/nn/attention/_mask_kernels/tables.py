"""Lists the blocks of each kind with a kernel."""

import math
from collections.abc import Sequence

from torch import Tensor
from torch.nn.attention._mask_analysis.program import KEY
from torch.nn.attention._mask_builder.chunks import Box, sizes_of
from torch.nn.attention._mask_builder.panels import Panel
from torch.nn.attention._mask_builder.tables import Table, Write

from . import kernels
from .launch import launch, view_of


def list_panel(
    tables: Sequence[Table], panel: Panel, states: Tensor, planes: Sequence[int]
) -> Write:
    """One launch for the tables of rows, and one for those of columns. A panel has whole ones."""
    lines = [(states.mT if x == KEY else states).contiguous() for x in panel.axes]

    def write(count: bool, fill: bool) -> None:
        for axis, rows in zip(panel.axes, lines):
            side = [table for table in tables if table.transposed == (axis == KEY)]
            box = (*panel.box[:2], panel.box[axis])
            _list_side(side, rows, box, planes, count, fill)

    return write


def _list_side(
    side: Sequence[Table],
    rows: Tensor,
    box: Box,
    planes: Sequence[int],
    count: bool,
    fill: bool,
) -> None:
    outputs = [
        (x.counts, x.indices, x.indices.size(-1)) if fill else (x.counts, x.counts, 0)
        for x in side
    ]
    shape, strides = side[0].counts.shape, side[0].counts.stride()
    place = [p if n > 1 else slice(0, every) for p, n, every in zip(box, planes, shape)]
    place.append(box[2])
    sizes = sizes_of(tuple(place))
    launch(
        kernels.list_blocks,
        (math.prod(sizes), len(side), 1),
        rows,
        *outputs[0],
        *outputs[-1],
        *view_of(rows)[1:3],
        *strides[:2],
        sum(part.start * stride for part, stride in zip(place, strides)),
        *sizes[1:],
        side[0].length,
        int(count),
    )
