"""Cuts tensors along a sequence that is dealt out to ranks, joins them, and shifts them."""

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor._api import DTensor
from torch.distributed.tensor.placement_types import Replicate, Shard

from ._heads import all_to_all


class SplitSequence:
    """``units`` are those of each machine, and ``positions`` this one's tokens, with -1 for padding.

    Its GPUs hold equal stretches of those. On a 1-D mesh, a machine is one rank.
    """

    def __init__(
        self, mesh: DeviceMesh, length: int, units: Tensor, positions: Tensor
    ) -> None:
        self.mesh, self.length, self.machine_positions = mesh, length, positions
        self.gpus = mesh.size() // mesh.size(0)
        self.gpu = mesh.get_local_rank(1) if self.gpus > 1 else 0
        self.positions = positions.chunk(self.gpus)[self.gpu]
        self.unit = len(positions) // units.size(1)
        self.places = units.flatten().argsort().to(positions.device)

    def _check_shard(self, tensor: Tensor, dim: int) -> None:
        if tensor.size(dim) != self.positions.size(0):
            raise ValueError(
                f"The plan's shards have {self.positions.size(0)} tokens, but dim {dim} of the "
                f"tensor has {tensor.size(dim)}. Pass this rank's shard, and its dim."
            )

    def shard(self, tensor: Tensor, dim: int, fill: float) -> Tensor:
        positions = self.positions.to(tensor.device)
        shape = [1] * tensor.dim()
        shape[dim] = -1
        local = tensor.index_select(dim, positions.clamp(min=0))
        return local.masked_fill((positions < 0).view(shape), fill)

    def unshard(self, tensor: Tensor, dim: int) -> Tensor:
        self._check_shard(tensor, dim)
        dim %= tensor.dim()
        shards = DTensor.from_local(tensor, self.mesh, [Shard(dim)] * self.mesh.ndim)
        if self.mesh.ndim == 2:  # DTensor warns of two gathers in one step.
            shards = shards.redistribute(placements=[Shard(dim), Replicate()])
        whole = shards.full_tensor()
        units = whole.unflatten(dim, (-1, self.unit))
        ordered = units.index_select(dim, self.places.to(tensor.device))
        return ordered.flatten(dim, dim + 1).narrow(dim, 0, self.length)

    def _partners(self, positions: Tensor, offset: int) -> tuple[Tensor, Tensor]:
        """The tokens that have a token at ``offset``, and the rank that holds that."""
        others = positions.long() + offset
        has_other = (positions >= 0) & (others >= 0) & (others < self.length)
        tokens = has_other.nonzero()[:, 0]
        units_a_rank = len(self.positions) // self.unit
        return tokens, self.places[others[tokens] // self.unit] // units_a_rank

    def _by_machine(self, tokens: Tensor, ranks: Tensor) -> tuple[Tensor, list[int]]:
        """Positions ascend, so both ranks of a pair list their tokens in one order."""
        machines = ranks // self.gpus
        counts = machines.bincount(minlength=self.mesh.size(0)).tolist()
        return tokens[machines.argsort(stable=True)], counts

    def roll(self, tensor: Tensor, shift: int, dim: int, fill: float) -> Tensor:
        self._check_shard(tensor, dim)
        rows = held = tensor.movedim(dim, 0)
        if self.gpus > 1:
            # With its machine's tokens, a GPU serves its counterpart in each machine.
            sizes, machine = [len(rows)] * self.gpus, self.mesh.get_group(1).group_name
            held = all_to_all(torch.cat([rows] * self.gpus), sizes, sizes, machine)
        tokens, ranks = self._partners(self.machine_positions, shift)
        is_served = ranks % self.gpus == self.gpu
        sent, sent_sizes = self._by_machine(tokens[is_served], ranks[is_served])
        filled, filled_sizes = self._by_machine(*self._partners(self.positions, -shift))
        group = self.mesh.get_group(0).group_name
        received = all_to_all(
            held[sent.to(rows.device)], filled_sizes, sent_sizes, group
        )
        rolled = torch.full_like(rows, fill).index_put(
            (filled.to(rows.device),), received
        )
        return rolled.movedim(0, dim)
