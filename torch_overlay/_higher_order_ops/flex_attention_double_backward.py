"""Derivatives of FlexAttention's gradients, from a dense formula."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.utils import save_values_for_backward, saved_values


def _requires_grad(x: object) -> bool:
    return isinstance(x, Tensor) and x.requires_grad


def _vjp(
    function: Callable[..., Sequence[Tensor | None]],
    inputs: Sequence[Any],
    cotangents: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """A gradient for each input, differentiable if grad mode is on."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # The views make the derivatives partial, though one input may depend on another.
        inputs = [x.view_as(x) if _requires_grad(x) else x for x in inputs]
        outputs = function(*inputs)
    pairs = [
        (out, cotangent)
        for out, cotangent in zip(outputs, cotangents, strict=True)
        if _requires_grad(out) and cotangent is not None
    ]
    if not pairs:
        return [None] * len(inputs)
    outputs, cotangents = zip(*pairs)
    grads = iter(
        torch.autograd.grad(
            outputs,
            list(filter(_requires_grad, inputs)),
            cotangents,
            create_graph=create_graph,
            allow_unused=True,
        )
    )
    return [next(grads) if _requires_grad(x) else None for x in inputs]


class _AsIfComputedBy(torch.autograd.Function):
    """Returns ``values``, with the derivatives of ``function(*inputs)``."""

    @staticmethod
    # pyrefly: ignore [bad-override]
    def forward(
        ctx: Any, values: Sequence[Tensor | None], function: Callable, *inputs: Any
    ) -> tuple[Tensor | None, ...]:
        ctx.set_materialize_grads(False)
        ctx.function = function
        save_values_for_backward(ctx, inputs)
        return tuple(None if x is None else x.detach() for x in values)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *_vjp(ctx.function, saved_values(ctx), cotangents)


def plain_softmax(
    scores: Tensor, captures: Sequence[Any] = ()
) -> tuple[Tensor, Tensor]:
    """The weights and the natural logsumexp, with no NaN in any derivative of an empty row."""
    empty = scores.isneginf().all(dim=-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    logsumexp = scores.logsumexp(dim=-1).masked_fill(empty.squeeze(-1), -math.inf)
    return scores.softmax(dim=-1).masked_fill(empty, 0), logsumexp


def _dense_attention(
    modified_scores: Callable[..., tuple[Tensor, Tensor]],
    softmax: Callable[..., tuple[Tensor, Tensor]],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *captures: Any,
) -> tuple[Tensor, Tensor]:
    """The output and natural logsumexp, with no NaN in any derivative of a hidden pair."""
    groups = query.size(1) // key.size(1)
    key, value = (x.repeat_interleave(groups, dim=1) for x in (key, value))
    raw_scores, scores = modified_scores(query, key, captures)
    hidden = scores.isneginf()
    if raw_scores.requires_grad:
        raw_scores.register_hook(
            lambda grad: None if grad is None else grad.masked_fill(hidden, 0)
        )
    weights, logsumexp = softmax(scores.masked_fill(hidden, -math.inf), captures)
    return weights @ value.to(weights.dtype), logsumexp


def differentiable_gradients(
    grads: Sequence[Tensor | None],
    inputs: Sequence[Any],
    grad_out: Tensor,
    grad_logsumexp: Tensor | None,
    modified_scores: Callable[..., tuple[Tensor, Tensor]],
    softmax: Callable[..., tuple[Tensor, Tensor]] = plain_softmax,
) -> tuple[Tensor | None, ...]:
    """Links ``grads`` to ``inputs``: the query, key, value and score_mod's captures.

    ``grad_logsumexp`` is that of the natural logsumexp. ``modified_scores(query, key,
    captures)`` gives the scores before and after score_mod and the mask.
    """
    attention = functools.partial(_dense_attention, modified_scores, softmax)

    def dense_gradients(*args: Any) -> list[Tensor | None]:
        return _vjp(attention, args[2:], args[:2])

    return _AsIfComputedBy.apply(
        grads, dense_gradients, grad_out, grad_logsumexp, *inputs
    )
