"""flex_attention under the mask of a ContextParallelPlan. Dynamo traces all of this."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention._block_mask_pytree import assemble, attributes_of
from torch.nn.attention._mask_cuts import covers, cut, HEADS, tables_along
from torch.nn.attention._mask_shard import Exchange, MaskShard, set_shard
from torch.nn.attention.flex_attention import (
    AuxOutput,
    AuxRequest,
    BlockMask,
    flex_attention,
)

from ._exchange import fetch_keys
from ._heads import (
    calls_of,
    heads_for_tokens,
    key_span,
    query_spans,
    Span,
    tokens_for_heads,
)
from ._prefetch import finish_fetch, start_fetch
from ._refetch import with_refetch


# True of the whole mask, these need not be of a shard with padding and reordered keys.
_VOID_PROMISES = ("ROWS_GUARANTEED_SAFE", "BLOCKS_ARE_CONTIGUOUS")


def _check_call(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, ranks: int
) -> None:
    exchange, length = mask._shard.exchange, mask.seq_lengths[0]
    keys = length if exchange.key_length is None else exchange.key_length
    for name, x, tokens in (
        ("query", query, length),
        ("key", key, keys),
        ("value", value, keys),
    ):
        if x.size(2) * ranks != tokens:
            raise ValueError(
                f"block_mask comes from a ContextParallelPlan with {tokens // ranks} tokens a "
                f"rank, but {name} has shape {tuple(x.shape)}. Cut the inputs with plan.shard."
            )
    if key.device != exchange.routes.device:
        raise ValueError(
            f"block_mask is on {exchange.routes.device}, but key is on {key.device}. "
            "Move the mask with block_mask.to(key.device), or build it there."
        )
    for dim, (index, size) in enumerate((("b", "B"), ("h", "H"))):
        if not covers(mask, dim, query.size(dim)):
            raise ValueError(
                f"mask_mod may read {index}, but the plan knows the keys for {size}="
                f"{mask.kv_indices.size(dim)} only. Create the mask with the query's {size}."
            )


def _after_exchange(mask: Any, heads: int, key_heads: int) -> dict[str, Any]:
    """The attributes of the mask of the fetched keys, with lists for each head or for all."""
    attributes = {
        k: v for k, v in attributes_of(mask).items() if k not in mask._added_attrs
    }
    if 1 < (have := mask.kv_indices.size(HEADS)) < heads:
        for name, table in tables_along(mask, HEADS).items():
            if mask._from_mask_mod:  # whose function then does not read h
                attributes[name] = table[:, :1]
            elif have == key_heads:
                attributes[name] = table.repeat_interleave(heads // have, HEADS)
    local = assemble(type(mask), attributes)
    set_shard(local, MaskShard(*mask._shard[:4]), takes="local")
    return attributes_of(local)


def _for_heads(
    heads: Span, total: int, score_mod: Any, mask: BlockMask, options: dict[str, Any]
) -> tuple[Any, BlockMask, dict[str, Any]]:
    if heads.size == total:
        return score_mod, mask, options
    shard, options = MaskShard(0, heads.start), dict(options)
    if 1 < mask.kv_indices.size(HEADS) < total:
        raise ValueError(
            f"block_mask has lists for {mask.kv_indices.size(HEADS)} heads, but this plan splits "
            f"the query's {total}. Give it lists for each head or key head, or one for all."
        )
    if "SINKS" in options:
        options["SINKS"] = options["SINKS"][heads.start : heads.stop]
    if "DROPOUT" in options:
        dropout = options["DROPOUT"]
        options["DROPOUT"] = type(dropout)(
            *dropout[:3], dropout.first_head + heads.start
        )
    score_mod = None if score_mod is None else shard.globalized(score_mod)
    return score_mod, cut(mask, shard, heads=heads.size), options


def _in_turn(
    attend: Callable[[int, Tensor, Tensor], list[Tensor]],
    keys: Sequence[tuple[Tensor, Tensor]],
    exchange: Exchange,
    length: int,
) -> Iterator[list[Tensor]]:
    """Each call's results. The next call's keys travel meanwhile."""
    route = exchange.routes, exchange.counts, exchange.group, length
    if len(keys) == 1:
        yield attend(0, *fetch_keys(*keys[0], *route))
        return
    ticket, last_result = start_fetch(*keys[0], *route), None
    for n, (key, value) in enumerate(keys):
        ahead = start_fetch(*keys[n + 1], *route) if n + 1 < len(keys) else None
        order = None if ahead is None else ahead.detach(), last_result
        fetched = finish_fetch(ticket, key.detach(), value.detach(), *route, *order)
        results = attend(n, *fetched)
        ticket, last_result = ahead, results[0].detach()
        yield results


def _laid_out_like(x: Tensor, query: Tensor) -> Tensor:
    """Models view the output as they laid out the query."""
    order = [2, 1] if query.stride(1) < query.stride(2) else [1, 2]
    order.insert(len([d for d in (1, 2) if query.stride(d) > query.stride(0)]), 0)
    restore = [order.index(dim) for dim in range(3)]
    return x.permute(*order, 3).contiguous().permute(*restore, 3)


def attend_across_ranks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any,
    mask: Any,
    scale: float | None,
    enable_gqa: bool,
    return_lse: bool,
    kernel_options: Any,
    return_aux: AuxRequest | None,
) -> Any:
    if return_lse and return_aux is not None:
        raise ValueError("Cannot specify both return_lse and return_aux.")
    request = AuxRequest(lse=return_lse) if return_aux is None else return_aux
    exchange = mask._shard.exchange
    machine, rank, ranks = exchange.head_ranks or ("", 0, 1)
    # With dynamic=True, Dynamo makes these symbolic.
    rank, ranks, parts, heads, key_heads = map(
        operator.index, (rank, ranks, exchange.head_groups, query.size(1), key.size(1))
    )
    _check_call(query, key, value, mask, ranks)
    if score_mod is not None and mask.score_mod_positions != "local":
        score_mod = mask._shard.globalized(score_mod)
    attributes, kv_length = _after_exchange(mask, heads, key_heads), mask.seq_lengths[1]
    options = {
        name: option
        for name, option in (kernel_options or {}).items()
        if name not in _VOID_PROMISES
    }

    group, spans = heads // key_heads, query_spans(heads, ranks)
    key_spans = [key_span(span, group) for span in spans]
    calls = calls_of(spans[rank], group, parts)

    def own(x: Tensor, part: Span, held: Span) -> Tensor:
        return x if part == held else x.narrow(1, part.start - held.start, part.size)

    def attend_to_own_heads(
        mask_mod: Any, score_mod: Any, q: Tensor, k: Tensor, v: Tensor
    ) -> tuple[Tensor, ...]:
        local = assemble(type(mask), {**attributes, "mask_mod": mask_mod})

        def attend(n: int, keys: Tensor, values: Tensor) -> list[Tensor]:
            mod, part, part_options = _for_heads(
                calls[n], heads, score_mod, local, options
            )
            inputs = own(q, calls[n], spans[rank]), keys, values, mod, part
            out, aux = flex_attention(
                *inputs, scale, enable_gqa, False, part_options, return_aux=request
            )
            return [x for x in (out, *aux) if x is not None]

        read = [key_span(call, group) for call in calls]
        keys = [(own(k, x, key_spans[rank]), own(v, x, key_spans[rank])) for x in read]
        results = list(_in_turn(attend, keys, exchange, kv_length))
        return tuple([torch.cat(x, 1) if len(x) > 1 else x[0] for x in zip(*results)])

    inputs = [query, key, value]
    if ranks > 1:
        inputs = [
            tokens_for_heads(x, held, machine, rank)
            for x, held in zip(inputs, (spans, key_spans, key_spans))
        ]
    if exchange.refetch and torch.is_grad_enabled():
        out, *stats = with_refetch(
            attend_to_own_heads, mask.mask_mod, score_mod, inputs
        )
    else:
        out, *stats = attend_to_own_heads(mask.mask_mod, score_mod, *inputs)
    if ranks > 1:
        out = heads_for_tokens(out, spans, machine, rank)
        stats = [heads_for_tokens(x, spans, machine, rank).contiguous() for x in stats]
    if ranks > 1 or len(calls) > 1:
        out = _laid_out_like(out, query)

    lse = stats[0] if request.lse else None
    if return_aux is not None:
        return out, AuxOutput(lse, stats[-1] if request.max_scores else None)
    return (out, lse) if return_lse else out
