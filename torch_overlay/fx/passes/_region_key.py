"""A key that is equal for two regions only if one's compiled code can serve the other."""

from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.graph_module import _get_attr


# Compared by repr, which tells 1 from 1.0 from True, and 0.0 from -0.0.
_LITERALS = (
    type(None),
    int,
    float,
    complex,
    str,
    torch.device,
    torch.dtype,
    torch.layout,
    torch.memory_format,
    torch.SymInt,
    torch.SymFloat,
    torch.SymBool,
)
_MAX_CONSTANT_SIZE = 8  # Larger constants are compared by identity.


class _Identity:
    """Keeps its object alive, so that no other can get the same id."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def region_key(
    gm: GraphModule,
    inputs: list[Node],
    body: list[Node],
    outputs: list[Node],
    configs: dict[str, Any],
) -> Hashable:
    offsets = []
    if any("as_strided" in str(node.target) for node in body):
        values = [node.meta.get("val") for node in inputs]
        offsets = [x.storage_offset() for x in values if isinstance(x, torch.Tensor)]
    return _code_key(gm, inputs, body, outputs), _value_key((configs, offsets))


def _code_key(
    gm: GraphModule, inputs: list[Node], body: Iterable[Node], outputs: list[Node]
) -> Hashable:
    numbers = {node: i for i, node in enumerate(inputs)}

    def reference(node: Node) -> Hashable:
        if node in numbers:
            return "node", numbers[node]
        return _attribute_key(_get_attr(gm, node.target))

    def key(value: Any) -> Hashable:
        return _value_key(value, reference)

    lines: list[Hashable] = [_example_key(node) for node in inputs]
    for node in body:
        target = _get_attr(gm, node.target) if node.op == "call_module" else node.target
        lines.append((node.op, key(target), key(node.args), key(node.kwargs)))
        numbers[node] = len(numbers)
    return tuple(lines), key(outputs)


def _example_key(node: Node) -> Hashable:
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor):
        return _value_key(value)
    if (
        value.layout != torch.strided
        or value.is_nested
        or hasattr(value, "__tensor_flatten__")
    ):
        return _Identity(value)
    return repr(
        (
            value.shape,
            value.stride(),
            value.dtype,
            value.device,
            value.requires_grad,
            value.is_conj(),
            value.is_neg(),
        )
    )


def _attribute_key(value: object) -> Hashable:
    if isinstance(value, GraphModule):
        nodes = value.graph.nodes
        body = (node for node in nodes if node.op not in ("placeholder", "get_attr"))
        return _code_key(value, value.graph.find_nodes(op="placeholder"), body, [])
    if type(value) is torch.Tensor and value.is_cpu:
        if value.numel() <= _MAX_CONSTANT_SIZE:
            return repr((value.tolist(), value.shape, value.dtype))
    return _Identity(value)


def _value_key(value: Any, reference: Any = _Identity) -> Hashable:
    if isinstance(value, Node):
        return reference(value)
    if isinstance(value, _LITERALS):
        return repr(value)
    if isinstance(value, dict):
        return dict, _value_key(list(value.items()), reference)
    if isinstance(value, slice):
        return slice, _value_key((value.start, value.stop, value.step), reference)
    if isinstance(value, (tuple, list)):
        return type(value), *(_value_key(item, reference) for item in value)
    return _Identity(value)
