"""Sinks and dropout in FlexAttention's lowerings.

The decorators take their tensors out of the captures, and put them into the options under their
names, contiguous. A kernel that serves the call must take them from there.
"""

import copy
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._higher_order_ops.flex_attention_extras import has_extras, NAMES
from torch._inductor.ir import ExternKernel, Subgraph, TensorBox
from torch._inductor.kernel.flex.common import freeze_irnodes
from torch._inductor.lowering import lowerings, to_dtype


aten = torch.ops.aten


def _without_last(subgraph: Subgraph, count: int) -> Subgraph:
    """Drops the last inputs, and in a joint graph their gradients."""
    module = copy.deepcopy(subgraph.graph_module)
    graph = module.graph
    output = graph.output_node()
    if isinstance(output.args[0], (list, tuple)):
        output.args = (output.args[0][:-count],)
    for placeholder in graph.find_nodes(op="placeholder")[-count:]:
        graph.erase_node(placeholder)
    return Subgraph(name=subgraph.name, graph_module=module)


def _take_out(
    query: TensorBox, options: dict[str, Any], captures: Sequence[Any]
) -> tuple[dict[str, Any], Sequence[Any]]:
    backend = options.get("BACKEND", "AUTO")
    if backend not in ("AUTO", "TRITON", "HOPPER") or query.get_device().type == "mps":
        raise NotImplementedError(
            f"BACKEND={backend!r} on {query.get_device()} takes neither sinks nor dropout. "
            "Leave BACKEND out, or call flex_attention without torch.compile."
        )

    def plain(x: TensorBox) -> TensorBox:
        x = to_dtype(x, torch.float32) if x.get_dtype().is_floating_point else x
        x = ExternKernel.require_contiguous(x)
        if x.get_layout().offset:
            x = ExternKernel.require_contiguous(ExternKernel.copy_input(x))
        return freeze_irnodes(x)

    extras = {name: plain(captures[options[name]]) for name in NAMES if name in options}
    return options | extras, captures[: -len(extras)]


def pop_inputs(
    options: dict[str, Any], delta: TensorBox | None = None
) -> list[TensorBox]:
    """For the Triton templates, which take them after their other inputs."""
    options.pop("DELTAS", []).append(delta)
    if "SINKS" in options:
        options["HAS_SINKS"] = True
    return [options.pop(name) for name in NAMES if name in options]


def in_forward(lowering: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(lowering)
    def lower(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(lowering).bind(*args, **kwargs).arguments
        options = call["kernel_options"]
        if any(isinstance(options.get(name), int) for name in NAMES):
            captures = call["score_mod_other_buffers"]
            call["kernel_options"], own = _take_out(call["query"], options, captures)
            call["score_mod_other_buffers"] = own
            call["subgraph"] = _without_last(call["subgraph"], len(captures) - len(own))
        return lowering(**call)

    return lower


def _sinks_gradient(
    sinks: TensorBox, logsumexp: TensorBox, delta: TensorBox
) -> TensorBox:
    def op(target: Any, *args: Any) -> TensorBox:
        return lowerings[target](*args)

    exponents = op(aten.mul, op(aten.unsqueeze, sinks, 1), 1 / math.log(2))
    terms = op(aten.mul, op(aten.exp2, op(aten.sub, exponents, logsumexp)), delta)
    terms = op(aten.where, op(aten.eq, logsumexp, -math.inf), 0.0, terms)
    return op(aten.neg, op(aten.sum, terms, [0, 2]))


def in_backward(lowering: Callable[..., Any]) -> Callable[..., Any]:
    """With sinks, the lowering appends its delta to the option ``DELTAS``."""

    @functools.wraps(lowering)
    def lower(*args: Any, **kwargs: Any) -> Any:
        *tensors, score_mod, joint, mask, scale, options, captures, mask_captures = args
        if not has_extras(options):
            return lowering(*args, **kwargs)
        lowered, own = _take_out(tensors[0], options, captures)
        count = len(captures) - len(own)
        # The output and the logsumexp already count the sinks.
        sinks = lowered.pop("SINKS", None)
        deltas: list[TensorBox] = []
        *gradients, captured = lowering(
            *tensors,
            *(_without_last(graph, count) for graph in (score_mod, joint)),
            *(mask, scale, lowered | {"DELTAS": deltas}, own, mask_captures),
        )
        captured = [*captured, *[None] * count]
        if sinks is not None:
            captured[options["SINKS"]] = to_dtype(
                _sinks_gradient(sinks, tensors[4], *deltas),
                captures[options["SINKS"]].get_dtype(),
            )
        return *gradients, tuple(captured)

    return lower
