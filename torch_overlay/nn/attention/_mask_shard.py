"""What sharding did to a BlockMask, as one value."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor


class Exchange(NamedTuple):
    """How a rank gets the keys that it reads from the others. See ContextParallelPlan."""

    group: str
    routes: Tensor
    counts: Tensor
    # Whether the lists hold only for the batches, and for the heads, that they have.
    read_indices: tuple[bool, ...]
    # The keys that the rank brings, if those are not as many as the mask's queries.
    key_length: int | None = None
    # The group that first trades its tokens for heads, this rank's index in it, and its size.
    head_ranks: tuple[str, int, int] | None = None
    head_groups: int = 1
    refetch: bool = False


class MaskShard(NamedTuple):
    """Where a part of an attention call lies in the whole.

    A mask's own shard starts at row and head 0: cutting a mask folds those into its mask_mod.
    Positions are int32 tensors of shape ``(length,)`` or ``(batch, length)``, with -1 for padding.
    """

    first_row: Any = 0
    first_head: Any = 0
    query_positions: Any = None
    key_positions: Any = None
    # Among several that each hold an equal share of the queries, and gather all keys.
    rank: int | None = None
    exchange: Exchange | None = None

    def globalized(self, score_mod: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """A score_mod of the part's indices, from one of the whole's."""
        first_row, first_head, queries, keys = self[:4]
        if queries is None:
            return lambda score, b, h, i, j: score_mod(
                score, b + first_row, h + first_head, i, j
            )
        if queries.dim() == 1:
            return lambda score, b, h, i, j: score_mod(
                score, b, h, queries[i].clamp(min=0), keys[j].clamp(min=0)
            )
        return lambda score, b, h, i, j: score_mod(
            score, b, h, queries[b, i], keys[b, j]
        )


# A mask holds each field as an attribute, so that every tensor is a leaf of its pytree, and
# moves, copies and saves with the tables. Users' files have these names, in this order.
POSITIONS = ("_query_positions", "_key_positions")
_EXCHANGE = (
    *("_exchange_group", "_exchange_routes", "_exchange_counts", "_read_indices"),
    *("_key_shard_length", "_exchange_head_ranks", "_exchange_head_groups"),
    "_exchange_refetch",
)
# A field that has its default is left out.
_DEFAULTS = (None, None, None, None, None, None, 1, False)


def shard_of(mask: Any) -> MaskShard | None:
    """``BlockMask._shard``, which is None for a mask of the whole sequence."""
    if not hasattr(mask, "_query_positions"):
        return None
    queries, keys = mask._query_positions, mask._key_positions
    if not hasattr(mask, "_exchange_group"):
        return MaskShard(0, 0, queries, keys, getattr(mask, "_shard_rank", None))
    fields: list[Any] = [getattr(mask, *field) for field in zip(_EXCHANGE, _DEFAULTS)]
    return MaskShard(0, 0, queries, keys, None, Exchange(*fields))


def set_shard(mask: Any, shard: MaskShard, takes: str | None = None) -> None:
    """For a mask that has none. ``takes`` is its ``score_mod_positions``."""
    fields = dict(zip(POSITIONS, (shard.query_positions, shard.key_positions)))
    if shard.exchange is None:
        fields["_shard_rank"] = shard.rank
    for name, value, default in zip(_EXCHANGE, shard.exchange or (), _DEFAULTS):
        if value is not None and (default is None or value != default):
            fields[name] = value
    if shard.exchange is None or takes is not None:
        fields["score_mod_positions"] = takes
    for name, value in {**fields, "_added_attrs": tuple(fields)}.items():
        setattr(mask, name, value)
