"""Keeps the lookups of a score_mod or mask_mod inside their tables.

The kernels run a score_mod on every pair of a block, also on those that the mask hides, where
an index may well be out of range. The Triton templates do not wrap a negative index either.
"""

import copy
import math
from typing import Any

import sympy

import torch
from torch import fx
from torch._inductor.ir import Subgraph, TensorBox
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V


aten = torch.ops.aten


def index_extents(
    graph: fx.Graph, query: TensorBox, key: TensorBox
) -> dict[fx.Node, sympy.Expr]:
    """The placeholders of the batch, head, query and key, with their numbers of values."""
    placeholders = graph.find_nodes(op="placeholder")
    if placeholders[0].meta["val"].is_floating_point():  # the score
        placeholders = placeholders[1:]
    return dict(zip(placeholders, [*query.get_size()[:3], key.get_size()[2]]))


def _table_of(node: fx.Node) -> fx.Node | None:
    """A node with the shape of the table that ``node`` reads, or adds a gradient to."""
    if node.target is aten.index.Tensor:
        return node.args[0]
    return node if node.target is torch.ops.flex_lib.zeros_and_scatter.default else None


def _either(graph: fx.Graph, flags: list[fx.Node | None]) -> fx.Node | None:
    result = None
    for flag in filter(None, flags):
        result = (
            graph.call_function(aten.logical_or.default, (result, flag))
            if result
            else flag
        )
    return result


def _bounds(index: Any, extents: dict[fx.Node, sympy.Expr]) -> tuple[Any, Any] | None:
    """The lowest and highest value of a sum of the four indices and of numbers."""
    if index in extents:
        return 0, extents[index] - 1
    value = index.meta.get("val") if isinstance(index, fx.Node) else index
    if isinstance(value, (int, torch.SymInt)):
        return 2 * tuple(convert_shape_to_inductor([value]))  # type: ignore[return-value]
    is_sum = getattr(index, "target", None) in (aten.add.Tensor, aten.sub.Tensor)
    if not is_sum or index.kwargs:
        return None
    left, right = (_bounds(arg, extents) for arg in index.args)
    if left is None or right is None:
        return None
    if index.target is aten.sub.Tensor:
        right = -right[1], -right[0]
    return left[0] + right[0], left[1] + right[1]


def _confine_indices(
    node: fx.Node, table: fx.Node, extents: dict[fx.Node, sympy.Expr]
) -> list[fx.Node | None]:
    """Makes ``node`` wrap negative indices, and use 0 for those out of range, which it flags."""

    def op(target: Any, *args: Any) -> fx.Node:
        return node.graph.call_function(target, args)

    indices, flags = list(node.args[1]), []
    sizes = convert_shape_to_inductor(table.meta["val"].shape)
    for dim, (index, size) in enumerate(zip(indices, sizes)):
        if index is None or index.meta["val"].ndim:
            continue
        low, high = map(sympy.sympify, _bounds(index, extents) or (-sympy.oo, sympy.oo))
        holds = V.graph.sizevars.guard_or_false
        is_inside = low.is_finite and holds(low >= -size) and holds(high < size)
        # Leaving an index alone lets Triton vectorize the load, and share it among pairs.
        if is_inside and holds(low >= 0):
            continue
        size = int(size) if size.is_number else size
        from_end = op(aten.add.Tensor, index, size)
        index = op(aten.where.self, op(aten.lt.Scalar, index, 0), from_end, index)
        if is_inside:
            indices[dim] = index
            continue
        outside = _either(
            node.graph, [op(aten.lt.Scalar, index, 0), op(aten.ge.Scalar, index, size)]
        )
        indices[dim] = op(aten.where.self, outside, 0, index)
        flags.append(outside)
    node.update_arg(1, indices)
    return flags


def _inherited_flags(
    node: fx.Node, invalid: dict[fx.Node, fx.Node | None]
) -> list[fx.Node | None]:
    if node.target is not aten.where.self:
        return [invalid.get(source) for source in node.all_input_nodes]
    # The branch that is not taken does no harm.
    condition, *branches = node.args
    flags = [invalid.get(branch) or False for branch in branches]
    if not any(flags):
        return [invalid.get(condition)]
    taken = node.graph.call_function(aten.where.self, (condition, *flags))
    return [invalid.get(condition), taken]


def confine_lookups(subgraph: Subgraph, query: TensorBox, key: TensorBox) -> Subgraph:
    """A score that rests on a lookup out of range becomes NaN, which a mask then hides."""
    if not any(map(_table_of, subgraph.graph_module.graph.nodes)):
        return subgraph
    module = copy.deepcopy(subgraph.graph_module)
    graph = module.graph
    extents = index_extents(graph, query, key)
    *nodes, output = graph.nodes
    (result,) = output.args
    is_score = isinstance(result, fx.Node) and result.meta["val"].is_floating_point()

    invalid: dict[fx.Node, fx.Node | None] = {}
    for node in nodes:
        with graph.inserting_before(node):
            flags = _inherited_flags(node, invalid)
            if table := _table_of(node):
                flags += _confine_indices(node, table, extents)
            if is_score:
                invalid[node] = _either(graph, flags)
    if is_score and invalid[result]:
        with graph.inserting_before(output):
            args = invalid[result], math.nan, result
            output.args = (graph.call_function(aten.where.self, args),)
    return Subgraph(name=subgraph.name, graph_module=module)
