"""Carries over to the shard of a BlockMask what its mask_mod alone does not say."""

from torch import Tensor
from torch.nn.attention._captures import Mod
from torch.nn.attention.flex_attention import _ordered_to_dense, BlockMask


_PARTIAL, _FULL = 1, 2


def mask_mod_with_lists(mask: BlockMask) -> Mod:
    """A function that hides the blocks that a mask built from lists leaves out."""
    mask_mod = mask.mask_mod
    if mask._from_mask_mod:
        return mask_mod
    q_size, kv_size = mask.BLOCK_SIZE
    columns = -(-mask.seq_lengths[1] // kv_size)
    kinds = _ordered_to_dense(mask.kv_num_blocks, mask.kv_indices, columns) * _PARTIAL
    if mask.full_kv_indices is not None:
        full = _ordered_to_dense(mask.full_kv_num_blocks, mask.full_kv_indices, columns)
        kinds = kinds.maximum(full * _FULL)
    by_batch, by_head = (size > 1 for size in kinds.shape[:2])
    kinds = kinds.squeeze((0, 1))

    def listed(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        plane = ((b,) if by_batch else ()) + ((h,) if by_head else ())
        kind = kinds[(*plane, i // q_size, j // kv_size)]
        return (kind == _FULL) | ((kind == _PARTIAL) & mask_mod(b, h, i, j))

    return listed


def check_balancer_length(indices: Tensor | None, length: int) -> None:
    if indices is not None and indices.size(1) != length:
        raise ValueError(
            f"The load balancer orders {indices.size(1)} tokens, but the sequence has "
            f"{length}. Create it for this length."
        )


def rows_of_shard(rows: int, indices: Tensor | None) -> int:
    """Rows that share a mask stop sharing it when each is put in an order of its own."""
    orders = 1 if indices is None else indices.size(0)
    if 1 not in (rows, orders) and rows != orders:
        raise ValueError(
            f"The load balancer orders {orders} rows, but the BlockMask has {rows}. "
            "Create both for one batch."
        )
    return max(rows, orders)
