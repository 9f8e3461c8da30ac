from typing import Literal

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.attention._captures import split_captures
from torch.nn.attention._mask_cuts import HEADS, lists_depend_on, ROWS
from torch.nn.attention._mask_shard import Exchange
from torch.nn.attention._traced_mod import Program, reads_argument
from torch.nn.attention.flex_attention import _sliced_mask_mod_error, BlockMask

from . import _prefetch  # noqa: F401 (registers operators that stored graphs name)
from ._agreement import agreement
from ._block_runs import read_runs
from ._exchange import Collective, routes_of
from ._layout import Layout
from ._local_mask import local_mask
from ._report import ContextParallelReport
from ._split_sequence import SplitSequence


# From this share of the other ranks' keys on, picking them out saves too little.
_ALL_GATHER_PERCENT = 90


def _check_mask(block_mask: BlockMask) -> None:
    if not isinstance(block_mask, BlockMask):
        raise TypeError(
            f"ContextParallelPlan takes a BlockMask, but got {type(block_mask).__name__}. "
            "Make one with create_block_mask."
        )
    if block_mask._shard is not None or block_mask.mask_mod is _sliced_mask_mod_error:
        raise ValueError(
            "block_mask is already a shard or a slice. Pass the mask of the whole sequence."
        )


def _check_mesh(mesh: DeviceMesh) -> None:
    if mesh.ndim > 2 or mesh.get_coordinate() is None:
        raise ValueError(
            f"ContextParallelPlan takes a 1-D mesh, or one of machines by GPUs, that holds this "
            f'rank, but got {mesh}. Pass those dimensions, such as mesh["cp"].'
        )


def _read(captures: list[Tensor], program: Program | None) -> list[Tensor]:
    """A function may hold tensors that differ by rank, as long as it does not read them."""
    if program is None:
        return captures
    inputs = enumerate(captures, program[0])
    return [x for register, x in inputs if reads_argument(program, register)]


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
    everything = layout.key_units.numel() * (len(layout.units) - 1)
    if exchange == "auto" and needed * 100 >= everything * _ALL_GATHER_PERCENT:
        return Collective.ALL_GATHER
    return Collective.ALL_TO_ALL


def _report(layout: Layout, collective: Collective, gpus: int) -> ContextParallelReport:
    world_size, own = layout.key_units.shape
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
        gpus,
    )


def _kv_length(layout: Layout, needed: int, max_keys: int | None) -> int:
    whole = layout.key_units.numel() * layout.unit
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
        block_mask: the mask of the whole sequence. If it has other numbers of queries and
            of keys, as in cross-attention, each is a sequence with a split of its own.
        mesh: the ranks to split the sequence over: 1-D, or machines by GPUs. The GPUs of a
            machine trade their tokens for heads, and only machines exchange keys.
        balance: whether to even out the work. Otherwise shards are contiguous and in order.
        exchange: ``"all_to_all"`` moves only the blocks that are read, and ``"all_gather"`` all.
            ``"auto"`` takes an all-gather where nearly all are read.
        max_keys: the tokens that a rank reserves for keys and values, its own included. The
            default is the whole sequence, which fits every mask. On a 2-D mesh it counts a
            machine's tokens, of which each GPU holds some heads.
        head_groups: attends to a rank's key heads in up to this many calls, each of which runs
            while the keys of the next travel.
        refetch: whether the backward fetches the keys again, so that they need not be kept.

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
        head_groups: int = 1,
        refetch: bool = False,
    ) -> None:
        _check_mesh(mesh)
        with agreement(mesh) as same:
            _check_mask(block_mask)
            runs = read_runs(block_mask)
            captures, template = split_captures(
                block_mask.mask_mod, block_mask.kv_indices
            )
            program = template.program_or_none()
            same["mask shapes"] = [block_mask.shape, block_mask.BLOCK_SIZE]
            same["block lists"] = [field for kind in runs for field in kind]
            same["mask_mods"] = [bool(block_mask._from_mask_mod), program]
            same["mask_mods"] += _read(captures, program)
            same["options"] = [bool(balance), exchange, max_keys]
            same["options"] += [head_groups, bool(refetch)]
        # From here on, what one rank refuses all refuse.
        if type(head_groups) is not int or head_groups < 1:
            raise ValueError(
                f"head_groups must be a positive integer, but got {head_groups!r}."
            )
        lengths, gpus = block_mask.seq_lengths, mesh.size() // mesh.size(0)
        layout = Layout(
            runs, lengths, block_mask.BLOCK_SIZE, mesh.size(0), balance, gpus
        )
        collective = _choose_collective(layout, exchange)
        self.report = _report(layout, collective, gpus)
        kv_length = _kv_length(layout, max(self.report.keys), max_keys)

        rank, key_length = (
            mesh.get_local_rank(0),
            layout.key_units.size(1) * layout.unit,
        )
        routes, counts = routes_of(layout, rank, collective)
        head_ranks = None
        if gpus > 1:
            head_ranks = mesh.get_group(1).group_name, mesh.get_local_rank(1), gpus
        fetching = Exchange(
            mesh.get_group(0).group_name,
            routes.to(block_mask.kv_indices.device),
            counts,
            tuple(lists_depend_on(block_mask, dim) for dim in (ROWS, HEADS)),
            None if layout.key_units is layout.units else key_length,
            head_ranks,
            head_groups,
            bool(refetch),
        )
        self.block_mask = local_mask(
            block_mask, runs, layout, rank, kv_length, fetching
        )

        queries = self.block_mask._shard.query_positions
        keys = self.block_mask._shard.key_positions[:key_length]
        self._queries = SplitSequence(mesh, lengths[0], layout.units, queries)
        self._keys = SplitSequence(mesh, lengths[1], layout.key_units, keys)

    def shard(self, tensor: Tensor, dim: int, *, fill: float = 0) -> Tensor:
        """This rank's tokens of a tensor that holds all queries, or all keys, along ``dim``.

        Padding is ``fill``. This is differentiable, and does not communicate.
        """
        for sequence in (self._queries, self._keys):
            if tensor.size(dim) == sequence.length:
                return sequence.shard(tensor, dim, fill)
        lengths = dict.fromkeys([str(self._queries.length), str(self._keys.length)])
        raise ValueError(
            f"The plan is for {' or '.join(lengths)} tokens, but dim {dim} of the tensor has "
            f"{tensor.size(dim)}. Pass the whole sequence, and its dim."
        )

    def _sequence_of(self, tokens: int, keys: bool | None) -> SplitSequence:
        if keys is None and self._queries.length != self._keys.length:
            keys = tokens == len(self._keys.positions)
            if keys and tokens == len(self._queries.positions):
                raise ValueError(
                    f"Shards of the queries and of the keys both have {tokens} tokens. Say which "
                    "this is, with keys=False or keys=True."
                )
        return self._keys if keys else self._queries

    def unshard(self, tensor: Tensor, dim: int, *, keys: bool | None = None) -> Tensor:
        """The whole sequence in order and without padding, from every rank's shard.

        In cross-attention, ``keys`` says whose shard it is, if its length does not. As with
        ``DTensor.full_tensor``, the backward takes the result's gradient to be the same on all
        ranks, and keeps this rank's part.
        """
        return self._sequence_of(tensor.size(dim), keys).unshard(tensor, dim)

    def roll(
        self,
        tensor: Tensor,
        shifts: int,
        dim: int,
        *,
        fill: float = 0,
        keys: bool | None = None,
    ) -> Tensor:
        """The shard of ``torch.roll(whole, shifts, dim)``, from this rank's shard.

        The tokens that would wrap around are ``fill``, as is padding. This is differentiable.
        Every rank must call it, outside ``torch.compile``. ``keys`` is as for ``unshard``.
        """
        sequence = self._sequence_of(tensor.size(dim), keys)
        return sequence.roll(tensor, shifts, dim, fill)
