"""Pickles a BlockMask with its mask_mod as a traced program, which loads without running code.

``torch.load`` imports this module, so it imports little. The name and the arguments of
``_rebuild_block_mask`` are in users' files.
"""

import contextlib
import io
import pickle
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, TYPE_CHECKING

from torch import Tensor
from torch.nn import Module


if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


_FORMAT = 1
# FlexAttention recognises these by identity.
_NAMED_MASK_MODS = ("noop_mask", "_sliced_mask_mod_error")
# The only one that torch.load(weights_only=True) reads, and torch.save's default.
_WEIGHTS_ONLY_PROTOCOL = 2

_pickler: ContextVar[Any] = ContextVar("the pickler of torch.save", default=None)
_unchecked: ContextVar[list["BlockMask"]] = ContextVar("the masks in torch.load's file")


@contextlib.contextmanager
def saving_with(pickler: Any) -> Iterator[None]:
    """For ``torch.save``: lets a mask see which objects are being saved with it."""
    token = _pickler.set(pickler)
    try:
        yield
    finally:
        _pickler.reset(token)


@contextlib.contextmanager
def checking_masks() -> Iterator[None]:
    """For ``torch.load``. Until a file is read to its end, it can still fill or alter a tensor."""
    masks: list[BlockMask] = []
    token = _unchecked.set(masks)
    try:
        yield
    finally:
        _unchecked.reset(token)
    for mask in masks:
        from torch.nn.attention._block_mask_check import check_mask

        check_mask(mask)


def _can_pickle(value: Any, mask_type: type) -> bool:
    class DryRun(pickle.Pickler):
        def persistent_id(self, part: Any) -> int | None:
            # The function may hold a model that holds the mask.
            return 0 if issubclass(type(part), (Tensor, mask_type)) else None

    try:
        DryRun(io.BytesIO()).dump(value)
    except Exception:  # an object may refuse in any way
        return False
    return True


def _keeps_function(graph: Any, protocol: int) -> bool:
    """Whether the receiver should get the same kind of object, if pickle can carry it."""
    shared = graph.shared()
    if graph.holds_a_shared_object() or any(leaf in shared for leaf in graph.leaves):
        return False
    if protocol > _WEIGHTS_ONLY_PROTOCOL:
        return True
    # The mask of a model that is being saved goes on reading that model.
    owners = [
        n.value
        for n in graph.nodes
        if issubclass(type(n.value), Module) and n not in shared
    ]
    saved = pickler.memo.copy() if owners and (pickler := _pickler.get()) else ()
    return any(id(owner) in saved for owner in owners)


def reduce_block_mask(mask: "BlockMask", protocol: int) -> Any:
    from torch.nn.attention import flex_attention
    from torch.nn.attention._block_mask_pytree import attributes_of
    from torch.nn.attention._captures import split_captures
    from torch.nn.attention._mod_tracer import UntraceableModError

    cls, attributes = type(mask), attributes_of(mask)
    if hasattr(cls, "__setstate__") or "mask_mod" not in attributes:
        return object.__reduce_ex__(mask, protocol)
    mask_mod = attributes.pop("mask_mod")
    leaves, template = split_captures(mask_mod, mask.kv_indices)
    if _keeps_function(template.graph, protocol):
        if _can_pickle(mask_mod, flex_attention.BlockMask):
            return object.__reduce_ex__(mask, protocol)

    names = [
        name for name in _NAMED_MASK_MODS if getattr(flex_attention, name) is mask_mod
    ]
    try:
        stored = names[0] if names else (template.program(), leaves)
    except UntraceableModError as error:
        if _can_pickle(mask_mod, flex_attention.BlockMask):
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
    from torch.nn.attention._program_check import check_format
    from torch.nn.attention._traced_mod import TracedMaskMod

    check_format(version, _FORMAT)
    attributes, stored, subclass = fields
    if isinstance(stored, str):
        mask_mod = getattr(flex_attention, stored)
    else:
        mask_mod = TracedMaskMod(*stored)
    cls = subclass or flex_attention.BlockMask
    return assemble(cls, {**attributes, "mask_mod": mask_mod})


def rebuild_untrusted_block_mask(version: Any = None, *fields: Any) -> "BlockMask":
    """What ``_rebuild_block_mask`` stands for under ``weights_only=True``."""
    from torch.nn.attention._block_mask_check import check_mask
    from torch.nn.attention._program_check import check_format, check_names, refuse
    from torch.nn.attention.flex_attention import BlockMask

    check_format(version, _FORMAT)
    attributes, stored, subclass = fields if len(fields) == 3 else (None,) * 3
    cls = BlockMask if subclass is None else subclass
    if (
        not (isinstance(cls, type) and issubclass(cls, BlockMask))
        or type(attributes) is not dict
    ):
        refuse("it is not in the form that PyTorch saves")
    check_names(cls, attributes)
    is_named = type(stored) is str and stored in _NAMED_MASK_MODS
    if not is_named and not (
        type(stored) is tuple and len(stored) == 2 and type(stored[1]) in (list, tuple)
    ):
        refuse("its mask_mod is not a program")
    mask = _rebuild_block_mask(version, *fields)
    if (masks := _unchecked.get(None)) is None:
        check_mask(mask)
    else:
        masks.append(mask)
    return mask
