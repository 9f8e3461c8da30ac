"""BlockMask as a pytree.

Its leaves are the block tables, then the *extent*, then the tensors that mask_mod captures.
The extent is an empty tensor of shape ``(0, q_len, kv_len)``. As a shape, the lengths can be
dynamic under export, and code that maps over the leaves still meets nothing but tensors.
"""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any, TYPE_CHECKING

import torch
import torch.utils._pytree as pytree
from torch import Tensor
from torch.nn.attention._block_mask_spec import dump_context, load_context
from torch.nn.attention._captures import split_captures
from torch.utils.weak import WeakIdKeyDictionary


if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


# Set on a mask whose leaves are stand-ins, such as shapes, proxies or None.
_STAND_INS = "_stand_in_leaves"
_LEAF_TYPES = (Tensor, int, float, torch.SymInt, torch.SymFloat)

# Kept beside the masks, so that flattening leaves them as they are.
_extents = WeakIdKeyDictionary()
_origins = WeakIdKeyDictionary()  # with the function that each is for


def assemble(cls: type, attributes: dict[str, Any]) -> Any:
    """Makes a mask without validating it. Optional attributes default to None."""
    mask: Any = object.__new__(cls)
    for name in (*mask._TENSOR_ATTRS, *mask._CONTEXT_ATTRS):
        setattr(mask, name, None)
    for name, value in attributes.items():
        setattr(mask, name, value)
    return mask


def attributes_of(mask: "BlockMask") -> dict[str, Any]:
    if torch.compiler.is_dynamo_compiling():  # which cannot list an object's attributes
        names = [*mask._TENSOR_ATTRS, *mask._CONTEXT_ATTRS]
        if hasattr(mask, "_from_mask_mod"):
            names.append("_from_mask_mod")
        if mask._shard is not None:
            names += ["_added_attrs", *mask._added_attrs]
        return {name: getattr(mask, name) for name in names}
    attributes = dict(vars(mask))
    attributes.pop("_extent", None)  # which a pickle from release 1 may hold
    return attributes


def _is_same_setting(first: Any, second: Any) -> bool:
    try:
        return first is second or (first == second) is True
    except Exception:  # what users add to a mask need not be comparable
        return False


def _with_dtype_of(old: Tensor, new: Tensor) -> Tensor:
    """Undoes a cast. Rounding a mask's tensors, as for mixed precision, would change its pairs."""
    if new.shape != old.shape:
        return new
    old = old.to(new.device)
    is_cast = ((new == old.to(new.dtype)) | new.isnan()).all()
    is_traced = torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack()
    if is_traced or type(new) is not Tensor or new.is_meta:
        return torch.where(is_cast, old, new.to(old.dtype))
    return old if is_cast else new  # which is then another mask's


class _Context:
    """Some attributes of a mask, and its function, without their tensors.

    ``tables`` names the attributes that are tensors. ``settings`` has the others.
    """

    # For a loaded context, which has seen no tensors.
    leaves: Sequence[Any] = ()
    dtypes: Sequence[Any] = ()
    # With an opaque function, what only this mask and those rebuilt from it share.
    origin: object = None
    # Inside torch.compile, the mask, to give back if no leaf changes.
    mask: Any = None

    def __init__(
        self,
        cls: type,
        tables: tuple[str, ...],
        settings: dict[str, Any],
        template: Any,
    ) -> None:
        self.cls = cls
        self.tables = tables
        self.settings = settings
        self.template = template

    def without_casts(self, leaves: list[Any]) -> list[Any]:
        for k, (leaf, dtype) in enumerate(zip(leaves, self.dtypes)):
            if dtype is not None and isinstance(leaf, Tensor) and leaf.dtype != dtype:
                if leaf.is_floating_point():
                    leaves[k] = _with_dtype_of(self.leaves[k], leaf)
        return leaves

    def restore(self, mask: "BlockMask", leaves: Sequence[Any]) -> "BlockMask":
        """Sets the attributes and the function."""
        for name, value in (*zip(self.tables, leaves), *self.settings.items()):
            setattr(mask, name, value)
        mask.mask_mod = self.template.fill(leaves[len(leaves) - len(self.template) :])
        if self.origin is not None and not torch.compiler.is_dynamo_compiling():
            _origins[mask] = (mask.mask_mod, self.origin)
        return mask

    def __eq__(self, other: object) -> bool:
        if (
            not isinstance(other, _Context)
            or self.tables != other.tables
            or self.settings.keys() != other.settings.keys()
            or not all(
                _is_same_setting(v, other.settings[k]) for k, v in self.settings.items()
            )
        ):
            return False
        ours, theirs = self.template, other.template
        if self.origin is None and other.origin is None:
            return ours == theirs
        if self.origin is other.origin:
            return ours.graph.key == theirs.graph.key
        # What an opaque function read for an earlier mask is gone, unless it was saved.
        return (ours.is_traced() or theirs.is_traced()) and ours == theirs

    def __hash__(self) -> int:
        return hash((self.tables, self.template))

    def __repr__(self) -> str:
        return f"BlockMask({self.settings}, mask_mod={self.template})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Context":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _Context, (self.cls, self.tables, self.settings, self.template)


def _split(
    mask: "BlockMask", attributes: dict[str, Any], extent: list[Tensor]
) -> tuple[list[Any], _Context]:
    tables = {k: v for k, v in attributes.items() if isinstance(v, Tensor)}
    settings = {k: v for k, v in attributes.items() if k not in tables}
    like = extent[0] if extent else mask.kv_indices
    captures, template = split_captures(mask.mask_mod, like, finds_hidden=False)
    leaves = [*tables.values(), *extent, *captures]
    context = _Context(type(mask), tuple(tables), settings, template)
    context.leaves = tuple(leaves)
    context.dtypes = [x.dtype if isinstance(x, Tensor) else None for x in leaves]
    if torch.compiler.is_dynamo_compiling():
        context.mask = mask
    elif template.graph.is_opaque:
        if mask not in _origins or _origins[mask][0] is not mask.mask_mod:
            _origins[mask] = (mask.mask_mod, object())
        context.origin = _origins[mask][1]
    return leaves, context


def split_undeclared(mask: "BlockMask") -> tuple[tuple[Any, ...], _Context]:
    """For ``BlockMask._flatten``: the function, and the attributes that the class does not list."""
    declared = (*mask._TENSOR_ATTRS, *mask._CONTEXT_ATTRS)
    attributes = {k: v for k, v in attributes_of(mask).items() if k not in declared}
    leaves, context = _split(mask, attributes, [])
    return tuple(leaves), context


def join_undeclared(mask: Any, leaves: Sequence[Any], wrapper: Any) -> Any:
    """For ``BlockMask._unflatten``."""
    if (context := wrapper.callable_spec) is None:
        return mask
    return context.restore(mask, context.without_casts(list(leaves)))


def _extent_of(mask: "BlockMask") -> Tensor:
    table, shape = mask.kv_indices, (0, *mask.seq_lengths)
    if torch.compiler.is_dynamo_compiling():
        return table.new_empty(shape)
    # Tracers flatten their inputs several times, and must meet the same tensors.
    lengths, extent = _extents.get(mask, (None, None))
    if lengths is not mask.seq_lengths or extent.device != table.device:
        is_real = type(table) is Tensor and all(type(size) is int for size in shape)
        with (
            torch._C._DisableTorchDispatch() if is_real else nullcontext(),
            torch._C._DisableFuncTorch(),
        ):
            extent = table.new_empty(shape)
        _extents[mask] = (mask.seq_lengths, extent)
    return extent


def _flatten(mask: "BlockMask") -> tuple[list[Any], _Context]:
    if hasattr(mask, _STAND_INS):
        return getattr(mask, _STAND_INS)
    declared = (*mask._TENSOR_ATTRS, *mask._CONTEXT_ATTRS)
    attributes = {
        name: value
        for name, value in {
            **dict.fromkeys(mask._TENSOR_ATTRS),
            **attributes_of(mask),
        }.items()
        if name not in ("mask_mod", "seq_lengths")
        and (value is not None or name not in declared)
    }
    return _split(mask, attributes, [_extent_of(mask)])


class _LeafKey(pytree.GetAttrKey):
    """For a leaf that is no attribute. Export names its input after it, as if it were one."""

    def get(self, mask: Any) -> Any:
        return dict(_flatten_with_keys(mask)[0])[self]


def with_keys(leaves: Sequence[Any], context: _Context) -> tuple[Any, ...]:
    others = ["extent"] * (len(leaves) > len(context.tables) + len(context.template))
    others += [f"captured_{i}" for i in range(len(context.template))]
    keys = [*map(pytree.GetAttrKey, context.tables), *map(_LeafKey, others)]
    return tuple(zip(keys, leaves))


def _flatten_with_keys(mask: "BlockMask") -> tuple[list[Any], _Context]:
    leaves, context = _flatten(mask)
    return list(with_keys(leaves, context)), context


def _unflatten(values: Iterable[Any], context: _Context) -> "BlockMask":
    leaves, count = list(values), len(context.tables)
    if context.mask is not None and all(a is b for a, b in zip(leaves, context.leaves)):
        return context.mask
    if not (
        all(isinstance(leaf, Tensor) for leaf in leaves[: count + 1])
        and leaves[count].dim() >= 3
        and all(isinstance(leaf, _LEAF_TYPES) for leaf in leaves[count + 1 :])
    ):
        tables = dict(zip(context.tables, leaves))
        return assemble(
            context.cls, {**tables, **context.settings, _STAND_INS: (leaves, context)}
        )
    leaves = context.without_casts(leaves)
    extent = leaves[count]
    mask = assemble(context.cls, {"seq_lengths": (extent.shape[-2], extent.shape[-1])})
    if not torch.compiler.is_dynamo_compiling():
        _extents[mask] = (mask.seq_lengths, extent)
    return context.restore(mask, leaves)


def _load_context(dumped: str) -> _Context:
    from torch.nn.attention.flex_attention import BlockMask

    return _Context(BlockMask, *load_context(BlockMask, dumped))


def register_block_mask(cls: type["BlockMask"]) -> None:
    pytree._private_register_pytree_node(
        cls,
        _flatten,
        _unflatten,
        serialized_type_name="torch.nn.attention.flex_attention.BlockMask",
        to_dumpable_context=dump_context,
        from_dumpable_context=_load_context,
        flatten_with_keys_fn=_flatten_with_keys,
    )
    pytree._REPLACEABLE_NODES.add(cls)
