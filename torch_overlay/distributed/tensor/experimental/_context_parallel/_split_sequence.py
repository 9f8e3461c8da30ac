"""Cuts tensors along a sequence that is dealt out to ranks, joins them, and shifts them."""

import torch
import torch.distributed._functional_collectives as funcol
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor._api import DTensor
from torch.distributed.tensor.placement_types import Shard


class SplitSequence:
    """``units`` are those of each rank, and ``positions`` this rank's tokens, with -1 for padding."""

    def __init__(
        self, mesh: DeviceMesh, length: int, units: Tensor, positions: Tensor
    ) -> None:
        self.mesh, self.length, self.positions = mesh, length, positions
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
        whole = DTensor.from_local(tensor, self.mesh, [Shard(dim)]).full_tensor()
        units = whole.unflatten(dim, (-1, self.unit))
        ordered = units.index_select(dim, self.places.to(tensor.device))
        return ordered.flatten(dim, dim + 1).narrow(dim, 0, self.length)

    def _partners(self, offset: int) -> tuple[Tensor, list[int]]:
        """This rank's tokens that have a token at ``offset``, by its rank, and their counts.

        A shard's positions ascend, so both ranks of a pair list their tokens in one order.
        """
        others = self.positions.long() + offset
        has_other = (self.positions >= 0) & (others >= 0) & (others < self.length)
        tokens = has_other.nonzero()[:, 0]
        units_a_rank = len(self.positions) // self.unit
        ranks = self.places[others[tokens] // self.unit] // units_a_rank
        counts = ranks.bincount(minlength=self.mesh.size()).tolist()
        return tokens[ranks.argsort(stable=True)], counts

    def roll(self, tensor: Tensor, shift: int, dim: int, fill: float) -> Tensor:
        self._check_shard(tensor, dim)
        (sent, sent_sizes), (filled, filled_sizes) = map(
            self._partners, (shift, -shift)
        )
        rows = tensor.movedim(dim, 0)
        is_learned = torch.is_grad_enabled() and tensor.requires_grad
        exchange = (
            funcol.all_to_all_single_autograd
            if is_learned
            else funcol.all_to_all_single
        )
        received = exchange(
            rows[sent.to(rows.device)].contiguous(),
            filled_sizes,
            sent_sizes,
            self.mesh.get_group(),
        )
        rolled = torch.full_like(rows, fill).index_put(
            (filled.to(rows.device),), funcol.wait_tensor(received)
        )
        return rolled.movedim(0, dim)
