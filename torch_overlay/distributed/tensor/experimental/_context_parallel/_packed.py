"""The mask of a packed batch, whose sequences lie one after another in a single row."""

import functools

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask


def _within(
    starts: Tensor, stops: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor
) -> Tensor:
    return (j >= starts[i]) & (j < stops[i])


def _checked_offsets(name: str, offsets: Tensor) -> Tensor:
    if not isinstance(offsets, Tensor) or offsets.dtype not in (
        torch.int32,
        torch.int64,
    ):
        raise TypeError(f"{name} must be a tensor of int32 or int64.")
    if (
        offsets.dim() != 1
        or len(offsets) < 2
        or offsets[0] != 0
        or (offsets.diff() < 0).any()
    ):
        raise ValueError(
            f"{name} must be 1-D, start at 0 and never fall, but got {offsets}. Pass 0 and "
            "then the running sum of the lengths."
        )
    return offsets.int().contiguous()


def create_packed_block_mask(
    cu_seqlens: Tensor,
    cu_seqlens_padded: Tensor | None = None,
    *,
    length: int | None = None,
    causal: bool = True,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    compact: bool = False,
) -> BlockMask:
    """A mask, on the device of ``cu_seqlens``, under which each sequence attends to itself.

    Padding attends to nothing and nothing attends to it. The shapes of the mask's tensors
    depend on ``length`` alone, so another packing causes no recompile.

    Args:
        cu_seqlens: 0, then the running sum of the sequences' lengths without padding.
        cu_seqlens_padded: the same with the padding after each sequence, so the offsets at
            which they start.
        length: the tokens in the row, if more padding follows the last offset.
        causal: whether a token attends only to itself and those before it.
        BLOCK_SIZE: as for ``create_block_mask``.
        compact: as for ``create_block_mask``. The shapes then depend on the packing, but those
            of a ``ContextParallelPlan``'s mask still do not.
    """
    offsets = _checked_offsets("cu_seqlens", cu_seqlens)
    lengths = offsets.diff()
    if cu_seqlens_padded is not None:
        offsets = _checked_offsets("cu_seqlens_padded", cu_seqlens_padded)
        offsets = offsets.to(lengths.device)
        if len(offsets) != len(cu_seqlens) or (offsets.diff() < lengths).any():
            raise ValueError(
                "cu_seqlens_padded must have as many entries as cu_seqlens, and leave each "
                f"sequence room, but got {cu_seqlens_padded} for {cu_seqlens}."
            )
    end = int(offsets[-1])
    length = end if length is None else length
    if length < max(end, 1):
        raise ValueError(
            f"The sequences end at {end}, so length must be at least {max(end, 1)}, but is {length}."
        )

    tokens = torch.arange(length, dtype=torch.int32, device=offsets.device)
    sequence = torch.searchsorted(offsets[:-1], tokens, right=True) - 1
    starts = offsets[sequence]
    stops = starts + lengths[sequence]
    is_padding = tokens >= stops
    stops = torch.where(is_padding, starts, tokens + 1 if causal else stops)
    mask_mod = functools.partial(_within, starts, stops)
    return create_block_mask(
        mask_mod,
        None,
        None,
        length,
        length,
        offsets.device,
        BLOCK_SIZE,
        compact=compact,
    )
