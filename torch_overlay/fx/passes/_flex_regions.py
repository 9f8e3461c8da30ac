"""Spreads ``compile_with_inductor`` from a FlexAttention call to all that belongs to it."""

import operator

import torch
from torch.fx import GraphModule, Node
from torch.fx.graph_module import _get_attr
from torch.fx.passes._effects import is_view


_KEY = "compile_with_inductor"
# Besides views, these can stand between a forward's output and the saved tensor.
_COPIES = (
    operator.getitem,
    torch.ops.aten.clone.default,
    torch.ops.aten._to_copy.default,
)
_OUT_ARGUMENT = 3


def _copy_annotation(source: Node, target: Node) -> None:
    annotations = source.meta.get("custom") or {}
    if _KEY in annotations:
        # A new dict, since nodes share theirs. The target's own annotation wins.
        own = target.meta.get("custom") or {}
        target.meta["custom"] = {_KEY: annotations[_KEY], **own}


def annotate_flex_attention_backward(gm: GraphModule) -> None:
    """Gives each backward the annotation of the forward whose output it reads."""
    from torch._higher_order_ops import flex_attention, flex_attention_backward

    for backward in gm.graph.find_nodes(
        op="call_function", target=flex_attention_backward
    ):
        source = backward.args[_OUT_ARGUMENT]
        while is_view(source) or source.target in _COPIES:
            source = source.args[0]
        if source.target is flex_attention:
            _copy_annotation(source, backward)
            _annotate_results(backward)
            _annotate_subgraphs_of(gm, backward)


def _annotate_results(node: Node) -> None:
    for user in node.users:
        if user.target is operator.getitem:
            _copy_annotation(node, user)
            _annotate_results(user)


def _annotate_subgraphs_of(gm: GraphModule, node: Node) -> None:
    for argument in node.all_input_nodes:
        if argument.op == "get_attr":
            if isinstance(_get_attr(gm, argument.target), GraphModule):
                _copy_annotation(node, argument)


def annotate_subgraphs(gm: GraphModule) -> None:
    """Annotates the subgraphs of annotated calls, which are compiled as parts of them."""
    for node in gm.graph.nodes:
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            _annotate_subgraphs_of(gm, node)
