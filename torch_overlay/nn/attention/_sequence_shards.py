"""What flex_attention does differently when a rank holds a shard of the sequence.

A mask for such a shard knows the global position of each query and key. Its positions are
int32 tensors of shape ``(length,)`` or ``(batch, length)``, with -1 for padding.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.attention._captures import Mod, split_captures
from torch.nn.attention._traced_mod import reads_argument


if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


_QUERY_ARGUMENT, _KEY_ARGUMENT = 3, 4  # of a score_mod

# The lengths of the buffers that an active context_parallel() has sharded.
_sdpa_shard_lengths: tuple[int, ...] = ()


@contextlib.contextmanager
def sharded_for_sdpa(lengths: Iterable[int]) -> Iterator[None]:
    global _sdpa_shard_lengths
    previous, _sdpa_shard_lengths = _sdpa_shard_lengths, tuple(lengths)
    try:
        yield
    finally:
        _sdpa_shard_lengths = previous


def attach(mask: "BlockMask", **attributes: Any) -> None:
    """Adds attributes that also follow the copies made inside torch.compile."""
    names = tuple(dict.fromkeys([*getattr(mask, "_added_attrs", ()), *attributes]))
    for name, value in {**attributes, "_added_attrs": names}.items():
        setattr(mask, name, value)


def attach_positions(mask: "BlockMask", rank: int, indices: Tensor | None) -> None:
    """For a rank's equal share of the queries over all keys, both in the order of ``indices``."""
    length, kv_length = mask.seq_lengths
    device, first = mask.kv_indices.device, rank * length
    if indices is None:
        queries = torch.arange(first, first + length, device=device)
        keys = torch.arange(kv_length, device=device)
    else:
        keys = indices.squeeze(0)
        queries = keys[..., first : first + length]
    attach(
        mask,
        _query_positions=queries.to(device, torch.int32, copy=True).contiguous(),
        _key_positions=keys.to(device, torch.int32, copy=True).contiguous(),
    )


def is_shard(mask: "BlockMask | None") -> bool:
    return hasattr(mask, "_query_positions")


def _reads_positions(score_mod: Mod, query: Tensor) -> bool:
    program = split_captures(score_mod, query, query.dtype)[1].program_or_none()
    return (
        program is None
        or reads_argument(program, _QUERY_ARGUMENT)
        or reads_argument(program, _KEY_ARGUMENT)
    )


def at_global_positions(score_mod: Mod | None, mask: Any, query: Tensor) -> Mod | None:
    if score_mod is None or not is_shard(mask):
        return score_mod
    queries, keys = mask._query_positions, mask._key_positions
    if queries.dim() == 1:
        return lambda score, b, h, i, j: score_mod(
            score, b, h, queries[i].clamp(min=0), keys[j].clamp(min=0)
        )
    if queries.size(0) == query.size(0):
        return lambda score, b, h, i, j: score_mod(
            score, b, h, queries[b, i], keys[b, j]
        )
    if _reads_positions(score_mod, query):
        raise ValueError(
            f"score_mod reads positions, and block_mask was load-balanced for each of "
            f"{queries.size(0)} rows, but the query has {query.size(0)}. Split the batch "
            "before you shard it, or use a ContextParallelPlan."
        )
    return score_mod


def check_has_positions(
    query: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    """Takes a module's arguments. Only a mask among them says where its queries lie."""
    from torch.nn.attention.flex_attention import BlockMask

    score_mod = kwargs.get("score_mod", args[3] if len(args) > 3 else None)
    if (
        callable(score_mod)
        and not any(isinstance(x, BlockMask) for x in (*args, *kwargs.values()))
        and _reads_positions(score_mod, query)
    ):
        raise ValueError(
            "score_mod reads positions, which under context parallelism come with the mask. Pass "
            "a block_mask from _context_parallel_shard, made from noop_mask if nothing is hidden."
        )


def check_not_sharded_for_sdpa(key: Tensor, mask: "BlockMask | None") -> None:
    if (
        _sdpa_shard_lengths
        and not is_shard(mask)
        and key.size(-2) in _sdpa_shard_lengths
    ):
        raise NotImplementedError(
            "context_parallel() exchanges keys only for scaled_dot_product_attention, so "
            "flex_attention would see this rank's keys alone. Use a ContextParallelPlan."
        )
