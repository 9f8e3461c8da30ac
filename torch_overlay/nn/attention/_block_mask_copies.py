"""Copies of a BlockMask that take along the tensors that its mask_mod captures."""

import copy
from collections.abc import Callable
from typing import Any, TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.attention._block_mask_pytree import assemble, attributes_of
from torch.nn.attention._captures import Mod, split_captures


if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


def _map_captures(function: Callable[[Tensor], Tensor], mask: "BlockMask") -> Mod:
    leaves, template = split_captures(mask.mask_mod, mask.kv_indices)
    leaves = [function(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    if torch.compiler.is_dynamo_compiling():
        return template.fill(leaves)
    from torch.nn.attention._mod_tracer import UntraceableModError

    try:
        return template.fill(leaves)
    except UntraceableModError:
        # Its tensors are globals and stay where they are. flex_attention checks their device.
        return mask.mask_mod


def map_tensors(function: Callable[[Tensor], Tensor], mask: "BlockMask") -> "BlockMask":
    """A new mask, with ``function`` applied to the tables and the captures."""
    attributes = {
        name: function(value) if isinstance(value, Tensor) else value
        for name, value in attributes_of(mask).items()
    }
    attributes["mask_mod"] = _map_captures(function, mask)
    return assemble(type(mask), attributes)


def moved_input(move: Callable[[Tensor], Tensor], mask: "BlockMask") -> "BlockMask":
    """``map_tensors``, but the same object if nothing moves: models cache by its identity."""
    moved = map_tensors(move, mask)
    is_same = moved.mask_mod is mask.mask_mod and moved.kv_indices is mask.kv_indices
    return mask if is_same else moved


def deep_copy(mask: "BlockMask", memo: dict[int, Any]) -> "BlockMask":
    # deepcopy follows objects and partials, but takes functions as they are.
    duplicate = assemble(type(mask), copy.deepcopy(attributes_of(mask), memo))
    copies = {id(value) for value in memo.values()}
    duplicate.mask_mod = _map_captures(
        lambda tensor: tensor if id(tensor) in copies else copy.deepcopy(tensor, memo),
        duplicate,
    )
    return duplicate
