"""Brings each rank the keys and values that it reads, and returns their gradients.

How much moves, and by which collective, changes with the mask. The operators here read that
from tensors when they run, so that one graph serves every mask of a shape.
"""

import enum
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.nn.attention._sequence_shards import attach
from torch.nn.attention.flex_attention import BlockMask

from ._layout import Layout


_c10d = torch.ops._c10d_functional
# True of the whole mask, these need not be of a shard with padding and reordered keys.
_VOID_PROMISES = ("ROWS_GUARANTEED_SAFE", "BLOCKS_ARE_CONTIGUOUS")
# With tokens outermost in memory, a run of units is contiguous, and is sent as it lies.
_BY_TOKEN = (2, 0, 1, 3)


class Collective(enum.IntEnum):
    NONE = 0
    ALL_TO_ALL = 1
    ALL_GATHER = 2


def attach_exchange(
    mask: BlockMask,
    layout: Layout,
    group: dist.ProcessGroup,
    collective: Collective,
    read_indices: tuple[bool, ...],
) -> None:
    """``read_indices`` says whether the lists hold only for the batches and heads they have."""
    rank = group.rank()
    sent, received = layout.needs[:, rank], layout.needs[rank]
    routes = layout.units.new_zeros(2, layout.key_units.numel())
    for route, units in zip(routes, (sent, received.flatten())):
        indices = units.nonzero()[:, -1]
        route[: len(indices)] = indices
    header = routes.new_tensor([rank, collective, layout.unit])
    attach(
        mask,
        _exchange_group=group.group_name,
        _exchange_routes=routes.to(mask.kv_indices.device),
        # These stay on the host, which then need not wait for the device to read them.
        _exchange_counts=torch.cat([header, sent.sum(1), received.sum(1)]),
        _read_indices=read_indices,
    )
    if layout.key_units is not layout.units:
        attach(mask, _key_shard_length=layout.key_units.size(1) * layout.unit)


class _Routes:
    def __init__(self, routes: Tensor, counts: Tensor, group: Any) -> None:
        rank, self.collective, self.unit, *sizes = counts.tolist()
        self.group, self.world_size = group, len(sizes) // 2
        members = _resolve_process_group(group)
        if (members.rank(), members.size()) != (rank, self.world_size):
            raise ValueError(
                f"block_mask was planned for rank {rank} of {self.world_size}, but this is rank "
                f"{members.rank()} of {members.size()}. Make a ContextParallelPlan on each rank."
            )
        self.sent_sizes = sizes[: self.world_size]
        self.received_sizes = sizes[self.world_size :]
        # Indices into this rank's units, and into those of all ranks in their order.
        self.sent = routes[0, : sum(self.sent_sizes)]
        self.received = routes[1, : sum(self.received_sizes)]
        self.own = routes.size(1) // self.world_size
        self.foreign = slice(self.own, self.own + len(self.received))

    def units(self, x: Tensor) -> Tensor:
        """``(B, H, S, D)`` with a row for each unit: a view, if its tokens lie outermost."""
        return x.permute(_BY_TOKEN).unflatten(0, (-1, self.unit)).flatten(1)

    def start_fetching(self, units: Tensor) -> Tensor | None:
        if self.collective == Collective.ALL_GATHER:
            own = units[: self.own]
            return _c10d.all_gather_into_tensor(own, self.world_size, self.group)
        if self.collective == Collective.ALL_TO_ALL:
            sent = units.index_select(0, self.sent)
            return _c10d.all_to_all_single(
                sent, self.received_sizes, self.sent_sizes, self.group
            )
        return None

    def finish_fetching(self, pending: Tensor | None, units: Tensor) -> None:
        if self.collective == Collective.ALL_GATHER:
            whole = _c10d.wait_tensor(pending)
            torch.index_select(whole, 0, self.received, out=units[self.foreign])
        elif self.collective == Collective.ALL_TO_ALL:
            units[self.foreign] = _c10d.wait_tensor(pending)

    def start_returning(self, units: Tensor) -> Tensor | None:
        if self.collective == Collective.ALL_GATHER:
            whole = units.new_zeros(self.own * self.world_size, units.size(1))
            whole.index_copy_(0, self.received, units[self.foreign])
            return _c10d.reduce_scatter_tensor(
                whole, "sum", self.world_size, self.group
            )
        if self.collective == Collective.ALL_TO_ALL:
            foreign = units[self.foreign].contiguous()
            return _c10d.all_to_all_single(
                foreign, self.sent_sizes, self.received_sizes, self.group
            )
        return None

    def finish_returning(
        self, pending: Tensor | None, units: Tensor, out: Tensor
    ) -> None:
        own = units[: self.own]
        returned = None if pending is None else _c10d.wait_tensor(pending)
        if returned is None or not len(returned):
            out.copy_(own)
        elif self.collective == Collective.ALL_GATHER:
            torch.add(own, returned, out=out)
        elif own.dtype in (torch.float16, torch.bfloat16):
            # index_add_ would round each partial sum. A product sums in float32, with no copy.
            belongs = self.sent[:, None] == torch.arange(self.own, device=own.device)
            torch.addmm(own, belongs.to(own.dtype).T, returned, out=out)
        else:
            out.copy_(own).index_add_(0, self.sent, returned)


def _with_length(x: Tensor, length: int) -> Tensor:
    size = (x.size(0), x.size(1), length, x.size(3))
    return torch.empty_permuted(size, _BY_TOKEN, dtype=x.dtype, device=x.device)


@torch.library.custom_op(
    "cplib::fetch_keys", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def fetch_keys(
    key: Tensor, value: Tensor, routes: Tensor, counts: Tensor, group: str, length: int
) -> tuple[Tensor, Tensor]:
    """This rank's tokens, then those that it receives, then zeros up to ``length``."""
    plan = _Routes(routes, counts, group)
    results = _with_length(key, length), _with_length(value, length)
    buffers = [plan.units(out) for out in results]
    pending = []
    for x, out, units in zip((key, value), results, buffers):
        out[:, :, : x.size(2)] = x
        pending.append(plan.start_fetching(units))
    for units in buffers:
        units[plan.foreign.stop :].zero_()
    for transfer, units in zip(pending, buffers):
        plan.finish_fetching(transfer, units)
    return results


@torch.library.custom_op(
    "cplib::return_key_gradients", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def return_key_gradients(
    key: Tensor, value: Tensor, routes: Tensor, counts: Tensor, group: str, length: int
) -> tuple[Tensor, Tensor]:
    """The transpose of ``fetch_keys``: sums the gradients of this rank's ``length`` tokens."""
    plan = _Routes(routes, counts, group)
    held = plan.foreign.stop * plan.unit
    grads = [plan.units(grad[:, :, :held]) for grad in (key, value)]
    pending = [plan.start_returning(units) for units in grads]
    results = _with_length(key, length), _with_length(value, length)
    for transfer, units, out in zip(pending, grads, results):
        plan.finish_returning(transfer, units, plan.units(out))
    return results


def _fake(
    key: Tensor, value: Tensor, routes: Tensor, counts: Tensor, group: str, length: int
) -> tuple[Tensor, Tensor]:
    return _with_length(key, length), _with_length(value, length)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    key, _, routes, counts, ctx.group, _ = inputs
    ctx.length = key.size(2)
    ctx.save_for_backward(routes, counts)


def _backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    grads = return_key_gradients(*grads, *ctx.saved_tensors, ctx.group, ctx.length)
    return *grads, None, None, None, None


fetch_keys.register_fake(_fake)
return_key_gradients.register_fake(_fake)
fetch_keys.register_autograd(_backward, setup_context=_save)


def exchange(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, kernel_options: Any
) -> tuple[Tensor, Tensor, Any]:
    """The key, value and options with which flex_attention goes on."""
    length, kv_length = mask.seq_lengths
    keys = getattr(mask, "_key_shard_length", length)
    for name, x, tokens in (
        ("query", query, length),
        ("key", key, keys),
        ("value", value, keys),
    ):
        if x.dim() != 4 or x.size(2) != tokens:
            raise ValueError(
                f"block_mask comes from a ContextParallelPlan with {tokens} tokens a rank, but "
                f"{name} has shape {tuple(x.shape)}. Cut the inputs with plan.shard."
            )
    if key.device != mask._exchange_routes.device:
        raise ValueError(
            f"block_mask is on {mask._exchange_routes.device}, but key is on {key.device}. "
            "Move the mask with block_mask.to(key.device), or build it there."
        )
    for dim, (index, size) in enumerate((("b", "B"), ("h", "H"))):
        if mask._read_indices[dim] and mask.kv_indices.size(dim) < query.size(dim):
            raise ValueError(
                f"mask_mod may read {index}, but the plan knows the keys for {size}="
                f"{mask.kv_indices.size(dim)} only. Create the mask with the query's {size}."
            )
    routes, counts = mask._exchange_routes, mask._exchange_counts
    key, value = fetch_keys(key, value, routes, counts, mask._exchange_group, kv_length)
    if kernel_options is not None:
        kernel_options = {
            name: option
            for name, option in kernel_options.items()
            if name not in _VOID_PROMISES
        }
    return key, value, kernel_options
