"""The exchange as two operators, so that attention can run between its start and its end.

A transfer's size changes with the mask, so a graph cannot hold its buffers. It holds a *ticket*,
a tensor whose storage stands for the transfer. The ticket's gradient stands for the way back.
"""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.weak import WeakIdKeyDictionary

from ._exchange import by_token, Fetch, fetched_like, Return, Routes


_TAGS = (torch.Tag.cudagraph_unsafe,)
_transfers = WeakIdKeyDictionary()
# While a graph is traced, the autograd node that made each ticket.
_starts = WeakIdKeyDictionary()


def _blank_ticket(key: Tensor, *_: Any) -> Tensor:
    return key.new_empty(1, dtype=torch.float32)


def _abandon(transfer: Fetch | Return) -> None:
    """Checkpointing may repeat a start alone. Every collective needs its wait."""
    with torch._C._DisableTorchDispatch():
        for pending in transfer.pending:
            if pending is not None:
                torch.ops._c10d_functional.wait_tensor(pending)


def _ticket_for(transfer: Fetch | Return, key: Tensor) -> Tensor:
    ticket = _blank_ticket(key).zero_()
    storage = ticket.untyped_storage()
    _transfers[storage] = finalizer = weakref.finalize(storage, _abandon, transfer)
    finalizer.atexit = False  # type: ignore[misc]
    return ticket


def _redeem(ticket: Tensor) -> Any:
    finalizer = _transfers.pop(ticket.untyped_storage(), None)
    return finalizer and finalizer.detach()[2][0]


@torch.library.custom_op("cplib::start_fetch", mutates_args=(), tags=_TAGS)
def start_fetch(
    key: Tensor, value: Tensor, routes: Tensor, counts: Tensor, group: str, length: int
) -> Tensor:
    return _ticket_for(Fetch(key, value, Routes(routes, counts, group), length), key)


@torch.library.custom_op("cplib::finish_fetch", mutates_args=(), tags=_TAGS)
def finish_fetch(
    ticket: Tensor,
    key: Tensor,
    value: Tensor,
    routes: Tensor,
    counts: Tensor,
    group: str,
    length: int,
    next_ticket: Tensor | None,
    last_result: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """What ``fetch_keys`` gives. The last two arguments only keep it behind what made them."""
    # Checkpointing may keep a ticket, and repeat this step alone.
    fetch = _redeem(ticket)
    return (fetch or Fetch(key, value, Routes(routes, counts, group), length)).finish()


@torch.library.custom_op("cplib::start_return", mutates_args=(), tags=_TAGS)
def start_return(
    key: Tensor, value: Tensor, routes: Tensor, counts: Tensor, group: str, length: int
) -> Tensor:
    plan = Routes(routes, counts, group)
    # A compiled graph reuses the memory of its inputs as soon as this returns.
    held = (x[:, :, : plan.held] for x in (key, value))
    key, value = (by_token(x.shape, x.dtype, x.device).copy_(x) for x in held)
    return _ticket_for(Return(key, value, plan, length), key)


@torch.library.custom_op("cplib::finish_return", mutates_args=(), tags=_TAGS)
def finish_return(
    ticket: Tensor,
    key_size: list[int],
    value_size: list[int],
    key_dtype: torch.dtype,
    value_dtype: torch.dtype,
    next_ticket: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The sizes and dtypes are those of the results, for tracing.

    Without ``next_ticket``, a compiler would save memory by waiting before the next call.
    """
    if (transfer := _redeem(ticket)) is None:
        raise RuntimeError(
            "The gradients of the fetched keys were copied or used twice on their way back. "
            "Make the ContextParallelPlan with head_groups=1."
        )
    return transfer.finish()


def _fake_return(
    ticket: Tensor,
    key_size: Any,
    value_size: Any,
    key_dtype: Any,
    value_dtype: Any,
    *_: Any,
) -> tuple[Tensor, Tensor]:
    key = by_token(key_size, key_dtype, ticket.device)
    return key, by_token(value_size, value_dtype, ticket.device)


def _save_start(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    key, value = inputs[:2]
    ctx.results = key.shape, value.shape, key.dtype, value.dtype
    ctx.next_ticket = None
    if get_proxy_mode() is not None:
        _starts[output.untyped_storage()] = ctx


def _start_backward(ctx: Any, ticket: Tensor) -> tuple[Tensor | None, ...]:
    return *finish_return(ticket, *ctx.results, ctx.next_ticket), None, None, None, None


def _save_finish(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _, key, _, routes, counts, ctx.group = inputs[:6]
    ctx.length = key.size(2)
    ctx.next_start = None
    if (next_ticket := inputs[7]) is not None:
        ctx.next_start = _starts.get(next_ticket.untyped_storage())
    ctx.save_for_backward(routes, counts)


def _finish_backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    ticket = start_return(*grads, *ctx.saved_tensors, ctx.group, ctx.length)
    # As a gradient it would be added to the other ticket, so it is handed over directly.
    if ctx.next_start is not None:
        ctx.next_start.next_ticket = ticket
    return ticket, *[None] * 8


start_fetch.register_fake(_blank_ticket)
start_return.register_fake(_blank_ticket)
finish_fetch.register_fake(lambda ticket, *inputs: fetched_like(*inputs[:6]))
finish_return.register_fake(_fake_return)
start_fetch.register_autograd(_start_backward, setup_context=_save_start)
finish_fetch.register_autograd(_finish_backward, setup_context=_save_finish)
