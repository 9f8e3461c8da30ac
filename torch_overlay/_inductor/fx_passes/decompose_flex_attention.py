"""Lowers the CPU FlexAttention calls that the C++ template cannot serve.

The template has no logsumexp and no backward. Those calls are replaced by the operations of
the eager implementation, which Inductor then fuses like any others. As in eager, the scores
are materialized, so memory is quadratic in the sequence length.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import fx
from torch._higher_order_ops.flex_attention import (
    flex_attention,
    flex_attention_backward,
    sdpa_dense,
    sdpa_dense_backward,
)
from torch._inductor.pattern_matcher import fwd_only
from torch._inductor.virtualized import V
from torch._subclasses.functional_tensor import dispatch_functionalize


_KERNEL_OPTIONS_ARG = 6
_LOGSUMEXP_OUTPUT = 1


class _BatchableSubgraph(fx.Interpreter):
    """Runs a decomposed score_mod or mask_mod with aten's operators.

    The eager implementation vmaps its subgraphs, and prims have no batching rules.
    """

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch.ops.prims.convert_element_type.default:
            # Its impl_aten writes with a prim that cannot be functionalized.
            return args[0].to(args[1])
        return getattr(target, "impl_aten", target)(*args, **kwargs)

    def output(self, target: Any, args: Any, kwargs: Any) -> Any:
        # vmap matches out_dims against a plain list, not FX's immutable one.
        return list(args[0]) if isinstance(args[0], (list, tuple)) else args[0]


def _is_on_cpu(node: fx.Node) -> bool:
    return node.args[0].meta["val"].device.type == "cpu"


def _needs_logsumexp(node: fx.Node) -> bool:
    # A backward for score_mod's captures alone reads it without having asked for it.
    return node.args[_KERNEL_OPTIONS_ARG]["OUTPUT_LOGSUMEXP"] or any(
        user.target is operator.getitem and user.args[1] == _LOGSUMEXP_OUTPUT
        for user in node.users
    )


def _trace(
    gm: fx.GraphModule, node: fx.Node, dense: Callable[..., Any], inputs: list[fx.Node]
) -> fx.GraphModule:
    """Traces ``dense`` on the node's arguments. The graph returns the flattened outputs."""
    promised = pytree.tree_leaves(node.meta["val"])

    def run(*values: Any) -> list[Any]:
        env = dict(zip(inputs, values))

        def load(arg: fx.Node) -> Any:
            if arg in env:
                return env[arg]
            return _BatchableSubgraph(gm.get_submodule(arg.target)).run

        outputs = pytree.tree_leaves(dense(*fx.node.map_arg(node.args, load)))
        # The eager logsumexp of float64 inputs is wider than the operator declares.
        return [
            None if out is None or val is None else out.to(val.dtype)
            for out, val in zip(outputs, promised, strict=True)
        ]

    with V.fake_mode, torch.no_grad():
        return fwd_only(dispatch_functionalize(run), [n.meta["val"] for n in inputs])


def _replace_outputs(node: fx.Node, values: Any) -> None:
    """Replaces the getitems of a nested tuple with its new elements."""
    if isinstance(values, (tuple, list)):
        for user in list(node.users):
            _replace_outputs(user, values[user.args[1]])
    else:
        node.replace_all_uses_with(values)
    node.graph.erase_node(node)


def _is_subgraph(gm: fx.GraphModule, node: fx.Node) -> bool:
    return node.op == "get_attr" and isinstance(
        operator.attrgetter(node.target)(gm), fx.GraphModule
    )


def _decompose(gm: fx.GraphModule, node: fx.Node, dense: Callable[..., Any]) -> None:
    subgraphs = [n for n in node.all_input_nodes if _is_subgraph(gm, n)]
    inputs = [n for n in node.all_input_nodes if n not in subgraphs]
    traced = _trace(gm, node, dense, inputs)

    for constant in traced.graph.find_nodes(op="get_attr"):
        name = f"{node.name}{constant.target}"
        gm.register_buffer(name, getattr(traced, constant.target))
        constant.target = name
    placeholders = traced.graph.find_nodes(op="placeholder")
    with gm.graph.inserting_before(node):
        outputs = gm.graph.graph_copy(traced.graph, dict(zip(placeholders, inputs)))

    _replace_outputs(
        node, pytree.tree_unflatten(outputs, pytree.tree_structure(node.meta["val"]))
    )
    for subgraph in subgraphs:
        if not subgraph.users:
            gm.graph.erase_node(subgraph)


def decompose_cpu_flex_attention(gm: fx.GraphModule) -> None:
    for node in gm.graph.find_nodes(op="call_function", target=flex_attention):
        if _is_on_cpu(node) and _needs_logsumexp(node):
            _decompose(gm, node, sdpa_dense)
    for node in gm.graph.find_nodes(op="call_function", target=flex_attention_backward):
        if _is_on_cpu(node):
            _decompose(gm, node, sdpa_dense_backward)
