"""Pickles a BlockMask with its mask_mod as a traced program, which loads without running code.

``torch.load`` imports this module, so it imports little. The name and the arguments of
``_rebuild_block_mask`` are in users' files.
"""

import io
import pickle
from typing import Any, TYPE_CHECKING

from torch import Tensor


if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


_FORMAT = 1
# FlexAttention recognises these by identity.
_NAMED_MASK_MODS = ("noop_mask", "_sliced_mask_mod_error")
# The only one that torch.load(weights_only=True) reads, and torch.save's default.
_WEIGHTS_ONLY_PROTOCOL = 2


class _DryRunPickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> int | None:
        return 0 if isinstance(value, Tensor) else None


def _can_pickle(value: Any) -> bool:
    try:
        _DryRunPickler(io.BytesIO()).dump(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    return True


def reduce_block_mask(mask: "BlockMask", protocol: int) -> Any:
    from torch.nn.attention import flex_attention
    from torch.nn.attention._block_mask_pytree import attributes_of
    from torch.nn.attention._captures import split_captures
    from torch.nn.attention._mod_tracer import UntraceableModError

    cls, attributes = type(mask), attributes_of(mask)
    mask_mod = attributes.pop("mask_mod")
    leaves, template = split_captures(mask_mod, mask.kv_indices)
    # Where pickle can carry the function whole, the receiver gets the same kind of object.
    keeps_function = (
        protocol > _WEIGHTS_ONLY_PROTOCOL and not template.has_shared_leaves
    )
    if hasattr(cls, "__setstate__") or (keeps_function and _can_pickle(mask_mod)):
        return object.__reduce_ex__(mask, protocol)

    names = [
        name for name in _NAMED_MASK_MODS if getattr(flex_attention, name) is mask_mod
    ]
    try:
        stored = names[0] if names else (template.program(), leaves)
    except UntraceableModError as error:
        if _can_pickle(mask_mod):
            return object.__reduce_ex__(mask, protocol)
        raise pickle.PicklingError(
            f"Cannot save this BlockMask: its mask_mod is not plain tensor operations ({error}). "
            "Rewrite it so, or define it at the top level of a module."
        ) from error
    attributes = {
        name: value
        for name, value in attributes.items()
        if value is not None or name not in (*cls._TENSOR_ATTRS, *cls._CONTEXT_ATTRS)
    }
    subclass = None if cls is flex_attention.BlockMask else cls
    return _rebuild_block_mask, (_FORMAT, attributes, stored, subclass)


def _rebuild_block_mask(version: int, *fields: Any) -> "BlockMask":
    from torch.nn.attention import flex_attention
    from torch.nn.attention._block_mask_pytree import assemble
    from torch.nn.attention._traced_mod import check_program, TracedMaskMod

    if version != _FORMAT:
        raise ValueError(
            f"This BlockMask was saved in format {version}, but this PyTorch reads format "
            f"{_FORMAT}. Upgrade PyTorch."
        )
    attributes, stored, subclass = fields
    cls = subclass or flex_attention.BlockMask
    if not issubclass(cls, flex_attention.BlockMask) or any(
        n.startswith("__") for n in attributes
    ):
        raise ValueError(
            "This is not a BlockMask that PyTorch saved. Save the mask again."
        )
    if stored in _NAMED_MASK_MODS:
        mask_mod = getattr(flex_attention, stored)
    else:
        program, inputs = stored
        check_program(program, len(inputs))
        mask_mod = TracedMaskMod(program, inputs)
    return assemble(cls, {**attributes, "mask_mod": mask_mod})
