"""BlockMask as a pytree.

Its leaves are the block tables, then the *extent*, then the tensors that mask_mod captures.
The extent is an empty tensor of shape ``(0, q_len, kv_len)``. As a shape, the lengths can be
dynamic under export, and code that maps over the leaves still meets nothing but tensors.
"""

import json
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any, TYPE_CHECKING

import torch
import torch.utils._pytree as pytree
from torch import Tensor
from torch.nn.attention._captures import split_captures, template_of_program
from torch.nn.attention._closure_walk import Walk
from torch.nn.attention._traced_mod import check_program


if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


_FORMAT = 1
# Set on a mask whose leaves are stand-ins, such as shapes, proxies or None.
_STAND_INS = "_stand_in_leaves"
_EXTENT = "_extent"
_LEAF_TYPES = (Tensor, int, float, torch.SymInt, torch.SymFloat)


def assemble(cls: type, attributes: dict[str, Any]) -> Any:
    """Makes a mask without validating it. Optional attributes default to None."""
    mask: Any = object.__new__(cls)
    for name in (*mask._TENSOR_ATTRS, *mask._CONTEXT_ATTRS):
        setattr(mask, name, None)
    for name, value in attributes.items():
        setattr(mask, name, value)
    return mask


class _Context:
    """Everything of a mask but its tensors. ``settings`` has BLOCK_SIZE, and what users added."""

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
        # Inside torch.compile: the leaves and the mask, to give back if no leaf changes.
        self.source: tuple[tuple[Any, ...], Any] | None = None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Context) or self.tables != other.tables:
            return False
        if torch.compiler.is_dynamo_compiling() or all(
            type(value) in (bool, int, type(None)) or name == "BLOCK_SIZE"
            for name, value in (*self.settings.items(), *other.settings.items())
        ):
            return self.settings == other.settings and self.template == other.template
        # Attributes that users added need not be comparable.
        ours, theirs = Walk(self.settings), Walk(other.settings)
        return (
            ours.skeleton == theirs.skeleton
            and all(a is b for a, b in zip(ours.leaves, theirs.leaves))
            and self.template == other.template
        )

    def __hash__(self) -> int:
        return hash((self.tables, self.template))

    def __repr__(self) -> str:
        return f"BlockMask({self.settings}, mask_mod={self.template})"


def attributes_of(mask: "BlockMask") -> dict[str, Any]:
    if torch.compiler.is_dynamo_compiling():  # which cannot list an object's attributes
        names = [*mask._TENSOR_ATTRS, *mask._CONTEXT_ATTRS]
        if hasattr(mask, "_from_mask_mod"):
            names.append("_from_mask_mod")
        if hasattr(mask, "_added_attrs"):  # so a mask may name those that it has gained
            names += ["_added_attrs", *mask._added_attrs]
        return {name: getattr(mask, name) for name in names}
    attributes = dict(vars(mask))
    attributes.pop(_EXTENT, None)
    return attributes


def rebuilt(mask: "BlockMask", rows: int, heads: int) -> "BlockMask":
    """A mask with new tables from the same function, which keeps the attributes it gained."""
    from torch.nn.attention.flex_attention import create_block_mask

    if hasattr(mask, "_exchange_group"):  # which fetches keys by the old tables
        raise ValueError(
            "mask_mod may read b or h, but the ContextParallelPlan knows the keys for "
            "index 0 only. Create its mask with the whole batch's B and H."
        )
    sizes, device = (rows, heads, *mask.seq_lengths), mask.kv_indices.device
    new = create_block_mask(mask.mask_mod, *sizes, device, mask.BLOCK_SIZE)
    return assemble(type(mask), {**attributes_of(mask), **attributes_of(new)})


def _extent_of(mask: "BlockMask") -> Tensor:
    table, shape = mask.kv_indices, (0, *mask.seq_lengths)
    if torch.compiler.is_dynamo_compiling():
        return table.new_empty(shape)
    # Tracers flatten their inputs several times, and must meet the same tensors.
    lengths, extent = vars(mask).get(_EXTENT, (None, None))
    if lengths is not mask.seq_lengths or extent.device != table.device:
        is_real = type(table) is Tensor and all(type(size) is int for size in shape)
        with torch._C._DisableTorchDispatch() if is_real else nullcontext():
            extent = table.new_empty(shape)
        setattr(mask, _EXTENT, (mask.seq_lengths, extent))
    return extent


def _flatten(mask: "BlockMask") -> tuple[list[Any], _Context]:
    if hasattr(mask, _STAND_INS):
        return getattr(mask, _STAND_INS)
    attributes = attributes_of(mask)
    del attributes["mask_mod"], attributes["seq_lengths"]
    tables, leaves, settings = [], [], {}
    for name in mask._TENSOR_ATTRS:
        if (table := attributes.pop(name, None)) is not None:
            tables.append(name)
            leaves.append(table)
    for name, value in attributes.items():
        if isinstance(value, Tensor):
            tables.append(name)
            leaves.append(value)
        elif value is not None or name not in mask._CONTEXT_ATTRS:
            settings[name] = value
    extent = _extent_of(mask)
    captures, template = split_captures(mask.mask_mod, extent)
    leaves = [*leaves, extent, *captures]
    context = _Context(type(mask), tuple(tables), settings, template)
    if torch.compiler.is_dynamo_compiling():
        context.source = (tuple(leaves), mask)
    return leaves, context


def _flatten_with_keys(mask: "BlockMask") -> tuple[list[Any], _Context]:
    leaves, context = _flatten(mask)
    captures = [f"captured_{i}" for i in range(len(context.template))]
    keys = map(pytree.GetAttrKey, [*context.tables, "extent", *captures])
    return list(zip(keys, leaves)), context


def _unflatten(values: Iterable[Any], context: _Context) -> "BlockMask":
    leaves = list(values)
    if context.source and all(a is b for a, b in zip(leaves, context.source[0])):
        return context.source[1]
    count = len(context.tables)
    extent, captures = leaves[count], leaves[count + 1 :]
    attributes = dict(zip(context.tables, leaves))
    attributes.update(context.settings)
    if (
        all(isinstance(leaf, Tensor) for leaf in leaves[: count + 1])
        and extent.dim() >= 3
        and all(isinstance(leaf, _LEAF_TYPES) for leaf in captures)
    ):
        attributes["seq_lengths"] = (extent.shape[-2], extent.shape[-1])
        attributes[_EXTENT] = (attributes["seq_lengths"], extent)
        attributes["mask_mod"] = context.template.fill(captures)
    else:
        attributes[_STAND_INS] = (leaves, context)
    return assemble(context.cls, attributes)


def _dump_context(context: _Context) -> str:
    from torch.nn.attention._mod_tracer import UntraceableModError

    try:
        mask_mod = [context.template.program(), len(context.template)]
    except UntraceableModError as error:
        raise TypeError(
            f"A BlockMask can be saved only if its mask_mod is plain tensor operations: {error}"
        ) from error
    return json.dumps(
        [_FORMAT, context.tables, list(context.settings.items()), mask_mod]
    )


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _load_context(dumped: str) -> _Context:
    from torch.nn.attention.flex_attention import BlockMask

    version, *fields = _as_tuples(json.loads(dumped))
    if version != _FORMAT:
        raise ValueError(
            f"This BlockMask was saved in format {version}, but this PyTorch reads format "
            f"{_FORMAT}. Upgrade PyTorch."
        )
    tables, settings, (program, num_captures) = fields
    check_program(program, num_captures)
    template = template_of_program(program, num_captures)
    return _Context(BlockMask, tables, dict(settings), template)


def register_block_mask(cls: type["BlockMask"]) -> None:
    pytree._private_register_pytree_node(
        cls,
        _flatten,
        _unflatten,
        serialized_type_name="torch.nn.attention.flex_attention.BlockMask",
        to_dumpable_context=_dump_context,
        from_dumpable_context=_load_context,
        flatten_with_keys_fn=_flatten_with_keys,
    )
    pytree._SUPERSEDED_FLATTEN_FNS[cls] = cls._flatten
