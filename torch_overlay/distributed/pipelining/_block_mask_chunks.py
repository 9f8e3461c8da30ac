"""Splits a BlockMask into microbatches, and merges them again."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention._block_mask_pytree import assemble, attributes_of
from torch.nn.attention._captures import split_captures
from torch.nn.attention._mask_cuts import (  # noqa: F401 (pickles name _from_row here)
    _from_row,
    covers,
    cut,
    rebuilt,
    ROWS,
    tables_along,
    uncut_rows,
)
from torch.nn.attention._mask_shard import MaskShard
from torch.nn.attention._traced_mod import indexed_dims, reads_argument
from torch.nn.attention.flex_attention import BlockMask
from torch.utils._pytree import tree_flatten, tree_unflatten


def is_mask(value: Any) -> bool:
    return isinstance(value, BlockMask)


def without_masks(values: Sequence[Any]) -> tuple[Any, ...]:
    """The inputs of a stage that have a shape and may have a gradient."""
    return tuple(value for value in values if not is_mask(value))


def take_rows(mask: BlockMask, start: int, stop: int | None) -> BlockMask:
    rows = (mask.kv_num_blocks.size(ROWS) if stop is None else stop) - start
    return cut(mask, MaskShard(first_row=start), rows, shares_graph=True)


def _tells_rows_apart(mask: BlockMask, batch_size: int | None) -> bool:
    """Whether a mask with one row of tables still has a function of the whole batch's rows."""
    leaves, template = split_captures(mask.mask_mod, mask.kv_indices)
    if (program := template.program_or_none()) is None:
        return batch_size is not None
    # A function that holds fewer rows than the batch was written for one microbatch.
    return reads_argument(program, ROWS) and all(
        dim is None or leaf.size(dim) >= (batch_size or 2)
        for i, leaf in enumerate(leaves)
        for dim in indexed_dims(program, i, ROWS)
    )


def split_mask(
    mask: BlockMask, num_chunks: int, batch_size: int | None
) -> list[BlockMask]:
    """Cuts the rows as ``torch.tensor_split`` does. ``batch_size`` is None if no input shows it."""
    rows = mask.kv_num_blocks.size(0)
    if rows == 1:
        if num_chunks == 1 or not _tells_rows_apart(mask, batch_size):
            return [mask] * num_chunks
        if batch_size is None:
            raise ValueError(
                "Cannot split this BlockMask: it was built for batch size 1 or None but its "
                "mask_mod reads b, and no other input of this stage shows the batch size. "
                "Build it with B set to the batch size."
            )
        rows = batch_size
        if not covers(mask, ROWS, rows):
            mask = rebuilt(mask, rows, mask.shape[1])
    size, larger = divmod(rows, num_chunks)
    bounds = [i * size + min(i, larger) for i in range(num_chunks + 1)]
    return [take_rows(mask, start, stop) for start, stop in itertools.pairwise(bounds)]


def split_masks_within(
    value: Any, num_chunks: int, batch_size: int | None
) -> list[Any]:
    """Replicates a value, except for the whole batch's masks in a dataclass."""
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return [value] * num_chunks

    def split(leaf: Any) -> list[Any]:
        if not is_mask(leaf):
            return split_masks_within(leaf, num_chunks, batch_size)
        rows = leaf.kv_num_blocks.size(0)
        if batch_size is None and rows > 1 and num_chunks > 1:
            raise ValueError(
                f"Cannot tell whether the BlockMask in {type(value).__name__} is for the whole "
                "batch or for one microbatch. Pass it as an argument of its own."
            )
        is_for_one_microbatch = rows not in (1, batch_size)
        return (
            [leaf] * num_chunks
            if is_for_one_microbatch
            else split_mask(leaf, num_chunks, batch_size)
        )

    chunks = [value] * num_chunks
    for field in dataclasses.fields(value):
        leaves, spec = tree_flatten(getattr(value, field.name, None), is_leaf=is_mask)
        for i, chunk_leaves in enumerate(zip(*map(split, leaves))):
            if any(new is not old for new, old in zip(chunk_leaves, leaves)):
                chunks[i] = copy.copy(chunks[i])
                object.__setattr__(
                    chunks[i], field.name, tree_unflatten(chunk_leaves, spec)
                )
    return chunks


def _is_same_function(
    first: Callable[..., Tensor], second: Callable[..., Tensor]
) -> bool:
    if first is second:
        return True
    (ours, our_template), (theirs, their_template) = (
        split_captures(mod, torch.empty(0)) for mod in (first, second)
    )
    return our_template == their_template and all(map(torch.equal, ours, theirs))


def merge_masks(chunks: Sequence[BlockMask]) -> BlockMask:
    mask_mods, first_rows = zip(*map(uncut_rows, chunks))
    starts = [int(row) for row in first_rows]
    rows = [chunk.kv_num_blocks.size(0) for chunk in chunks]
    tables = [tables_along(chunk, ROWS) for chunk in chunks]
    is_consecutive = starts == list(itertools.accumulate(rows[:-1], initial=starts[0]))
    shares_tables = (
        set(rows) == {1}
        and starts == sorted(starts)
        and all(
            torch.equal(table, tables[0][name])
            for t in tables
            for name, table in t.items()
        )
    )
    if not (is_consecutive or shares_tables) or not all(
        _is_same_function(mask_mods[0], mod) for mod in mask_mods
    ):
        raise ValueError(
            "Cannot merge these BlockMasks: they are not the microbatches of one mask, in order. "
            "Leave them out of the output, and build the whole batch's mask instead."
        )
    attributes = attributes_of(chunks[0])
    if is_consecutive:
        attributes.update(
            {name: torch.cat([t[name] for t in tables]) for name in tables[0]}
        )
    if starts[0] == 0:
        attributes["mask_mod"] = mask_mods[0]
    return assemble(type(chunks[0]), attributes)
