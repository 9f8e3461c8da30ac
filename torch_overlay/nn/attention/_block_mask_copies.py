"""Copies of a BlockMask that take along the tensors that its mask_mod captures."""

import copy
from collections.abc import Callable
from typing import Any, TYPE_CHECKING

from torch import Tensor
from torch.nn.attention._block_mask_pytree import assemble, attributes_of
from torch.nn.attention._captures import split_captures


if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


def map_tensors(function: Callable[[Tensor], Tensor], mask: "BlockMask") -> "BlockMask":
    """A new mask, with ``function`` applied to the tables and the captures."""
    attributes = {
        name: function(value) if isinstance(value, Tensor) else value
        for name, value in attributes_of(mask).items()
    }
    leaves, template = split_captures(mask.mask_mod, mask.kv_indices)
    attributes["mask_mod"] = template.fill(
        [function(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    )
    return assemble(type(mask), attributes)


def moved_input(move: Callable[[Tensor], Tensor], mask: "BlockMask") -> "BlockMask":
    """``map_tensors``, but the same object if nothing moves: models cache by its identity."""
    moved = map_tensors(move, mask)
    is_same = moved.mask_mod is mask.mask_mod and moved.kv_indices is mask.kv_indices
    return mask if is_same else moved


def deep_copy(mask: "BlockMask", memo: dict[int, Any]) -> "BlockMask":
    attributes = attributes_of(mask)
    mask_mod = attributes.pop("mask_mod", None)
    duplicate = memo[id(mask)] = assemble(type(mask), {})
    vars(duplicate).update(copy.deepcopy(attributes, memo))
    # deepcopy follows objects and partials, so the mask of a model reads the model's copy.
    _, template = split_captures(mask_mod, mask.kv_indices, finds_hidden=False)
    if not template.graph.holds_a_shared_object():
        mask_mod = copy.deepcopy(mask_mod, memo)

    # It takes functions as they are, and with them the tensors in their closures.
    copies = {id(value) for value in memo.values()}

    def copy_of(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or id(leaf) in copies:
            return leaf
        # deepcopy refuses a tensor that was computed with gradients.
        return copy.deepcopy(leaf, memo) if leaf.is_leaf else leaf.clone()

    leaves, template = split_captures(mask_mod, mask.kv_indices, finds_hidden=False)
    duplicate.mask_mod = template.fill([copy_of(leaf) for leaf in leaves])
    return duplicate
