"""The ranks of a root DeviceMesh, as one immutable value that all of its meshes share."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, total_ordering
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes


# (size, stride) pairs, outermost first.
_Dims = tuple[tuple[int, int], ...]


def _spread(starts: Iterable[int], dims: _Dims) -> list[int]:
    values = list(starts)
    for size, stride in dims:
        steps = [index * stride for index in range(size)]
        values = [value + step for value in values for step in steps]
    return values


def _fit_dims(ranks: list[int]) -> _Dims:
    """The fewest dims that spread ``ranks[0]`` to ``ranks``, or () if there are none."""
    dims: _Dims = ()
    outer = ranks
    while len(outer) > 1:
        stride, size = outer[1] - outer[0], 2
        while size < len(outer) and outer[size] - outer[size - 1] == stride:
            size += 1
        if len(outer) % size:
            return ()
        dims = ((size, stride), *dims)
        outer = outer[::size]

    # Finding a rank by division needs each stride to clear all the smaller ones.
    span = 0
    for size, stride in sorted(dims, key=lambda dim: abs(dim[1])):
        if abs(stride) <= span:
            return ()
        span += (size - 1) * abs(stride)
    return dims if _spread(outer, dims) == ranks else ()


def _dims_of(axes: Iterable[Any]) -> _Dims:
    """The dims of a mesh's layout, or of a list of its axes."""
    return tuple(dim for axis in axes for dim in axis.sizes_and_strides if dim[0] != 1)


def _split_position(position: int, dims: _Dims) -> tuple[int, int]:
    """Where the mesh over ``dims`` that holds ``position`` starts, and the index in it."""
    indices = {}
    for size, stride in sorted(dims, key=lambda dim: -dim[1]):
        indices[stride] = position // stride % size
        position -= indices[stride] * stride
    index = 0
    for size, stride in dims:
        index = index * size + indices[stride]
    return position, index


@total_ordering
class _RankMap(Sequence[int]):
    """Maps a position in the flattened root mesh to a global rank. Acts as a tuple.

    Regular ranks (a range, or any strided view of one) are kept as their first rank and
    their dims, and others as a tuple. The constructor takes that form, which is unique
    only if it comes from :meth:`arange` or :meth:`of`.
    """

    def __init__(self, ranks: tuple[int, ...], dims: _Dims) -> None:
        self._ranks = ranks
        self._dims = dims
        self._length = len(ranks) * math.prod(size for size, _ in dims)
        self._positions: dict[int, int | None] = {}
        # Stands for the ranks in comparisons and cache keys, in every process.
        self.digest = hashlib.blake2b(
            repr((ranks, dims)).encode(), digest_size=16
        ).hexdigest()

    @classmethod
    def arange(cls, length: int) -> "_RankMap":
        return cls((0,), ((length, 1),)) if length > 1 else cls.of(range(length))

    @classmethod
    def of(cls, ranks: Iterable[int] | torch.Tensor) -> "_RankMap":
        if isinstance(ranks, cls):
            return ranks
        values = ranks.tolist() if isinstance(ranks, torch.Tensor) else list(ranks)
        dims = _fit_dims(values)
        return cls(tuple(values[:1] if dims else values), dims)

    def position_of(self, rank: int) -> int | None:
        if rank not in self._positions:
            self._positions[rank] = self._search(rank)
        return self._positions[rank]

    def _search(self, rank: int) -> int | None:
        if not self._dims:
            count = self._ranks.count(rank)
            if count > 1:
                raise AssertionError(
                    f"A mesh may hold each rank once, but rank {rank} appears {count} times"
                )
            return self._ranks.index(rank) if count else None

        rest, position, indices = rank - self._bounds[0], 0, {}
        for size, stride in sorted(self._dims, key=lambda dim: -abs(dim[1])):
            index, rest = divmod(rest, abs(stride))
            if not 0 <= index < size:
                return None
            indices[stride] = index if stride > 0 else size - 1 - index
        for size, stride in self._dims:
            position = position * size + indices[stride]
        return None if rest else position

    @cached_property
    def _bounds(self) -> tuple[int, int]:
        spans = [(size - 1) * stride for size, stride in self._dims]
        return (
            min(self._ranks) + sum(span for span in spans if span < 0),
            max(self._ranks) + sum(span for span in spans if span > 0),
        )

    @cached_property
    def _is_distinct(self) -> bool:
        return len(set(self._ranks)) == len(self._ranks)

    def fits_world(self, world_size: int) -> bool:
        """Whether the ranks are distinct, and all exist in a world of this size."""
        lowest, highest = self._bounds
        return self._is_distinct and lowest >= 0 and highest < world_size

    def start_of(self, dims: _Dims, rank: int) -> int | None:
        """Where, of all the meshes over ``dims``, the one that holds ``rank`` starts."""
        position = self.position_of(rank)
        if position is None:
            return None
        start, _ = _split_position(position, dims)
        last = start + sum((size - 1) * stride for size, stride in dims)
        return start if last < self._length else None

    def own_group(self, dims: _Dims, rank: int) -> tuple[int, list[list[int]], int]:
        """Of all groups over ``dims``: how many precede, which hold, how many follow ``rank``."""
        count = self._length // math.prod(size for size, _ in dims)
        start = self.start_of(dims, rank)
        if start is None:
            return count, [], 0
        before = start
        for size, stride in sorted(dims, key=lambda dim: -dim[1]):
            before = before // (size * stride) * stride + before % stride
        return before, self.take(start, dims, (1, -1)).tolist(), count - before - 1

    def coordinate_of(
        self, start: int, dims: _Dims, shape: tuple[int, ...], rank: int
    ) -> tuple[int, ...] | None:
        """The coordinate of ``rank`` in ``self.take(start, dims, shape)``."""
        position = self.position_of(rank)
        if position is None:
            return None
        own_start, index = _split_position(position, dims)
        if own_start != start:
            return None
        return tuple(
            index // math.prod(shape[axis + 1 :]) % size
            for axis, size in enumerate(shape)
        )

    def ascends(self, dims: _Dims) -> bool:
        """Whether the first mesh over ``dims`` lists its ranks in ascending order."""
        if len(self._dims) == 1 and self._dims[0][1] > 0:
            strides = [stride for _, stride in dims]
            return strides == sorted(strides, reverse=True)
        ranks = self.take(0, dims, (-1,)).tolist()
        return ranks == sorted(ranks)

    def take(self, start: int, dims: _Dims, shape: tuple[int, ...]) -> torch.Tensor:
        """The ranks at ``dims`` from ``start``, in a new tensor that is real in any mode."""
        with _disable_current_modes():
            positions = torch.tensor(start, device="cpu", dtype=torch.int)
            for size, stride in dims:
                steps = torch.arange(size, device="cpu", dtype=torch.int) * stride
                positions = positions.unsqueeze(-1) + steps
            positions = positions.flatten()
            ranks = self._at(positions) if self._dims else self._table[positions]
            return ranks.view(shape)

    def to_tensor(self) -> torch.Tensor:
        return self.take(0, ((self._length, 1),), (self._length,))

    @cached_property
    def _table(self) -> torch.Tensor:
        return torch.tensor(self._ranks, device="cpu", dtype=torch.int)

    def _at(self, position: Any) -> Any:
        """The regular rank at an integer position, or at each of a tensor of them."""
        rank = self._ranks[0]
        for size, stride in self._dims[:0:-1]:
            rank = rank + position % size * stride
            position = position // size
        return rank + position * self._dims[0][1]

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        if not self._dims:
            return self._ranks[index]
        selected = range(self._length)[index]
        if isinstance(selected, range):
            return tuple(self._at(position) for position in selected)
        return self._at(selected)

    def __iter__(self) -> Iterator[int]:
        return iter(_spread(self._ranks, self._dims))

    def __eq__(self, other: object) -> bool:
        if isinstance(other, _RankMap):
            return self.digest == other.digest
        if isinstance(other, tuple):
            return len(other) == self._length and tuple(self) == other
        return NotImplemented

    def __lt__(self, other: object) -> bool:
        if isinstance(other, (_RankMap, tuple)):
            return tuple(self) < tuple(other)
        return NotImplemented

    @cached_property
    def _hash(self) -> int:
        # An equal tuple must hash alike. That takes a walk, so meshes hash the digest.
        return hash(tuple(self))

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"_RankMap({self._ranks}, {self._dims})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _RankMap, (self._ranks, self._dims)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_RankMap":
        return self
