"""Keeps the arithmetic of a score_mod or mask_mod out of float8."""

import copy

import torch
from torch import fx


_CONVERT = torch.ops.prims.convert_element_type.default
_CONSTANTS = (torch.ops.aten.scalar_tensor.default, torch.ops.aten.full.default)


def _is_float8_scalar(node: fx.Node) -> bool:
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor) or value.ndim:
        return False
    return value.is_floating_point() and value.dtype.itemsize == 1


def widen_float8(module: fx.GraphModule) -> fx.GraphModule:
    """Or else type promotion would round whatever meets a float8 value to float8."""
    if not any(map(_is_float8_scalar, module.graph.nodes)):
        return module
    module = copy.deepcopy(module)
    graph = module.graph
    for node in list(filter(_is_float8_scalar, graph.nodes)):
        if node.target in _CONSTANTS:
            node.update_kwarg("dtype", torch.float32)
            continue
        for user in [user for user in node.users if user.op != "output"]:
            with graph.inserting_before(user):
                wide = graph.call_function(_CONVERT, (node, torch.float32))
            user.replace_input_with(node, wide)
    return module
