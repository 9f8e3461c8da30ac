"""Brings each rank the keys and values that it reads, and returns their gradients.

How much moves, and by which collective, changes with the mask. The operators here read that
from tensors when they run, so that one graph serves every mask of a shape.
"""

import enum
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group

from ._layout import Layout


_c10d = torch.ops._c10d_functional
# With tokens outermost in memory, a run of units is contiguous, and is sent as it lies.
_BY_TOKEN = (2, 0, 1, 3)


class Collective(enum.IntEnum):
    NONE = 0
    ALL_TO_ALL = 1
    ALL_GATHER = 2


def routes_of(
    layout: Layout, rank: int, collective: Collective
) -> tuple[Tensor, Tensor]:
    """The ``routes`` and ``counts`` that the operators take.

    The counts stay on the host, which then need not wait for the device to read them.
    """
    sent, received = layout.needs[:, rank], layout.needs[rank]
    routes = layout.units.new_zeros(2, layout.key_units.numel())
    for route, units in zip(routes, (sent, received.flatten())):
        indices = units.nonzero()[:, -1]
        route[: len(indices)] = indices
    header = routes.new_tensor([rank, collective, layout.unit])
    return routes, torch.cat([header, sent.sum(1), received.sum(1)])


class Routes:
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
        self.held = self.foreign.stop * self.unit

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


def by_token(size: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty_permuted(size, _BY_TOKEN, dtype=dtype, device=device)


def _with_length(x: Tensor, length: int) -> Tensor:
    return by_token((x.size(0), x.size(1), length, x.size(3)), x.dtype, x.device)


class Fetch:
    """Keys and values on their way: this rank's tokens, those that it receives, then zeros."""

    def __init__(self, key: Tensor, value: Tensor, plan: Routes, length: int) -> None:
        self.plan = plan
        self.results = _with_length(key, length), _with_length(value, length)
        self.buffers = [plan.units(out) for out in self.results]
        self.pending = []
        for x, out, units in zip((key, value), self.results, self.buffers):
            out[:, :, : x.size(2)] = x
            self.pending.append(plan.start_fetching(units))
        for units in self.buffers:
            units[plan.foreign.stop :].zero_()

    def finish(self) -> tuple[Tensor, Tensor]:
        for transfer, units in zip(self.pending, self.buffers):
            self.plan.finish_fetching(transfer, units)
        return self.results


class Return:
    """The transpose of ``Fetch``: sums the gradients of this rank's ``length`` tokens."""

    def __init__(self, key: Tensor, value: Tensor, plan: Routes, length: int) -> None:
        self.plan = plan
        self.grads = [plan.units(grad[:, :, : plan.held]) for grad in (key, value)]
        self.pending = [plan.start_returning(units) for units in self.grads]
        self.results = _with_length(key, length), _with_length(value, length)

    def finish(self) -> tuple[Tensor, Tensor]:
        for transfer, units, out in zip(self.pending, self.grads, self.results):
            self.plan.finish_returning(transfer, units, self.plan.units(out))
        return self.results


@torch.library.custom_op(
    "cplib::fetch_keys", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def fetch_keys(
    key: Tensor, value: Tensor, routes: Tensor, counts: Tensor, group: str, length: int
) -> tuple[Tensor, Tensor]:
    return Fetch(key, value, Routes(routes, counts, group), length).finish()


@torch.library.custom_op(
    "cplib::return_key_gradients", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def return_key_gradients(
    key: Tensor, value: Tensor, routes: Tensor, counts: Tensor, group: str, length: int
) -> tuple[Tensor, Tensor]:
    return Return(key, value, Routes(routes, counts, group), length).finish()


def fetched_like(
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


fetch_keys.register_fake(fetched_like)
return_key_gradients.register_fake(fetched_like)
fetch_keys.register_autograd(_backward, setup_context=_save)
