"""Cuts work into pieces of bounded size."""

import itertools
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor


# A range of indices for each dimension, with a start and a stop.
Box = tuple[slice, ...]

# Little enough for a CPU's cache, and enough to hide a GPU's launch overhead.
CHUNK_BYTES = {"cpu": 16 << 20, "cuda": 128 << 20}


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def sizes_of(box: Box) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in box)


def chunks(
    sizes: Sequence[int], cost: Callable[[Sequence[int]], int], budget: int
) -> Iterator[Box]:
    """Covers ``sizes`` with boxes that cost at most ``budget``, as far as cuts help.

    Leading dimensions are cut first.
    """
    steps = list(sizes)
    while (current := cost(steps)) > budget:
        for dim, step in enumerate(steps):
            halved = [*steps[:dim], cdiv(step, 2), *steps[dim + 1 :]]
            if cost(halved) < 0.9 * current:
                steps = halved
                break
        else:
            break
    return itertools.product(
        *(
            [slice(start, min(start + step, size)) for start in range(0, size, step)]
            for size, step in zip(sizes, steps)
        )
    )


def in_chunks(
    compute: Callable[[Box], list[Tensor]],
    box: Box,
    cost: Callable[[Sequence[int]], int],
    budget: int,
    varies: Callable[[int, int], bool] = lambda output, dim: True,
) -> list[Tensor]:
    """``compute(box)``, put together from chunks.

    An output has size 1 in the dimensions along which it does not vary.
    """
    sizes = sizes_of(box)
    if cost(sizes) <= budget:
        return compute(box)
    outputs: list[Tensor] = []
    for chunk in chunks(sizes, cost, budget):
        shifted = tuple(
            slice(outer.start + inner.start, outer.start + inner.stop)
            for outer, inner in zip(box, chunk)
        )
        for k, piece in enumerate(compute(shifted)):
            if k == len(outputs):
                shape = [n if varies(k, dim) else 1 for dim, n in enumerate(sizes)]
                outputs.append(piece.new_empty((*shape, *piece.shape[len(box) :])))
            place = (p if varies(k, dim) else slice(1) for dim, p in enumerate(chunk))
            outputs[k][tuple(place)] = piece
    return outputs
