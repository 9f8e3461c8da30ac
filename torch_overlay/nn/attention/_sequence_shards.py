"""Gives a score_mod global positions under the older entry points of context parallelism.

Those once gave it the shard's own, so a score_mod that seems to make up for that keeps them.
"""

import contextlib
import inspect
import types
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.attention._captures import Mod, split_captures
from torch.nn.attention._mask_shard import MaskShard, set_shard
from torch.nn.attention._shard_offsets import (
    KEY_ARGUMENT,
    looks_up_shard,
    offsets_of,
    QUERY_ARGUMENT,
)
from torch.nn.attention._traced_mod import Program, reads_argument


if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


_OWN_OFFSET = (
    "score_mod seems to add this rank's offset, but under context parallelism it gets global "
    "positions. Remove the offset, or set block_mask.score_mod_positions to 'local'. If it is "
    "no such offset, set that to 'global'."
)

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


def attach_positions(
    mask: "BlockMask", rank: int, world_size: int, indices: Tensor | None
) -> None:
    """For a rank's equal share of the queries over all keys, both in the order of ``indices``."""
    length, kv_length = mask.seq_lengths
    device, first = mask.kv_indices.device, rank * length
    if indices is None:
        queries = torch.arange(first, first + length, device=device)
        keys = torch.arange(kv_length, device=device)
    else:
        keys = indices.squeeze(0)
        queries = keys[..., first : first + length]
    queries, keys = (
        x.to(device, torch.int32, copy=True).contiguous() for x in (queries, keys)
    )
    set_shard(mask, MaskShard(0, 0, queries, keys, rank if world_size > 1 else None))


def _trace(score_mod: Mod, query: Tensor) -> tuple[Program | None, Sequence[Any]]:
    captures, template = split_captures(score_mod, query, query.dtype)
    return template.program_or_none(), template.inputs_for(captures)


def _reads(program: Program | None, *arguments: int) -> bool:
    return program is None or any(reads_argument(program, k) for k in arguments)


_has_warned = False


def _warn_of_guessing() -> None:
    global _has_warned
    if not _has_warned:
        _has_warned = True
        warnings.warn(
            "score_mod reads positions, and block_mask is a context-parallel shard. It gets "
            "global ones, unless it is seen to look up a sharded tensor. If it corrects for the "
            "shard itself, the result may be wrong. Set block_mask.score_mod_positions to "
            "'global' or 'local' to say which it takes.",
            stacklevel=2,
        )


# So it warns while compiling too. assume_constant_result would import Dynamo here.
_warn_of_guessing._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _takes_local(score_mod: Mod, mask: Any, query: Tensor) -> bool:
    """Whether score_mod was written for the shard's own positions. Raises if it may be."""
    choice = mask.score_mod_positions
    if choice not in (None, "local", "global"):
        raise ValueError(
            f'score_mod_positions must be "local", "global" or None, but is {choice!r}.'
        )
    rank = mask._shard.rank
    if choice is not None or rank is None:
        return choice == "local"
    program, inputs = _trace(score_mod, query)
    if _reads(program, QUERY_ARGUMENT, KEY_ARGUMENT):
        _warn_of_guessing()
    if program is None:
        return False
    if looks_up_shard(program, inputs, query.size(-2)):
        return True
    first = rank * query.size(-2)
    for offset in offsets_of(program, inputs) if rank else ():
        if isinstance(offset, Tensor):
            torch._assert_async((offset.abs() != first).all(), _OWN_OFFSET)
        elif abs(offset) == first:
            raise ValueError(_OWN_OFFSET)
    return False


def at_global_positions(score_mod: Mod | None, mask: Any, query: Tensor) -> Mod | None:
    if score_mod is None or mask is None or mask._shard is None:
        return score_mod
    # A ContextParallelPlan sees to its own masks.
    if _takes_local(score_mod, mask, query) or mask._shard.exchange is not None:
        return score_mod
    queries = mask._shard.query_positions
    if queries.dim() == 1 or queries.size(0) == query.size(0):
        return mask._shard.globalized(score_mod)
    if _reads(_trace(score_mod, query)[0], QUERY_ARGUMENT, KEY_ARGUMENT):
        raise ValueError(
            f"score_mod reads positions, and block_mask was load-balanced for each of "
            f"{queries.size(0)} rows, but the query has {query.size(0)}. Split the batch "
            "before you shard it, or use a ContextParallelPlan."
        )
    return score_mod


def _may_be_score_mod(argument: object) -> bool:
    """Whether it asks for a score and four indices, or passes on whatever it gets."""
    if isinstance(argument, torch.nn.Module):
        argument = argument.forward
    if not callable(argument) or isinstance(argument, types.BuiltinFunctionType):
        return False
    try:
        parameters = inspect.signature(argument).parameters.values()
    except ValueError:
        return False
    positional = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return sum(p.default is p.empty for p in positional) == 5 or any(
        p.kind is p.VAR_POSITIONAL for p in parameters
    )


def check_has_positions(
    query: Tensor,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    rank: int,
    is_reordered: bool,
) -> None:
    """Takes a module's arguments. Only a mask among them says where its queries lie."""
    from torch.nn.attention.flex_attention import BlockMask

    if any(isinstance(x, BlockMask) for x in (*args, *kwargs.values())):
        return
    score_mod = kwargs.get("score_mod")
    if score_mod is None and len(args) > 3 and _may_be_score_mod(args[3]):
        score_mod = args[3]
    if not callable(score_mod):
        return
    program, inputs = _trace(score_mod, query)
    if program is not None:
        length = query.size(-2)
        if looks_up_shard(program, inputs, length):
            return
        # A number that is the offset by chance is so on one rank, and the others raise.
        knows_queries = not _reads(program, QUERY_ARGUMENT) or any(
            not isinstance(offset, Tensor) and abs(offset) == rank * length
            for offset in offsets_of(program, inputs)
        )
        if knows_queries and not (
            is_reordered and _reads(program, QUERY_ARGUMENT, KEY_ARGUMENT)
        ):
            return
    raise ValueError(
        "score_mod reads positions, which under context parallelism come with the mask. Pass "
        "a block_mask from _context_parallel_shard, made from noop_mask if nothing is hidden. "
        "If the module's fourth argument is no score_mod, pass it by keyword."
    )


def check_not_sharded_for_sdpa(key: Tensor, mask: "BlockMask | None") -> None:
    if (
        _sdpa_shard_lengths
        and (mask is None or mask._shard is None)
        and key.size(-2) in _sdpa_shard_lengths
    ):
        raise NotImplementedError(
            "context_parallel() exchanges keys only for scaled_dot_product_attention, so "
            "flex_attention would see this rank's keys alone. Use a ContextParallelPlan."
        )
