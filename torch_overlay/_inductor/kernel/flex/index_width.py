"""Gives a score_mod or mask_mod 64-bit indices where 32 bits would overflow.

Eager passes int64 and the Triton templates int32, which ``(q_idx - kv_idx) ** 2`` outgrows at
46,341 tokens.
"""

import copy
from typing import Any

import sympy

import torch
from torch import fx
from torch._inductor.ir import Subgraph, TensorBox
from torch._inductor.virtualized import V

from .lookups import index_extents


aten = torch.ops.aten

# For any other operator, the sum of the operands' bounds will do.
_BOUNDS = {
    aten.remainder: lambda a, b: a if b == 1 else b,  # 1: a divisor of unknown size
    aten.mul: lambda a, b: a * b,
    aten.pow: lambda a, b: a ** sympy.Min(b, 32),
    aten.bitwise_left_shift: lambda a, b: a * 2 ** sympy.Min(b, 32),
    aten.__lshift__: lambda a, b: a * 2 ** sympy.Min(b, 32),
}


def _may_overflow(graph: fx.Graph, query: TensorBox, key: TensorBox) -> bool:
    """Bounds the magnitude of each integer that is computed from an index."""
    bounds = index_extents(graph, query, key)

    def bound(arg: Any) -> sympy.Expr:
        if isinstance(arg, fx.Node):
            if arg in bounds:
                return bounds[arg]
            arg = arg.meta.get("val")
        if isinstance(arg, torch.SymInt):
            return abs(arg.node.expr)
        return sympy.Integer(abs(arg) if isinstance(arg, int) else 1)

    for node in graph.nodes:
        is_int32 = getattr(node.meta.get("val"), "dtype", None) == torch.int32
        if not is_int32 or not any(arg in bounds for arg in node.all_input_nodes):
            continue
        operands = [bound(arg) for arg in node.args]
        rule = _BOUNDS.get(getattr(node.target, "overloadpacket", None))
        bounds[node] = rule(*operands) if rule else sum(operands)
        if rule and not V.graph.sizevars.guard_or_false(bounds[node] < 2**31):
            return True
    return False


def widen_indices(subgraph: Subgraph, query: TensorBox, key: TensorBox) -> Subgraph:
    if not _may_overflow(subgraph.graph_module.graph, query, key):
        return subgraph
    module = copy.deepcopy(subgraph.graph_module)
    graph = module.graph
    for index in index_extents(graph, query, key):
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            convert = torch.ops.prims.convert_element_type.default
            wide = graph.call_function(convert, (index, torch.int64))
        index.replace_all_uses_with(wide)
        wide.update_arg(0, index)
    return Subgraph(name=subgraph.name, graph_module=module)
