"""Deals out heads: to the ranks of a machine, and to the calls whose keys travel in turn."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


_c10d = torch.ops._c10d_functional


class Span(NamedTuple):
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


def query_spans(heads: int, ranks: int) -> list[Span]:
    """Each rank's query heads. One that would get none repeats the next rank's."""
    starts = [rank * heads // ranks for rank in range(ranks + 1)]
    return [Span(a, max(b, a + 1)) for a, b in itertools.pairwise(starts)]


def key_span(queries: Span, group: int) -> Span:
    """The key heads that these query heads read, where ``group`` of them share one."""
    return Span(queries.start // group, (queries.stop - 1) // group + 1)


def calls_of(queries: Span, group: int, parts: int) -> list[Span]:
    """Spans that each lie within one key head or are whole ones, the latter in ``parts``."""
    first, last = -(-queries.start // group), queries.stop // group
    cuts = [queries.start, queries.stop]
    if first <= last:
        cuts += [
            (first + (last - first) * k // parts) * group for k in range(parts + 1)
        ]
    return [Span(a, b) for a, b in itertools.pairwise(sorted(cuts)) if a < b]


def all_to_all(x: Tensor, received: list[int], sent: list[int], group: str) -> Tensor:
    pending = _c10d.all_to_all_single(x.contiguous(), received, sent, group)
    return _c10d.wait_tensor(pending)


def tokens_for_heads(x: Tensor, spans: Sequence[Span], group: str, rank: int) -> Tensor:
    """From all heads of this rank's tokens to its span of heads of all ranks' tokens."""
    sizes, by_head = [span.size for span in spans], x.transpose(0, 1)
    if sum(sizes) > x.size(1):
        by_head = torch.cat([by_head[span.start : span.stop] for span in spans])
    received = all_to_all(by_head, [sizes[rank]] * len(spans), sizes, group)
    return received.unflatten(0, (len(spans), -1)).transpose(0, 2).flatten(2, 3)


def heads_for_tokens(x: Tensor, spans: Sequence[Span], group: str, rank: int) -> Tensor:
    """The way back. Of ranks that computed the same head, the last one's result counts."""
    sizes = [span.size for span in spans]
    by_rank = x.unflatten(2, (len(spans), -1)).transpose(0, 2).flatten(0, 1)
    received = all_to_all(by_rank, sizes, [sizes[rank]] * len(spans), group)
    if sum(sizes) > spans[-1].stop:
        results = dict(zip([span.start for span in spans], received.split(sizes)))
        received = torch.cat(list(results.values()))
    return received.transpose(0, 1)
