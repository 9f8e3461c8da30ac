"""Turns flex_attention's ``sinks`` and ``dropout_p`` into options for its operator.

Dropout gives each query and each key of a head an odd 32-bit code, hashed from the seed and its
global indices. A pair is kept if the product of its codes, which wraps, passes a threshold. So
the pattern costs a kernel one multiplication a pair, whichever way it walks the pairs.
"""

from typing import Any, NamedTuple, TYPE_CHECKING

import torch
from torch import Tensor


if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


_WORD = 2**32


class _Dropout(NamedTuple):
    p: float
    seeds: Tensor
    # The global indices of the query's first batch and head.
    first_row: Any = 0
    first_head: Any = 0


def _draw_seeds(*, device: torch.device) -> Tensor:
    return torch.randint(_WORD, (2,), device=device)


# An operator, so that Inductor leaves the drawing to the generator, as eager does.
_dropout_seeds = torch.library.custom_op(
    "flex_lib::dropout_seeds",
    _draw_seeds,
    mutates_args=(),
    tags=[torch.Tag.nondeterministic_seeded],
)


@_dropout_seeds.register_fake
def _(*, device: torch.device) -> Tensor:
    return torch.empty(2, dtype=torch.int64, device=device)


# So vmap's `randomness` applies, though no input is batched.
_library = torch.library.Library("flex_lib", "IMPL")
_library.impl("dropout_seeds", _draw_seeds, "FuncTorchVmapMode")


def _check_sinks(sinks: Tensor, query: Tensor) -> None:
    if not isinstance(sinks, Tensor) or not sinks.is_floating_point():
        raise TypeError("sinks must be a floating-point tensor, or None.")
    if sinks.dim() != 1 or sinks.size(0) != query.size(-3):
        raise ValueError(
            f"sinks must have one logit for each of the {query.size(-3)} query heads, "
            f"but has shape {tuple(sinks.shape)}."
        )
    if sinks.device != query.device:
        raise ValueError(
            f"sinks is on {sinks.device}, but the query is on {query.device}. Move it there."
        )


def _on_shards(
    query: Any, key: Any, sinks: Tensor | None, dropout: _Dropout | None
) -> tuple[Tensor, Tensor | None, _Dropout | None]:
    """The query, and this rank's share of the other two."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._flex_attention import _Plan, _whole

    plan = _Plan(query, key)
    if dropout is not None:
        dropout = _Dropout(dropout.p, dropout.seeds, plan.rows.start, plan.heads.start)
    if sinks is not None:
        sinks = _whole(plan, sinks).narrow(0, plan.heads.start, plan.heads.size)
        if plan.rows.size == 0 or plan.heads.size == 0:
            # This rank has no work, but must join the collective for the sinks' gradient.
            linked = query.to_local() + sinks[:0].sum().to(query.dtype)
            query = DTensor.from_local(
                linked,
                plan.mesh,
                query.placements,
                shape=query.shape,
                stride=query.stride(),
            )
    return query, sinks, dropout


def request_extras(
    query: Tensor,
    key: Tensor,
    kernel_options: Any,
    sinks: Tensor | None,
    dropout_p: float,
) -> tuple[Tensor, dict[str, Any]]:
    """The query and the options to go on with, before any tensor is sharded."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    p = guard_scalar(dropout_p)
    if not 0 <= p <= 1:
        raise ValueError(f"dropout_p must be between 0 and 1, but is {p}.")
    if sinks is not None:
        _check_sinks(sinks, query)
    dropout = (
        _Dropout(p, torch.ops.flex_lib.dropout_seeds(device=query.device))
        if p
        else None
    )
    if hasattr(query, "device_mesh") and hasattr(key, "device_mesh"):
        query, sinks, dropout = _on_shards(query, key, sinks, dropout)

    options = dict(kernel_options or {})
    if sinks is not None:
        options["SINKS"] = sinks.to(torch.promote_types(sinks.dtype, torch.float32))
    if dropout is not None:
        options["DROPOUT"] = dropout
    return query, options


def _mix(x: Tensor) -> Tensor:
    """A bijection of 32-bit values. They are held in int64, which nothing here overflows."""
    x = (x ^ (x >> 16)) * 0x21F0AAAD & (_WORD - 1)
    x = (x ^ (x >> 15)) * 0x735A2D97 & (_WORD - 1)
    return x ^ (x >> 15)


def _codes(dropout: _Dropout, seed: Tensor, query: Tensor, positions: Tensor) -> Tensor:
    """``(batch, heads, length)``, for positions of shape ``(length,)`` or ``(batch, length)``."""
    b = torch.arange(query.size(0), device=query.device) + dropout.first_row
    h = torch.arange(query.size(1), device=query.device) + dropout.first_head
    by_head = _mix(_mix(seed ^ b)[:, None] ^ h)[..., None]
    codes = _mix(by_head ^ positions.clamp(min=0).unsqueeze(-2)) | 1
    return (codes - _WORD // 2).to(torch.int32)


def place_extras(
    options: dict[str, Any], query: Tensor, key: Tensor, mask: "BlockMask"
) -> None:
    """Completes ``options``, once the query and the key are this rank's."""
    # The CPU template has neither, and is not taken for a call with a logsumexp.
    options["OUTPUT_LOGSUMEXP"] = options["OUTPUT_LOGSUMEXP"] or query.is_cpu
    if (dropout := options.pop("DROPOUT", None)) is None:
        return
    if mask._shard is not None:
        queries, keys = mask._shard.query_positions, mask._shard.key_positions
        if queries.dim() == 2 and queries.size(0) != query.size(0):
            raise ValueError(
                f"Dropout needs positions, and block_mask was load-balanced for each of "
                f"{queries.size(0)} rows, but the query has {query.size(0)}. Split the batch "
                "before you shard it, or use a ContextParallelPlan."
            )
    else:
        queries = torch.arange(query.size(2), device=query.device)
        keys = torch.arange(key.size(2), device=query.device)
    options["DROPOUT_QUERIES"] = _codes(dropout, dropout.seeds[0], query, queries)
    options["DROPOUT_KEYS"] = _codes(dropout, dropout.seeds[1], query, keys)
    # An odd product is never the lowest int32, and nothing is above the highest.
    options["DROPOUT_THRESHOLD"] = min(int(dropout.p * _WORD), _WORD - 1) - _WORD // 2
    options["DROPOUT_SCALE"] = 1 / (1 - dropout.p) if dropout.p < 1 else 0.0
