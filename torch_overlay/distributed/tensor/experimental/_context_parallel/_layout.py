"""Which rank holds and which needs each part of a sequence. It is the same on every rank.

The sequence is padded to as many *units* for each rank. A unit is the fewest tokens that are
whole blocks both of queries and of keys. Keys of another length are dealt out in order.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ._balance import assign_units, loads_of
from ._block_runs import covered, Runs


class Layout:
    """Each rank gets a multiple of ``multiple`` units. On a 2-D mesh, a rank here is a machine.

    Attributes:
        units: ``(ranks, units a rank)``, the units that each rank holds, ascending.
        key_units: the same for the keys.
        needs: ``(ranks, ranks, key units a rank)``, whether a rank reads a unit of another.
        work: ``(ranks,)``, the blocks that each rank computes.
    """

    def __init__(
        self,
        runs: Sequence[Runs],
        lengths: tuple[int, int],
        block_size: tuple[int, int],
        world_size: int,
        balance: bool,
        multiple: int = 1,
    ) -> None:
        self.lengths, self.block_size = lengths, block_size
        self.unit = math.lcm(*block_size)
        step = world_size * multiple
        count, key_count = (-(-n // (self.unit * step)) * step for n in lengths)
        rows, columns = (self.unit // size for size in block_size)
        _, row, start, stop = map(torch.cat, zip(*runs))
        reader = row // rows

        work = row.new_zeros(count).index_add_(0, reader, stop - start)
        owners = assign_units(work, world_size, balance)
        self.work = loads_of(owners, work, world_size)
        self.units = owners.argsort(stable=True).view(world_size, -1)
        in_order = torch.arange(key_count, device=row.device).view(world_size, -1)
        self.key_units = self.units if lengths[0] == lengths[1] else in_order
        reads = covered(
            owners[reader], start // columns, -(-stop // columns), world_size, key_count
        )
        self.needs = reads[:, self.key_units]
        self.needs.diagonal().zero_()

    def held(self, rank: int) -> Tensor:
        """The units whose keys a rank attends to: its own, then those that it receives."""
        return torch.cat([self.key_units[rank], self.key_units[self.needs[rank]]])

    def expand(self, units: Tensor, size: int) -> Tensor:
        """The indices of the pieces of ``size`` tokens that make up ``units``."""
        pieces = self.unit // size
        offsets = torch.arange(pieces, dtype=units.dtype, device=units.device)
        return (units[:, None] * pieces + offsets).flatten()

    def positions(self, units: Tensor, end: int, length: int) -> Tensor:
        """The global position of each token, with -1 from ``end`` on, filled up to ``length``."""
        tokens = self.expand(units.int(), 1)
        tokens.masked_fill_(tokens >= end, -1)
        return torch.nn.functional.pad(tokens, (0, length - len(tokens)), value=-1)
