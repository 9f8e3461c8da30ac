from typing import Literal

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor._api import DTensor
from torch.distributed.tensor.placement_types import Shard
from torch.nn.attention._captures import split_captures
from torch.nn.attention._sequence_shards import is_shard
from torch.nn.attention._traced_mod import reads_argument
from torch.nn.attention.flex_attention import _sliced_mask_mod_error, BlockMask

from ._agreement import agreement
from ._block_runs import read_runs
from ._exchange import attach_exchange, Collective
from ._layout import Layout
from ._local_mask import local_mask
from ._report import ContextParallelReport


# From this share of the other ranks' keys on, picking them out saves too little.
_ALL_GATHER_PERCENT = 90


def _check_mask(block_mask: BlockMask) -> None:
    if not isinstance(block_mask, BlockMask):
        raise TypeError(
            f"ContextParallelPlan takes a BlockMask, but got {type(block_mask).__name__}. "
            "Make one with create_block_mask."
        )
    if is_shard(block_mask) or block_mask.mask_mod is _sliced_mask_mod_error:
        raise ValueError(
            "block_mask is already a shard or a slice. Pass the mask of the whole sequence."
        )


def _check_mesh(mesh: DeviceMesh) -> None:
    if mesh.ndim != 1 or mesh.get_coordinate() is None:
        raise ValueError(
            f"ContextParallelPlan takes a 1-D mesh that holds this rank, but got {mesh}. "
            'Pass one dimension, such as mesh["cp"].'
        )


def _choose_collective(layout: Layout, exchange: str) -> Collective:
    if exchange not in ("auto", "all_to_all", "all_gather"):
        raise ValueError(
            f'exchange must be "auto", "all_to_all" or "all_gather", but got {exchange!r}.'
        )
    if exchange == "all_gather":
        return Collective.ALL_GATHER
    needed = int(layout.needs.count_nonzero())
    if needed == 0:
        return Collective.NONE
    everything = layout.units.numel() * (len(layout.units) - 1)
    if exchange == "auto" and needed * 100 >= everything * _ALL_GATHER_PERCENT:
        return Collective.ALL_GATHER
    return Collective.ALL_TO_ALL


def _report(layout: Layout, collective: Collective) -> ContextParallelReport:
    world_size, own = layout.units.shape
    pairs = layout.needs.sum(2) * layout.unit
    all_gather = (world_size - 1) * own * layout.unit
    received, sent = pairs.sum(1).tolist(), pairs.sum(0).tolist()
    keys = [own * layout.unit + tokens for tokens in received]
    if collective == Collective.ALL_GATHER:
        received = sent = [all_gather] * world_size
    return ContextParallelReport(
        tuple(layout.work.tolist()),
        tuple(received),
        tuple(sent),
        tuple(keys),
        all_gather,
        collective.name.lower(),
    )


def _kv_length(layout: Layout, needed: int, max_keys: int | None) -> int:
    whole = layout.units.numel() * layout.unit
    if max_keys is None:
        return whole
    if max_keys < needed:
        raise ValueError(
            f"A rank attends over {needed} keys under this mask, but max_keys is {max_keys}. "
            "Raise it, or pass None."
        )
    return min(whole, max_keys // layout.unit * layout.unit)


class ContextParallelPlan:
    """Splits a sequence over ranks, so that each fetches only the keys that its queries read.

    Every rank of ``mesh`` must create it with the same arguments, outside ``torch.compile``.
    All shards have one length: they are padded to whole blocks, and attention ignores that padding.

    Args:
        block_mask: the mask of the whole sequence.
        mesh: the 1-D mesh to split the sequence over.
        balance: whether to even out the work. Otherwise shards are contiguous and in order.
        exchange: ``"all_to_all"`` moves only the blocks that are read, and ``"all_gather"`` all.
            ``"auto"`` takes an all-gather where nearly all are read.
        max_keys: the tokens that a rank reserves for keys and values, its own included. The
            default is the whole sequence, which fits every mask.

    Attributes:
        block_mask: for ``flex_attention`` on this rank's shards. It carries the exchange, and
            gives ``mask_mod`` and ``score_mod`` global positions.
        report: each rank's work and traffic.

    Example::

        >>> # xdoctest: +SKIP("needs several ranks")
        >>> plan = ContextParallelPlan(block_mask, mesh["cp"])
        >>> q, k, v = (plan.shard(x, dim=2) for x in (q, k, v))
        >>> out = flex_attention(q, k, v, block_mask=plan.block_mask)
        >>> out = plan.unshard(out, dim=2)
    """

    def __init__(
        self,
        block_mask: BlockMask,
        mesh: DeviceMesh,
        *,
        balance: bool = True,
        exchange: Literal["auto", "all_to_all", "all_gather"] = "auto",
        max_keys: int | None = None,
    ) -> None:
        _check_mesh(mesh)
        with agreement(mesh) as same:
            _check_mask(block_mask)
            runs = read_runs(block_mask)
            mask_mod, from_mask_mod = (
                block_mask.mask_mod,
                bool(block_mask._from_mask_mod),
            )
            captures, template = split_captures(mask_mod, block_mask.kv_indices)
            program = template.program_or_none()
            same["mask shapes"] = [block_mask.shape, block_mask.BLOCK_SIZE]
            same["block lists"] = [field for kind in runs for field in kind]
            same["mask_mods"] = [from_mask_mod, program, *captures]
            same["options"] = [bool(balance), exchange, max_keys]
        # From here on, what one rank refuses all refuse.
        length, kv_length = block_mask.seq_lengths
        if length != kv_length:
            raise ValueError(
                f"ContextParallelPlan splits one sequence, but block_mask has {length} queries "
                f"and {kv_length} keys. Use it for self-attention only."
            )
        layout = Layout(runs, length, block_mask.BLOCK_SIZE, mesh.size(), balance)
        collective = _choose_collective(layout, exchange)
        self.report = _report(layout, collective)
        kv_length = _kv_length(layout, max(self.report.keys), max_keys)

        rank = mesh.get_local_rank()
        self.block_mask = local_mask(block_mask, runs, layout, rank, kv_length)
        read_indices = tuple(
            from_mask_mod and (program is None or reads_argument(program, index))
            for index in (0, 1)
        )
        attach_exchange(
            self.block_mask, layout, mesh.get_group(), collective, read_indices
        )

        self._mesh, self._length, self._unit = mesh, length, layout.unit
        self._positions = self.block_mask._query_positions
        self._places = layout.units.flatten().argsort().to(self._positions.device)

    def shard(self, tensor: Tensor, dim: int, *, fill: float = 0) -> Tensor:
        """This rank's tokens of a tensor that holds the whole sequence along ``dim``.

        Padding is ``fill``. This is differentiable, and does not communicate.
        """
        if tensor.size(dim) != self._length:
            raise ValueError(
                f"The plan is for {self._length} tokens, but dim {dim} of the tensor has "
                f"{tensor.size(dim)}. Pass the whole sequence, and its dim."
            )
        positions = self._positions.to(tensor.device)
        shape = [1] * tensor.dim()
        shape[dim] = -1
        local = tensor.index_select(dim, positions.clamp(min=0))
        return local.masked_fill((positions < 0).view(shape), fill)

    def unshard(self, tensor: Tensor, dim: int) -> Tensor:
        """The whole sequence in order and without padding, from every rank's shard.

        As with ``DTensor.full_tensor``, the backward takes the result's gradient to be the
        same on all ranks, and keeps this rank's part.
        """
        if tensor.size(dim) != self._positions.size(0):
            raise ValueError(
                f"The plan's shards have {self._positions.size(0)} tokens, but dim {dim} of the "
                f"tensor has {tensor.size(dim)}. Pass this rank's shard, and its dim."
            )
        dim %= tensor.dim()
        whole = DTensor.from_local(tensor, self._mesh, [Shard(dim)]).full_tensor()
        units = whole.unflatten(dim, (-1, self._unit))
        ordered = units.index_select(dim, self._places.to(tensor.device))
        return ordered.flatten(dim, dim + 1).narrow(dim, 0, self._length)
