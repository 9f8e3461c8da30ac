"""Keeps the arithmetic of a score_mod or mask_mod out of float8."""

import copy

import torch
from torch import fx
from torch.utils._ordered_set import OrderedSet


_CONVERT = torch.ops.prims.convert_element_type.default


def _dtype(node: fx.Node) -> torch.dtype | None:
    return getattr(node.meta.get("val"), "dtype", None)


def _is_float8(node: fx.Node) -> bool:
    dtype = _dtype(node)
    return dtype is not None and dtype.is_floating_point and dtype.itemsize == 1


def _promotes(node: fx.Node, narrow: OrderedSet[fx.Node]) -> bool:
    """Whether it computes with something that float8 may not hold."""
    if torch.Tag.pointwise not in getattr(node.target, "tags", ()):
        return False
    if any(x not in narrow and _dtype(x) != torch.bool for x in node.all_input_nodes):
        return node.target is not _CONVERT
    # A comparison rounds its number in eager too.
    has_number = any(isinstance(x, (int, float)) for x in node.args)
    return has_number and _dtype(node) != torch.bool


def widen_float8(module: fx.GraphModule) -> fx.GraphModule:
    """Or else type promotion would round whatever meets a float8 value to float8."""
    if not any(map(_is_float8, module.graph.nodes)):
        return module
    module = copy.deepcopy(module)
    graph = module.graph
    narrow = OrderedSet[fx.Node]()
    for node in list(graph.nodes):
        if _promotes(node, narrow):
            for source in filter(narrow.__contains__, node.all_input_nodes):
                with graph.inserting_before(node):
                    wide = graph.call_function(_CONVERT, (source, torch.float32))
                node.replace_input_with(source, wide)
        elif _is_float8(node):
            narrow.add(node)
    return module
