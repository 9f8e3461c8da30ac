"""The BlockMask of one rank's queries over the keys that it holds after the exchange."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.attention._captures import Mod
from torch.nn.attention._mask_shard import Exchange, MaskShard, set_shard
from torch.nn.attention.flex_attention import BlockMask

from ._block_runs import covered, Runs, write_lists
from ._layout import Layout
from ._mask_shards import mask_mod_with_lists


def _at_positions(
    mask_mod: Mod,
    queries: Tensor,
    keys: Tensor,
    b: Tensor,
    h: Tensor,
    i: Tensor,
    j: Tensor,
) -> Tensor:
    i, j = queries[i], keys[j]
    return (i >= 0) & (j >= 0) & mask_mod(b, h, i.clamp(min=0), j.clamp(min=0))


def _listed(
    runs: Runs, planes: int, rows: Tensor, columns: Tensor, layout: Layout
) -> Tensor:
    """``(planes * rows, columns)``: which of these blocks of the global mask the runs list."""
    height = layout.units.numel() * layout.unit // layout.block_size[0]
    local_rows = rows.new_full((height,), -1)
    local_rows[rows] = torch.arange(len(rows), device=rows.device)
    is_own = local_rows[runs.row] >= 0
    plane, row, start, stop = (field[is_own] for field in runs)
    fields = (plane * len(rows) + local_rows[row], start, stop)
    line, start, stop = (field.to(columns.device) for field in fields)
    # Counted among the held blocks in their global order, a run is still one run.
    ascending, order = columns.sort()
    start, stop = (torch.searchsorted(ascending, end) for end in (start, stop))
    listed = covered(line, start, stop, planes * len(rows), len(columns))
    return listed.index_select(1, order.argsort())


def local_mask(
    mask: BlockMask,
    runs: Sequence[Runs],
    layout: Layout,
    rank: int,
    kv_length: int,
    exchange: Exchange,
) -> BlockMask:
    """Its shapes depend on the lengths alone, never on what the mask hides."""
    device = mask.kv_indices.device
    (q_size, kv_size), (q_end, kv_end) = layout.block_size, layout.lengths
    own, held = layout.units[rank], layout.held(rank).to(device)
    rows, columns = layout.expand(own, q_size), layout.expand(held, kv_size)
    batch, heads = (1, 1, *mask.kv_num_blocks.shape[:-1])[-2:]
    kinds = [
        _listed(kind, batch * heads, rows, columns, layout).view(
            batch, heads, len(rows), len(columns)
        )
        for kind in runs
    ]
    mask_mod = mask.mask_mod
    if len(kinds) == 2 and (q_end % layout.unit or kv_end % layout.unit):
        # Lists that were written by hand may call a block full where mask_mod hides pairs.
        mask_mod = mask_mod_with_lists(mask)
    if len(kinds) == 2:
        # Only mask_mod hides padding, so a block that has some is never full.
        has_padding = (rows.to(device)[:, None] >= q_end // q_size) | (
            columns >= kv_end // kv_size
        )
        kinds = [kinds[0] | (kinds[1] & has_padding), kinds[1] & ~has_padding]

    height, width = len(rows), kv_length // kv_size
    absent = [None, None] * (2 - len(kinds))
    by_query = [x for kind in kinds for x in write_lists(kind, height, width)]
    by_key = [x for kind in kinds for x in write_lists(kind.mT, width, height)]
    queries = layout.positions(own.to(device), q_end, height * q_size)
    keys = layout.positions(held, kv_end, kv_length)
    local = BlockMask(
        (len(queries), kv_length),
        *by_query,
        *absent,
        *by_key,
        *absent,
        BLOCK_SIZE=layout.block_size,
        mask_mod=functools.partial(_at_positions, mask_mod, queries, keys),
        _from_mask_mod=mask._from_mask_mod,
    )
    set_shard(local, MaskShard(0, 0, queries, keys, None, exchange))
    return local
