"""Serializes operator arguments that are tuples of anything, which the schema has no type for.

FlexAttention's mask is such a tuple: sizes, tensors, None and a subgraph. It is stored as a
dict with numbered keys, which needs no new schema version.
"""

from typing import Any

import torch


_LENGTH_KEY = "__tuple_length__"
_OPERATORS = ("flex_attention", "flex_attention_backward")


def encode_tuples(node: torch.fx.Node) -> tuple[Any, ...]:
    """The node's arguments, with its tuples as dicts if its operator needs them back as tuples."""
    if node.target.name() not in _OPERATORS:
        return node.args
    return tuple(
        {_LENGTH_KEY: len(arg), **{str(i): item for i, item in enumerate(arg)}}
        if isinstance(arg, (tuple, list))
        else arg
        for arg in node.args
    )


def decode_tuple(items: dict[str, Any]) -> Any:
    if _LENGTH_KEY not in items:
        return items
    return tuple(items[str(i)] for i in range(items[_LENGTH_KEY]))
