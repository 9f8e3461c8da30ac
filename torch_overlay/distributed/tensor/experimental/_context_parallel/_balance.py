"""Deals the units of a sequence to ranks: as many to each, with even work, in few pieces.

Every cut between ranks makes one of them fetch keys, so splits are tried from the coarsest on,
until one evens out the work. All arithmetic is on integers, so that every rank reaches the same result.
"""

import bisect
import heapq
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor


# How far the busiest rank may lie above the mean.
_TOLERANCE_PERCENT = 4
# What a finer split must take off the busiest rank, if none reach that.
_MIN_GAIN_PERCENT = 1


def loads_of(owners: Tensor, work: Tensor, world_size: int) -> Tensor:
    return work.new_zeros(world_size).index_add_(0, owners, work)


def _running_sum(work: Tensor) -> Tensor:
    return torch.cat([work.new_zeros(1), work.cumsum(0)])


def _chunk_counts(units_per_rank: int) -> Iterator[int]:
    count = 2
    while count < units_per_rank:
        count = min(count * 3 // 2, units_per_rank)
        yield count


def _deal(costs: list[int], is_long: list[bool], world_size: int) -> list[int]:
    """Gives the costliest chunk left to the least busy rank with room for one of its size."""
    room = [[is_long.count(kind) // world_size] * world_size for kind in (False, True)]
    ranks = [(0, rank) for rank in range(world_size)]
    owners = [0] * len(costs)
    for chunk in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        free, passed = room[is_long[chunk]], []
        while not free[ranks[0][1]]:
            passed.append(heapq.heappop(ranks))
        load, rank = ranks[0]
        heapq.heapreplace(ranks, (load + costs[chunk], rank))
        owners[chunk] = rank
        free[rank] -= 1
        for load, rank in passed:
            if room[False][rank] or room[True][rank]:
                heapq.heappush(ranks, (load, rank))
    return owners


def _swap(
    owners: Tensor, costs: Tensor, sizes: Tensor, world_size: int, target: int
) -> None:
    """Trades chunks of the busiest rank for cheaper ones."""
    loads = loads_of(owners, costs, world_size)
    for _ in range(world_size):
        peak, busiest = map(int, loads.max(0))
        if peak <= target:
            break
        own = (owners == busiest).nonzero()
        relief = (costs[own] - costs) * (sizes[own] == sizes)
        gains = relief.minimum(peak - loads[owners] - relief)
        gain, best = map(int, gains.flatten().max(0))
        if gain <= 0:
            break
        row, taken = divmod(best, len(costs))
        other = int(owners[taken])
        loads[busiest] -= relief[row, taken]
        loads[other] += relief[row, taken]
        owners[own[row]], owners[taken] = other, busiest


def _by_chunks(work: Tensor, world_size: int, count: int, target: int) -> Tensor:
    """``count`` chunks for each rank, whose sizes differ by at most one."""
    size, longer = divmod(len(work) // world_size, count)
    is_long = [chunk < longer * world_size for chunk in range(count * world_size)]
    sizes = work.new_tensor(is_long) + size
    totals, ends = _running_sum(work), sizes.cumsum(0)
    costs = totals[ends] - totals[ends - sizes]
    owners = work.new_tensor(_deal(costs.tolist(), is_long, world_size))
    _swap(owners, costs, sizes, world_size, target)
    return owners.repeat_interleave(sizes)


def _by_pairing(work: Tensor, world_size: int, target: int) -> Tensor:
    """Each rank takes a stretch of the heavy units, and fills up with one of the light units.

    Heavy units read many keys, and neighbours read much the same. So each rank takes as many
    in a row as ``target`` allows. This is head and tail, for any lengths of documents.
    """
    per_rank = len(work) // world_size
    is_heavy = work * len(work) > work.sum()
    heavy, light = is_heavy.nonzero()[:, 0].flip(0), (~is_heavy).nonzero()[:, 0]
    heavy_sums, light_sums = (_running_sum(work[x]).tolist() for x in (heavy, light))

    def work_up_to(rank: int, heavy_units: int) -> int:
        return heavy_sums[heavy_units] + light_sums[rank * per_rank - heavy_units]

    ends = [0]  # how many heavy units the ranks so far have taken
    for rank in range(world_size):
        fewest = max(ends[-1], (rank + 1) * per_rank - len(light))
        choices = range(fewest, min(ends[-1] + per_rank, len(heavy)) + 1)
        limit = work_up_to(rank, ends[-1]) + target
        fitting = bisect.bisect(choices, limit, key=partial(work_up_to, rank + 1))
        ends.append(choices[max(fitting - 1, 0)])
    counts, owners = work.new_tensor(ends).diff(), torch.empty_like(work)
    owners[heavy] = torch.repeat_interleave(counts)
    owners[light] = torch.repeat_interleave(per_rank - counts)
    return owners


def _finer_splits(work: Tensor, world_size: int, target: int) -> Iterator[Tensor]:
    per_rank = len(work) // world_size
    if per_rank > 1:
        yield _by_chunks(work, world_size, 2, target)
        yield _by_pairing(work, world_size, target)
        for count in _chunk_counts(per_rank):
            yield _by_chunks(work, world_size, count, target)


def assign_units(work: Tensor, world_size: int, balance: bool) -> Tensor:
    """The rank of each unit. Their number is a multiple of ``world_size``."""
    best = torch.arange(len(work), device=work.device) // (len(work) // world_size)
    best_peak = int(loads_of(best, work, world_size).max())
    tolerated = int(work.sum()) * (100 + _TOLERANCE_PERCENT) // (100 * world_size)
    target = max(tolerated, -(-int(work.sum()) // world_size), int(work.max()))
    if not balance or best_peak <= target:
        return best
    for owners in _finer_splits(work, world_size, target):
        peak = int(loads_of(owners, work, world_size).max())
        if peak <= target:
            return owners
        if peak * 100 < best_peak * (100 - _MIN_GAIN_PERCENT):
            best, best_peak = owners, peak
    return best
