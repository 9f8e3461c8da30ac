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
    routes = layout.units.new_zeros(2, layout.units.numel())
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
        """A view of ``(B, H, S, D)`` as ``(units, B, H, unit, D)``."""
        return x.unflatten(2, (-1, self.unit)).movedim(2, 0)

    def start_fetching(self, x: Tensor) -> Tensor | None:
        if self.collective == Collective.ALL_GATHER:
            units = self.units(x).contiguous()
            return _c10d.all_gather_into_tensor(units, self.world_size, self.group)
        if self.collective == Collective.ALL_TO_ALL:
            units = self.units(x).index_select(0, self.sent).contiguous()
            return _c10d.all_to_all_single(
                units, self.received_sizes, self.sent_sizes, self.group
            )
        return None

    def finish_fetching(self, pending: Tensor | None, out: Tensor) -> None:
        if pending is not None:
            units = _c10d.wait_tensor(pending)
            if self.collective == Collective.ALL_GATHER:
                units = units.index_select(0, self.received)
            self.units(out)[self.foreign] = units

    def start_returning(self, grad: Tensor) -> Tensor | None:
        units = self.units(grad)[self.foreign]
        if self.collective == Collective.ALL_GATHER:
            whole = units.new_zeros(self.own * self.world_size, *units.shape[1:])
            whole.index_copy_(0, self.received, units)
            return _c10d.reduce_scatter_tensor(
                whole, "sum", self.world_size, self.group
            )
        if self.collective == Collective.ALL_TO_ALL:
            return _c10d.all_to_all_single(
                units.contiguous(), self.sent_sizes, self.received_sizes, self.group
            )
        return None

    def finish_returning(self, pending: Tensor | None, total: Tensor) -> None:
        if pending is not None:
            units = _c10d.wait_tensor(pending)
            if self.collective == Collective.ALL_GATHER:
                self.units(total).add_(units)
            else:
                self.units(total).index_add_(0, self.sent, units.to(total.dtype))


def _with_length(x: Tensor, length: int) -> Tensor:
    return x.new_empty(x.size(0), x.size(1), length, x.size(3))


@torch.library.custom_op(
    "cplib::fetch_keys", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def fetch_keys(
    key: Tensor, value: Tensor, routes: Tensor, counts: Tensor, group: str, length: int
) -> tuple[Tensor, Tensor]:
    """This rank's tokens, then those that it receives, then zeros up to ``length``."""
    plan = _Routes(routes, counts, group)
    pending = [plan.start_fetching(x) for x in (key, value)]
    results = _with_length(key, length), _with_length(value, length)
    for out, x in zip(results, (key, value)):
        out[:, :, : x.size(2)] = x
        plan.units(out)[plan.foreign.stop :].zero_()
    for out, units in zip(results, pending):
        plan.finish_fetching(units, out)
    return results


@torch.library.custom_op(
    "cplib::return_key_gradients", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def return_key_gradients(
    key: Tensor, value: Tensor, routes: Tensor, counts: Tensor, group: str, length: int
) -> tuple[Tensor, Tensor]:
    """The transpose of ``fetch_keys``: sums the gradients of this rank's ``length`` tokens."""
    plan = _Routes(routes, counts, group)
    pending = [plan.start_returning(grad) for grad in (key, value)]
    totals = [
        grad[:, :, :length].to(
            torch.promote_types(grad.dtype, torch.float32),
            memory_format=torch.contiguous_format,
            copy=True,
        )
        for grad in (key, value)
    ]
    for total, units in zip(totals, pending):
        plan.finish_returning(units, total)
    return totals[0].to(key.dtype), totals[1].to(value.dtype)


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
    for name, x in (("query", query), ("key", key), ("value", value)):
        if x.dim() != 4 or x.size(2) != length:
            raise ValueError(
                f"block_mask comes from a ContextParallelPlan with {length} tokens a rank, but "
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
