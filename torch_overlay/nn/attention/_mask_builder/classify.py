"""Finds out which blocks of a mask are empty, partial and full.

Whatever reads only queries or only keys, such as ``document[b, q_idx]``, is computed
exactly, once for each token. The rest of the function is then applied to

1. the ranges of those values over groups of blocks,
2. their ranges over single blocks, in the groups that are still undecided,
3. a few pairs of tokens from each undecided block: two that differ make it partial,
4. single rows, then single columns, of the blocks that are still undecided,
5. all pairs of tokens in the blocks that remain.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention._mask_analysis import intervals
from torch.nn.attention._mask_analysis.intervals import Interval
from torch.nn.attention._mask_analysis.program import KEY, LIMITS, Node, Program, QUERY

from .chunks import Box, cdiv, CHUNK_BYTES, chunks, in_chunks, sizes_of


# A state is "all pairs" plus "some pair". Bounds that decide nothing also give PARTIAL.
EMPTY, PARTIAL, FULL = range(3)

_GROUP = 16  # Blocks along each side of a group.
# The sampled tokens of a block of 128: its corners, and many different distances.
_SAMPLE = (0, 1, 3, 7, 20, 44, 96, 127)
# Below this, evaluating the undecided blocks is quicker than sampling them first.
_MIN_PAIRS_TO_SAMPLE = {"cpu": 0, "cuda": 1 << 24}
_BOX_BYTES = 128 << 20  # For the values of each token and the bounds of each group.
_BYTES_PER_BLOCK = 64  # For a block's coordinates and a rule's temporaries.
_PAIRS_PER_CALL = 1 << 22  # For a function whose use of memory is unknown.


@dataclasses.dataclass(frozen=True)
class Grid:
    """Each tuple has an entry for batches, heads, queries and keys."""

    lengths: tuple[int, ...]
    block: tuple[int, ...]
    device: torch.device

    @functools.cached_property
    def tile(self) -> tuple[int, ...]:
        """A block, without the part that no block has tokens for."""
        return tuple(map(min, self.block, self.lengths))

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(cdiv, self.lengths, self.block))

    def tokens(self, blocks: Box) -> Box:
        return tuple(slice(b.start * n, b.stop * n) for b, n in zip(blocks, self.tile))

    def token_counts(self, blocks: Sequence[int]) -> list[int]:
        return [count * n for count, n in zip(blocks, self.tile)]

    def indices(
        self, program: Program, tokens: Box, made: dict[Any, Tensor] | None = None
    ) -> list[Tensor]:
        """The program's arguments. The last token stands in for those past the end.

        Axes and calls share the ranges in ``made``.
        """
        made = {} if made is None else made
        values = []
        for node in program.sources:
            (axis,) = node.axes
            start, stop = tokens[axis].start, tokens[axis].stop
            end = min(stop, self.lengths[axis])
            if (index := made.get((start, stop, end))) is None:
                index = torch.arange(start, stop, device=self.device)
                made[start, stop, end] = index
                if stop > end:
                    index.clamp_(max=end - 1)
            values.append(index.view([-1 if dim == axis else 1 for dim in range(4)]))
        return values


def _runs(value: Tensor, rows: int, columns: int) -> Tensor:
    """Splits the query and key dimensions, so that 3 and 5 run over one block."""
    b, h, q, kv = value.shape
    return value.reshape(b, h, cdiv(q, rows), min(q, rows), -1, min(kv, columns))


def extremes(value: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    # aminmax saves a launch, but is the slower way through many elements.
    if value.is_cuda and value.numel() <= 1 << 20:
        return value.aminmax(dim=dim)
    return value.amin(dim), value.amax(dim)


def _merge(bounds: Interval, rows: int, columns: int) -> Interval:
    """Bounds over runs of ``rows`` by ``columns`` entries."""
    runs = bounds.map(lambda end: _runs(end, rows, columns))
    return Interval(runs.lo.amin((3, 5)), runs.hi.amax((3, 5)), runs.known_extent)


def _groups(blocks: Sequence[int]) -> tuple[int, ...]:
    return (*blocks[:2], *[cdiv(n, _GROUP) for n in blocks[2:]])


def _sample(size: int) -> list[int]:
    return [x if x < min(size, 8) else x * (size - 1) // _SAMPLE[-1] for x in _SAMPLE]


def _gather(value: Tensor, coordinates: Sequence[Tensor]) -> Tensor:
    varying = [c for c, n in zip(coordinates, value.shape) if n > 1]
    if not varying:
        return value
    if len(varying) == 1 and value.dim() == 4 and value.dtype in LIMITS:
        return value.take(varying[0])
    return value[tuple(c if n > 1 else 0 for c, n in zip(coordinates, value.shape))]


def _coordinates(
    blocks: Tensor, size: Sequence[int], offsets: Sequence[Tensor]
) -> list[Tensor]:
    """Indices that lay out a tile for each row of ``blocks`` along dimension 0."""
    b, h, row, column = blocks.view(-1, 4, 1, 1, 1).unbind(1)
    rows = offsets[0].view(-1, 1).add(row, alpha=size[0])
    return [b, h, rows, offsets[1].add(column, alpha=size[1])]


def by_calling(mask_mod: Callable[..., Tensor], grid: Grid, box: Box) -> Tensor:
    """Calls a function that could not be traced, chunk by chunk."""
    from torch.nn.attention.flex_attention import (
        _convert_mask_to_block_mask,
        create_mask,
    )

    def states(blocks: Box) -> list[Tensor]:
        tokens = grid.tokens(blocks)
        b0, h0, q0, kv0 = (part.start for part in tokens)
        sizes = [
            min(part.stop, n) - part.start for part, n in zip(tokens, grid.lengths)
        ]
        shifted = lambda b, h, q, kv: mask_mod(b + b0, h + h0, q + q0, kv + kv0)
        mask = create_mask(shifted, *sizes, grid.device)
        partial, full = _convert_mask_to_block_mask(mask, *grid.tile[2:], True)
        return [(PARTIAL * partial + FULL * full).view(torch.uint8)]

    pairs = lambda blocks: math.prod(grid.token_counts(blocks))
    return in_chunks(states, box, pairs, _PAIRS_PER_CALL)[0]


def by_evaluating(program: Program, grid: Grid, box: Box) -> Tensor:
    """Evaluates every pair, which takes few operations and no wait for the device."""

    def states(blocks: Box) -> list[Tensor]:
        (allowed,) = program.run(grid.indices(program, grid.tokens(blocks)))
        runs = _runs(allowed.view(torch.uint8), *grid.tile[2:])
        return [runs.amin(3).amin(-1) + runs.amax(3).amax(-1)]

    memory = lambda blocks: program.memory(grid.token_counts(blocks))
    (result,) = in_chunks(states, box, memory, 2 * CHUNK_BYTES[grid.device.type])
    return result.expand(sizes_of(box)).contiguous()


class _Sources(NamedTuple):
    """The values that the part of a function that reads pairs starts from."""

    values: list[Tensor]  # For each token.
    bounds: list[Interval | None]  # For each block.


class ByBounding:
    """Evaluates only the pairs that interval arithmetic leaves in doubt."""

    def __init__(self, output: Node, grid: Grid) -> None:
        self.grid = grid
        # A mask of few blocks holds little else, and its time goes into launches.
        few_blocks = math.prod(grid.shape) <= 1 << 16
        self.budget = CHUNK_BYTES[grid.device.type] * (2 if few_blocks else 1)
        self.pairs = Program([output], self._is_source)
        self.sides = self._side_programs(self.pairs.sources)

    def _side_programs(self, nodes: Sequence[Node]) -> list[Program]:
        sides = (
            [x for x in nodes if (KEY in x.axes) == keys] for keys in (False, True)
        )
        return [Program(side) for side in sides if side]

    @staticmethod
    def _is_source(node: Node) -> bool:
        return not node.reads_pairs and node.op != "constant"

    def __call__(self, box: Box) -> Tensor:
        return in_chunks(self._classify, box, self._box_memory, _BOX_BYTES)[0]

    def estimate(self, box: Box) -> Tensor:
        """The states as far as bounds tell: PARTIAL stands for any."""

        def decide(chunk: Box) -> list[Tensor]:
            return [self._decide(self._sources(chunk).bounds, sizes_of(chunk))]

        memory = lambda n: self._box_memory(n) + self._bound_memory(math.prod(n))
        return in_chunks(decide, box, memory, _BOX_BYTES)[0]

    def _box_memory(self, blocks: Sequence[int]) -> int:
        groups = math.prod(_groups(blocks))
        return self._bound_memory(groups) + self._source_memory(blocks)

    def _source_memory(self, blocks: Sequence[int]) -> int:
        tokens = self.grid.token_counts(blocks)
        return sum(
            node.nbytes * math.prod([sizes[axis] for axis in node.axes])
            for node in self.pairs.sources
            for sizes in (tokens, blocks, blocks)  # The values and their two bounds.
        )

    def _bound_memory(self, blocks: int) -> int:
        return blocks * (2 * self.pairs.memory((1, 1, 1, 1)) + _BYTES_PER_BLOCK)

    def _batches(self, cells: Tensor, size: Sequence[int]) -> Sequence[Tensor]:
        """As many cells at a time as can be bounded in ``size`` parts each."""
        step = max(1, self.budget // self._bound_memory(math.prod(size)))
        return cells.split(step) if len(cells) else ()

    def _classify(self, box: Box) -> list[Tensor]:
        sizes = sizes_of(box)
        if self._bound_memory(math.prod(sizes)) > self.budget:
            return [self._classify_groups(box)]
        sources = self._sources(box)
        return [self._settle(self._decide(sources.bounds, sizes), sources)]

    def _classify_groups(self, box: Box) -> Tensor:
        sizes = sizes_of(box)
        groups = _groups(sizes)
        rows, columns = group = [cdiv(n, g) for n, g in zip(sizes[2:], groups[2:])]
        padded = [
            slice(part.start, part.start + count * n)
            for part, count, n in zip(box[2:], groups[2:], group)
        ]
        sources = self._sources((*box[:2], *padded))
        coarse = self._decide([x and _merge(x, *group) for x in sources.bounds], groups)

        states = coarse[:, :, :, None, :, None].repeat(1, 1, 1, rows, 1, columns)
        offsets = [torch.arange(n, device=self.grid.device) for n in group]
        for part in self._batches((coarse == PARTIAL).nonzero(), group):
            place = _coordinates(part, group, offsets)
            fine = self._settle(self._decide_at(sources.bounds, place), sources, place)
            b, h, row, column = part.unbind(1)
            states[b, h, row, :, column] = fine[:, 0]
        return states.flatten(4).flatten(2, 3)[:, :, : sizes[2], : sizes[3]]

    def _sources(self, box: Box) -> _Sources:
        computed, nodes = self._run_sides(self.grid.tokens(box)), self.pairs.sources
        values = [computed[node] for node in nodes]
        return _Sources(values, list(map(self._block_bounds, nodes, values)))

    def _run_sides(self, tokens: Box) -> dict[Node, Tensor]:
        computed: dict[Node, Tensor] = {}
        made: dict[Any, Tensor] = {}
        for side in self.sides:
            computed.update(zip(side.outputs, self._run_side(side, tokens, made)))
        return computed

    def _run_side(
        self, side: Program, tokens: Box, made: dict[Any, Tensor]
    ) -> list[Tensor]:
        def run(chunk: Box) -> list[Tensor]:
            shared = made if chunk is tokens else None  # Chunks must free theirs.
            return side.run(self.grid.indices(side, chunk, shared))

        varies = lambda output, axis: axis in side.outputs[output].axes
        return in_chunks(run, tokens, side.memory, self.budget, varies)

    def _block_extremes(self, node: Node, value: Tensor) -> tuple[Tensor, Tensor]:
        lo = hi = value
        for axis in node.axes & {QUERY, KEY}:
            size = min(self.grid.tile[axis], value.size(axis))
            runs = value.unflatten(axis, (-1, size))
            if node.op == "index":  # It rises, so views will do.
                lo, hi = runs.select(axis + 1, 0), runs.select(axis + 1, -1)
            else:
                lo, hi = extremes(runs, axis + 1)
        return lo, hi

    def _block_bounds(self, node: Node, value: Tensor) -> Interval | None:
        if not intervals.can_bound(node):
            return None
        extent = intervals.extent_of(node, self.grid.lengths)
        return intervals.if_finite(Interval(*self._block_extremes(node, value), extent))

    def _decide(self, bounds: Sequence[Any], shape: Sequence[int]) -> Tensor:
        step = functools.partial(intervals.bound, self.grid.device)
        (allowed,) = self.pairs.run(bounds, step)
        states = allowed.lo.view(torch.uint8) + allowed.hi.view(torch.uint8)
        return states.expand(shape).contiguous()

    def _decide_at(self, bounds: Sequence[Any], place: Sequence[Tensor]) -> Tensor:
        gather = functools.partial(_gather, coordinates=place)
        shape = (len(place[0]), 1, place[QUERY].size(QUERY), place[KEY].size(KEY))
        return self._decide([x and x.map(gather) for x in bounds], shape)

    def _settle(
        self, states: Tensor, sources: _Sources, place: Sequence[Tensor] = ()
    ) -> Tensor:
        """Makes undecided states exact. ``place`` gives their blocks, if gathered."""
        found = blocks = (states == PARTIAL).nonzero()
        if place and len(found):
            where = found.unbind(1)
            blocks = torch.stack([c.expand(states.shape)[where] for c in place], 1)

        tile = self.grid.tile[2:]
        area = math.prod(tile)
        many = len(found) * area > _MIN_PAIRS_TO_SAMPLE[self.grid.device.type]
        if many and area > 4 * len(_SAMPLE) ** 2:
            sample = torch.tensor([_sample(n) for n in tile], device="cpu")
            sample = sample.to(self.grid.device, non_blocking=True)
            sampled = self._evaluate(sources, blocks, sample)
            rest = (sampled != PARTIAL).nonzero().squeeze(1)
            if not len(rest):
                return states
            found, blocks = found[rest], blocks[rest]
            for axis in (QUERY, KEY):
                if self.pairs.memory_in_tiles((len(found), *tile)) > 4 * self.budget:
                    decided = self._decide_lines(sources, blocks, axis)
                    states[found.unbind(1)] = decided
                    rest = (decided == PARTIAL).nonzero().squeeze(1)
                    found, blocks = found[rest], blocks[rest]
        if len(found):
            offsets = [torch.arange(n, device=self.grid.device) for n in tile]
            states[found.unbind(1)] = self._evaluate(sources, blocks, offsets)
        return states

    def _decide_lines(self, sources: _Sources, blocks: Tensor, axis: int) -> Tensor:
        """Bounds each token on ``axis`` by itself, against the range of the other axis.

        This decides a block whose range is wide because a value jumps inside it.
        """
        size = [self.grid.tile[dim] if dim == axis else 1 for dim in (QUERY, KEY)]
        offsets = [torch.arange(n, device=self.grid.device) for n in size]
        bounds = [
            Interval(value, value, x.known_extent) if x and axis in node.axes else x
            for node, value, x in zip(self.pairs.sources, *sources)
        ]
        states = []
        for part in self._batches(blocks, size):
            place = _coordinates(part, size, offsets)
            least, most = extremes(self._decide_at(bounds, place).flatten(1), 1)
            states.append(least.where(least == most, PARTIAL))
        return torch.cat(states)

    def _evaluate(
        self, sources: _Sources, blocks: Tensor, offsets: Sequence[Tensor]
    ) -> Tensor:
        """The state of each block, going by its tokens at the given offsets."""
        rows, columns = offsets
        sizes = (len(blocks), len(rows), len(columns))
        memory = lambda n: self.pairs.memory_in_tiles(n) + 8 * n[0] * (n[1] + n[2])
        states: list[Tensor] = []
        for part, r, c in chunks(sizes, memory, self.budget):
            piece = (rows[r], columns[c])
            place = _coordinates(blocks[part], self.grid.tile[2:], piece)
            (allowed,) = self.pairs.run([_gather(x, place) for x in sources.values])
            allowed = allowed.view(torch.uint8).flatten(1).expand(len(place[0]), -1)
            state = torch.add(*extremes(allowed, 1))
            # A very large block comes in several pieces.
            if r.start or c.start:
                state = state.where(state == states.pop(), PARTIAL)
            states.append(state)
        return torch.cat(states) if len(states) > 1 else states[0]
