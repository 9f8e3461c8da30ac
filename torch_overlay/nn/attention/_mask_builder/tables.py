"""Turns the states of blocks into a BlockMask's counts and index tables."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from .chunks import Box, CHUNK_BYTES, chunks, sizes_of
from .classify import EMPTY, FULL, PARTIAL


# The states that are held at once: a million tokens in blocks of 128.
_PANEL_BLOCKS = 1 << 26
_BYTES_PER_ENTRY = 16
# Sorting takes fewer operations, but more time and memory for each block.
_MAX_BLOCKS_TO_SORT = {"cpu": 1 << 10, "cuda": 1 << 21}


def _listed(states: Tensor, kind: int | None) -> Tensor:
    return states != EMPTY if kind is None else states == kind


def _widths(counts: Sequence[Tensor]) -> list[int]:
    """The longest row of each table. Kernels load a first entry even from an empty row."""
    return [max(n, 1) for n in torch.stack([x.max() for x in counts]).tolist()]


class _Table:
    """The lists of one kind of block, for each row of queries or each column of keys."""

    indices: Tensor

    def __init__(
        self,
        kind: int | None,
        transposed: bool,
        shape: Sequence[int],
        device: torch.device,
    ) -> None:
        self.kind, self.transposed = kind, transposed
        self.length = shape[2 if transposed else 3]
        rows = shape[3 if transposed else 2]
        self.counts = torch.empty((*shape[:2], rows), dtype=torch.int32, device=device)

    def allocate(self, width: int) -> None:
        self.indices = self.counts.new_empty((*self.counts.shape, width))

    def count(self, place: Box, listed: Tensor) -> None:
        self.counts[place] = listed.sum(-1, dtype=torch.int32)

    def fill(self, place: Box, listed: Tensor) -> None:
        """Lists blocks as a stable sort would: the chosen ones, then the others."""
        width = self.indices.size(-1)
        others = ~listed[..., :width]
        if width < self.length:
            counts = self.counts[place][: listed.size(0), : listed.size(1), :, None]
            others &= others.cumsum(-1, dtype=torch.int32) <= width - counts
        # Each row now has exactly `width` entries.
        entries = torch.cat((listed, others), -1).flatten()
        columns = entries.nonzero_static(size=others.numel()).view(others.shape)
        if width < self.length:
            columns %= self.length + width
        self.indices[place] = columns.remainder_(self.length)

    def parts(
        self, box: Box, states: Tensor, planes: Sequence[int]
    ) -> Iterator[tuple[Box, Tensor]]:
        """The whole rows among ``states``, in chunks, with their place in the table."""
        if self.transposed:
            box, states = (*box[:2], box[3], box[2]), states.mT
        if states.size(-1) != self.length:
            return
        memory = lambda sizes: math.prod(sizes) * self.length * _BYTES_PER_ENTRY
        for chunk in chunks(
            states.shape[:3], memory, 2 * CHUNK_BYTES[states.device.type]
        ):
            place = [
                slice(b.start + c.start, b.start + c.stop) for b, c in zip(box, chunk)
            ]
            place[:2] = [p if n > 1 else slice(None) for p, n in zip(place, planes)]
            yield tuple(place), _listed(states[chunk].contiguous(), self.kind)


def _panels(shape: Sequence[int]) -> list[Box]:
    """Boxes among which every row lies whole in one, and so does every column."""
    b, h, rows, columns = shape
    by_row = chunks((b, h, rows), lambda n: math.prod(n) * columns, _PANEL_BLOCKS)
    panels = [(*box, slice(0, columns)) for box in by_row]
    if sizes_of(panels[0])[2] < rows:
        by_column = chunks(
            (b, h, columns), lambda n: math.prod(n) * rows, _PANEL_BLOCKS
        )
        panels += [(*box[:2], slice(0, rows), box[2]) for box in by_column]
    return panels


def _by_sorting(
    states: Tensor, kinds: Sequence[int | None], compact: bool
) -> tuple[list[Tensor], list[Tensor]]:
    """Sorts as many tables at once as have one shape: the time goes into launches."""
    listed = torch.stack([_listed(states, kind) for kind in kinds]).view(torch.uint8)
    sides = [listed, listed.mT]
    if listed.size(-1) == listed.size(-2):
        sides = [torch.cat(sides)]
    counts: list[Tensor] = []
    orders: list[Tensor] = []
    for side in map(Tensor.contiguous, sides):
        counts += torch.unbind_copy(side.sum(-1, dtype=torch.int32))
        orders += side.argsort(dim=-1, descending=True, stable=True).unbind()
    if compact:
        orders = [x[..., :width] for x, width in zip(orders, _widths(counts))]
    return counts, [
        x.to(torch.int32, memory_format=torch.contiguous_format) for x in orders
    ]


def _by_panels(
    classify: Callable[[Box], Tensor],
    shape: Sequence[int],
    planes: Sequence[int],
    device: torch.device,
    kinds: Sequence[int | None],
    compact: bool,
) -> tuple[list[Tensor], list[Tensor]]:
    tables = [
        _Table(kind, flip, shape, device) for flip in (False, True) for kind in kinds
    ]
    counts = [table.counts for table in tables]
    panels = _panels((*planes, *shape[2:]))
    only_panel = classify(panels[0]) if len(panels) == 1 else None

    def sweep(*steps: Callable[[_Table, Box, Tensor], None]) -> None:
        for box in panels:
            states = classify(box) if only_panel is None else only_panel
            for table in tables:
                for place, listed in table.parts(box, states, planes):
                    for step in steps:
                        step(table, place, listed)
            del states

    if compact:
        sweep(_Table.count)
        for table, width in zip(tables, _widths(counts)):
            table.allocate(width)
        sweep(_Table.fill)
    else:
        for table in tables:
            table.allocate(table.length)
        sweep(_Table.count, _Table.fill)
    return counts, [table.indices for table in tables]


def make_tables(
    classify: Callable[[Box], Tensor],
    shape: Sequence[int],
    planes: Sequence[int],
    device: torch.device,
    separate_full_blocks: bool,
    compact: bool,
) -> list[Tensor | None]:
    """The eight tensors of a BlockMask of ``shape`` blocks, in the constructor's order.

    ``planes`` is the number of batches and of heads to classify: 1 where all are alike.
    """
    kinds = (PARTIAL, FULL) if separate_full_blocks else (None,)
    if math.prod(shape) <= _MAX_BLOCKS_TO_SORT[device.type]:
        states = classify(tuple(slice(0, n) for n in (*planes, *shape[2:])))
        counts, indices = _by_sorting(states.expand(shape), kinds, compact)
    else:
        counts, indices = _by_panels(classify, shape, planes, device, kinds, compact)
    absent = () if separate_full_blocks else (None, None)
    return [x for pair in zip(counts, indices) for x in (*pair, *absent)]
