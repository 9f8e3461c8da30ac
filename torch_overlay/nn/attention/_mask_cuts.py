"""Cuts a BlockMask down to some rows, heads or queries, and says for which its lists hold."""

import functools
from collections.abc import Sequence
from typing import Any, TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.attention._block_mask_pytree import assemble, attributes_of
from torch.nn.attention._captures import Mod, split_captures
from torch.nn.attention._mask_shard import MaskShard, POSITIONS, set_shard
from torch.nn.attention._traced_mod import reads_argument


if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


ROWS, HEADS = 0, 1


def _from_row(
    mask_mod: Mod, first: Any, b: Tensor, h: Tensor, i: Tensor, j: Tensor
) -> Tensor:
    return mask_mod(b + first, h, i, j)


def uncut_rows(mask: "BlockMask") -> tuple[Mod, Any]:
    """The whole batch's function, and where in that batch the mask starts."""
    mod = mask.mask_mod
    if isinstance(mod, functools.partial) and mod.func is _from_row:
        return mod.args[0], mod.args[1]
    return mod, 0


def tables_along(mask: "BlockMask", dim: int) -> dict[str, Tensor]:
    """The attributes that have entries for rows, or for heads."""
    attributes, names = attributes_of(mask), list(mask._TENSOR_ATTRS)
    shard = mask._shard
    if dim == ROWS and shard is not None and shard.query_positions.dim() == 2:
        names += POSITIONS
    return {
        name: attributes[name] for name in names if attributes.get(name) is not None
    }


def cut(
    mask: "BlockMask",
    shard: MaskShard,
    rows: Any = None,
    heads: Any = None,
    shares_graph: bool = False,
) -> "BlockMask":
    """The mask of so many rows and heads, from the shard's first ones. None keeps all.

    With ``shares_graph``, for rows alone, the first is a tensor: one graph then serves all parts.
    """
    attributes, first_row = attributes_of(mask), shard.first_row
    for dim, first, size in ((ROWS, first_row, rows), (HEADS, shard.first_head, heads)):
        for name in tables_along(mask, dim) if size is not None else ():
            if attributes[name].size(dim) > 1:
                attributes[name] = (
                    attributes[name].narrow(dim, first, size).contiguous()
                )
    if shares_graph:
        whole, earlier = uncut_rows(mask)
        device = mask.kv_indices.device
        offset = torch.full((), first_row, dtype=torch.int32, device=device)
        mod: Mod = functools.partial(_from_row, whole, offset + earlier)
    else:
        whole, first_head = mask.mask_mod, shard.first_head
        mod = lambda b, h, i, j: whole(b + first_row, h + first_head, i, j)
    return assemble(type(mask), {**attributes, "mask_mod": mod})


def spans_ranks(mask: "BlockMask") -> bool:
    return mask._shard is not None and mask._shard.exchange is not None


def lists_depend_on(mask: "BlockMask", dim: int) -> bool:
    """Whether the lists summarize a function that may tell rows, or heads, apart."""
    if spans_ranks(mask):
        return mask._shard.exchange.read_indices[dim]
    if not getattr(mask, "_from_mask_mod", False):
        return False
    program = split_captures(mask.mask_mod, mask.kv_indices)[1].program_or_none()
    return program is None or reads_argument(program, dim)


def covers(mask: "BlockMask", dim: int, size: Any) -> bool:
    """Whether the lists hold for a call with so many rows, or heads."""
    return mask.kv_indices.size(dim) >= size or not lists_depend_on(mask, dim)


def rebuilt(mask: "BlockMask", rows: int, heads: int) -> "BlockMask":
    """A mask with new lists from the same function, which keeps its other attributes."""
    from torch.nn.attention.flex_attention import create_block_mask

    if spans_ranks(mask):
        raise ValueError(
            "mask_mod may read b or h, but the ContextParallelPlan knows the keys for "
            "index 0 only. Create its mask with the whole batch's B and H."
        )
    sizes, device = (rows, heads, *mask.seq_lengths), mask.kv_indices.device
    new = create_block_mask(mask.mask_mod, *sizes, device, mask.BLOCK_SIZE)
    return assemble(type(mask), {**attributes_of(mask), **attributes_of(new)})


def pass_on_shard(
    mask: "BlockMask", part: "BlockMask", index: Sequence[Any] = (slice(None),) * 3
) -> None:
    """``part`` has the rows, heads and query blocks of ``index``, and may be cropped."""
    if (shard := mask._shard) is None:
        return
    (length, kv_length), size = part.seq_lengths, mask.BLOCK_SIZE[0]
    queries, keys, exchange = shard.query_positions, shard.key_positions, shard.exchange
    if queries.dim() == 2:
        queries, keys = queries[index[ROWS]], keys[index[ROWS]]
    padded = torch.nn.functional.pad(queries, (0, -queries.size(-1) % size), value=-1)
    blocks = padded.unflatten(-1, (-1, size))[..., index[2], :]
    queries, keys = (
        blocks.flatten(queries.dim() - 1)[..., :length],
        keys[..., :kv_length],
    )
    if exchange is not None and tuple(part.seq_lengths) != tuple(mask.seq_lengths):
        if kv_length != mask.seq_lengths[1] or exchange.head_ranks is not None:
            raise ValueError(
                "The other ranks of the ContextParallelPlan count on these lengths. Cut the "
                "mask of the whole sequence, and plan again."
            )
        brought = exchange.key_length or mask.seq_lengths[0]
        exchange = exchange._replace(key_length=brought)
    shard = MaskShard(
        0, 0, queries.contiguous(), keys.contiguous(), shard.rank, exchange
    )
    set_shard(part, shard, mask.score_mod_positions)
