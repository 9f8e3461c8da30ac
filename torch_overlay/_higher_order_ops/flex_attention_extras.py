"""Sinks and dropout in FlexAttention's operator.

Their tensors follow score_mod's captures, though it does not read them, so autograd and every
tracer carry them along. An option of each tensor's name has its place among the captures.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, Tensor
from torch._higher_order_ops.flex_attention_double_backward import plain_softmax


NAMES = ("SINKS", "DROPOUT_QUERIES", "DROPOUT_KEYS")


def _move_to_captures(
    options: dict[str, Any], captures: Sequence[Any]
) -> tuple[dict[str, Any], tuple[Any, ...]]:
    names = [n for n in NAMES if isinstance(options.get(n), (Tensor, fx.Proxy))]
    if not names:
        return options, tuple(captures)
    places = {name: len(captures) + i for i, name in enumerate(names)}
    return options | places, (*captures, *(options[name] for name in names))


def capture_in_function(
    score_mod: Callable[..., Tensor], options: dict[str, Any], captures: Sequence[Any]
) -> tuple[Callable[..., Tensor], dict[str, Any], tuple[Any, ...]]:
    """For a call that Dynamo has not seen. A second call changes nothing."""
    options, extended = _move_to_captures(options, captures)
    if len(extended) == len(captures):
        return score_mod, options, extended
    return lambda *args: score_mod(*args[: 5 + len(captures)]), options, extended


def capture_in_graph(
    score_mod: fx.GraphModule, options: dict[str, Any], captures: Sequence[fx.Proxy]
) -> tuple[dict[str, Any], tuple[fx.Proxy, ...]]:
    options, extended = _move_to_captures(options, captures)
    graph = score_mod.graph
    for extra in extended[len(captures) :]:
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            placeholder = graph.placeholder(f"unread_{extra.node.name}")
        placeholder.meta["example_value"] = extra.node.meta["example_value"]
        score_mod.recompile()
    return options, extended


def sinks_of(options: dict[str, Any], captures: Sequence[Any]) -> Tensor | None:
    return captures[options["SINKS"]] if "SINKS" in options else None


def after_dropout(
    x: Tensor, options: dict[str, Any], captures: Sequence[Any]
) -> Tensor:
    """``x`` has an entry for each pair."""
    if "DROPOUT_KEYS" not in options:
        return x
    queries, keys = (captures[options[name]].long() for name in NAMES[1:])
    products = (queries.unsqueeze(-1) * keys.unsqueeze(-2)).to(torch.int32)
    is_kept = products > options["DROPOUT_THRESHOLD"]
    return torch.where(is_kept, x * options["DROPOUT_SCALE"], 0)


def softmax(
    options: dict[str, Any], scores: Tensor, captures: Sequence[Any]
) -> tuple[Tensor, Tensor]:
    """The weights and the natural logsumexp."""
    keys = scores.size(-1)
    if (sinks := sinks_of(options, captures)) is not None:
        # A sink is the score of one more key, whose value is zero.
        column = sinks.to(scores.dtype).view(-1, 1, 1).expand(*scores.shape[:-1], 1)
        scores = torch.cat([scores, column], -1)
    weights, logsumexp = plain_softmax(scores)
    return after_dropout(weights.narrow(-1, 0, keys), options, captures), logsumexp


def has_extras(options: dict[str, Any]) -> bool:
    return any(name in options for name in NAMES)


def with_sinks_gradient(
    gradients: Sequence[Tensor | None],
    options: dict[str, Any],
    captures: Sequence[Any],
    logsumexp: Tensor,
    delta: Tensor,
) -> tuple[Tensor | None, ...]:
    """``delta`` is each row's out · grad_out, less the gradient of its natural ``logsumexp``."""
    gradients = list(gradients)
    if (sinks := sinks_of(options, captures)) is not None:
        weights = (sinks.unsqueeze(-1) - logsumexp).exp()
        terms = torch.where(logsumexp.isneginf(), 0, weights * delta)
        gradients[options["SINKS"]] = -terms.sum((0, 2)).to(sinks.dtype)
    return tuple(gradients)
