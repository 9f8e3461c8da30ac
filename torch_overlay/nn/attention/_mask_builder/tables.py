"""Turns the states of blocks into a BlockMask's counts and index tables."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention._mask_analysis.program import KEY, QUERY

from .chunks import Box, CHUNK_BYTES, chunks
from .classify import EMPTY, FULL, PARTIAL
from .panels import fit_at_once, Panel


_BYTES_PER_ENTRY = 16
# Sorting takes fewer operations, but more time and memory for each block.
_MAX_BLOCKS_TO_SORT = {"cpu": 1 << 10, "cuda": 1 << 21}


def _listed(states: Tensor, kind: int | None) -> Tensor:
    return states != EMPTY if kind is None else states == kind


def _widths(counts: Sequence[Tensor]) -> list[int]:
    """The longest row of each table. Kernels load a first entry even from an empty row."""
    return [max(n, 1) for n in torch.stack([x.max() for x in counts]).tolist()]


class Table:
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

    def count(self, place: Box, listed: Tensor, first: int) -> None:
        self.counts[place] = listed.sum(-1, dtype=torch.int32)

    def fill(self, place: Box, listed: Tensor, first: int) -> None:
        """Lists blocks as a stable sort would: the chosen ones, then the others.

        ``listed`` starts at block ``first``, and no block outside it is chosen.
        """
        width = self.indices.size(-1)
        counts = self.counts[place][: listed.size(0), : listed.size(1), :, None]
        if first >= width:  # The others are then 0, 1, 2 and so on.
            row = torch.arange(width, dtype=torch.int32, device=listed.device) - counts
            chosen = listed.nonzero()[:, -1].int() + first
            self.indices[place] = row.masked_scatter_(row < 0, chosen)
            return
        if first or listed.size(-1) < width:
            listed = F.pad(listed, (first, max(width - first - listed.size(-1), 0)))
        length, others = listed.size(-1), ~listed[..., :width]
        if width < length:
            others &= others.cumsum(-1, dtype=torch.int32) <= width - counts
        # Each row now has exactly `width` entries.
        entries = torch.cat((listed, others), -1).flatten()
        columns = entries.nonzero_static(size=others.numel()).view(others.shape)
        if width < length:
            columns %= length + width
        self.indices[place] = columns.remainder_(length)

    def parts(
        self, panel: Panel, states: Tensor, planes: Sequence[int]
    ) -> Iterator[tuple[Box, Tensor, int]]:
        """The panel's rows of this table, in chunks, as ``count`` and ``fill`` take them."""
        box = panel.box
        if (KEY if self.transposed else QUERY) not in panel.axes:
            return
        if self.transposed:
            box, states = (*box[:2], box[3], box[2]), states.mT
        memory = lambda sizes: math.prod(sizes) * self.length * _BYTES_PER_ENTRY
        for chunk in chunks(
            states.shape[:3], memory, 2 * CHUNK_BYTES[states.device.type]
        ):
            place = [
                slice(b.start + c.start, b.start + c.stop) for b, c in zip(box, chunk)
            ]
            place[:2] = [p if n > 1 else slice(None) for p, n in zip(place, planes)]
            listed = _listed(states[chunk].contiguous(), self.kind)
            yield tuple(place), listed, box[3].start


# Writes a panel's rows of each table: their counts, their indices, or both.
Write = Callable[[bool, bool], None]
ListPanel = Callable[[Sequence[Table], Panel, Tensor, Sequence[int]], Write]


def list_panel(
    tables: Sequence[Table], panel: Panel, states: Tensor, planes: Sequence[int]
) -> Write:
    def write(count: bool, fill: bool) -> None:
        for table in tables:
            for part in table.parts(panel, states, planes):
                if count:
                    table.count(*part)
                if fill:
                    table.fill(*part)

    return write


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
    panels: Sequence[Panel],
    device: torch.device,
    kinds: Sequence[int | None],
    compact: bool,
    lister: ListPanel,
) -> tuple[list[Tensor], list[Tensor]]:
    tables = [
        Table(kind, flip, shape, device) for flip in (False, True) for kind in kinds
    ]
    counts = [table.counts for table in tables]
    prepare = lambda panel: lister(tables, panel, classify(panel.box), planes)
    kept = list(map(prepare, panels)) if fit_at_once(panels) else []

    def sweep(count: bool, fill: bool) -> None:
        for i, panel in enumerate(panels):
            (kept[i] if kept else prepare(panel))(count, fill)

    if compact:
        sweep(count=True, fill=False)
    widths = _widths(counts) if compact else [table.length for table in tables]
    for table, width in zip(tables, widths):
        table.allocate(width)
    sweep(count=not compact, fill=True)
    return counts, [table.indices for table in tables]


def make_tables(
    classify: Callable[[Box], Tensor],
    shape: Sequence[int],
    planes: Sequence[int],
    panels: Sequence[Panel],
    device: torch.device,
    separate_full_blocks: bool,
    compact: bool,
    lister: ListPanel | None,
) -> list[Tensor | None]:
    """The eight tensors of a BlockMask of ``shape`` blocks, in the constructor's order.

    ``planes`` is the number of batches and of heads to classify: 1 where all are alike.
    """
    kinds = (PARTIAL, FULL) if separate_full_blocks else (None,)
    if lister is None and math.prod(shape) <= _MAX_BLOCKS_TO_SORT[device.type]:
        states = classify(tuple(slice(0, n) for n in (*planes, *shape[2:])))
        counts, indices = _by_sorting(states.expand(shape), kinds, compact)
    else:
        counts, indices = _by_panels(
            classify,
            shape,
            planes,
            panels,
            device,
            kinds,
            compact,
            lister or list_panel,
        )
    absent = () if separate_full_blocks else (None, None)
    return [x for pair in zip(counts, indices) for x in (*pair, *absent)]
