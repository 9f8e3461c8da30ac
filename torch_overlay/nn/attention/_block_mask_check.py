"""Decides whether a BlockMask from a file is harmless to use."""

import math
from typing import Any, TYPE_CHECKING

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.attention._program_check import (
    check_names,
    check_program,
    MAX_DIMS,
    refuse,
)
from torch.nn.attention._traced_mod import TracedMaskMod


if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


# A tensor may repeat what the file stores of it, as `expand` does, this many times.
_MAX_REPEATS = 1024
# Blocks of the mask in dense form. Longer lists allow the square of their size.
_MAX_BLOCKS = 2**24
_INDEX_TYPES = (torch.int32, torch.int64)


def _has_no_data(tensor: Tensor) -> bool:
    skips_data = torch.serialization._serialization_tls.skip_data
    return tensor.is_meta or isinstance(tensor, FakeTensor) or skips_data


def _stored(tensor: Tensor) -> int:
    """The elements of a tensor that the file backs."""
    if tensor.is_meta:
        return min(tensor.numel(), 2**16)
    return min(
        tensor.numel(), tensor.untyped_storage().nbytes() // tensor.element_size()
    )


def _check_tensor(name: str, tensor: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        refuse(f"{name} is not a dense tensor")
    elements = math.prod(max(size, 1) for size in tensor.shape)
    limit = (
        2**40 if tensor.is_meta else _MAX_REPEATS * max(_stored(tensor), _MAX_REPEATS)
    )
    if tensor.dim() > MAX_DIMS or elements > limit:
        refuse(
            f"{name} has the shape {tuple(tensor.shape)!s:.80}, which the file does not back"
        )


def _check_pair(name: str, value: Any, least: int) -> None:
    if (
        type(value) not in (tuple, list, torch.Size)
        or len(value) != 2
        or not all(type(n) is int and least <= n < 2**31 for n in value)
    ):
        refuse(f"{name} is not two integers from {least} up to 2**31")


def _check_lists(mask: Any, side: str, rows: int, columns: int) -> None:
    """Only the first ``rows`` lists are read, and in each only as many entries as it counts."""
    for kind in (side, f"full_{side}"):
        counts, indices = (
            getattr(mask, f"{kind}_{x}") for x in ("num_blocks", "indices")
        )
        if counts is None and indices is None and kind != "kv":
            continue
        partial = getattr(mask, f"{side}_num_blocks")
        if (
            not all(
                x is not None and x.dtype in _INDEX_TYPES
                for x in (counts, indices, partial)
            )
            or not 1 <= counts.dim() <= 3
            or not indices.shape[:-1] == counts.shape == partial.shape
            or counts.shape[:-1] != mask.kv_num_blocks.shape[:-1]
        ):
            refuse(f"{kind}_num_blocks and {kind}_indices do not fit the other tables")
        if _has_no_data(counts) or _has_no_data(indices):
            continue
        counts, indices = counts.to(indices.device)[..., :rows], indices[..., :rows, :]
        if ((counts < 0) | (counts > indices.size(-1))).any():
            refuse(
                f"{kind}_num_blocks counts entries that {kind}_indices does not have"
            )
        is_listed = (
            torch.arange(indices.size(-1), device=indices.device) < counts[..., None]
        )
        if (is_listed & ((indices < 0) | (indices >= columns))).any():
            refuse(f"{kind}_indices lists a block outside the {columns} that there are")


def check_mask(mask: "BlockMask") -> None:
    from torch.nn.attention import flex_attention

    attributes = dict(vars(mask))
    mask_mod = attributes.pop("mask_mod", None)
    check_names(type(mask), attributes)
    for name, value in attributes.items():
        if name in mask._TENSOR_ATTRS and type(value) not in (
            Tensor,
            FakeTensor,
            type(None),
        ):
            refuse(f"{name} is not a plain tensor")
        if isinstance(value, Tensor):
            _check_tensor(name, value)
    _check_pair("seq_lengths", mask.seq_lengths, 0)
    _check_pair("BLOCK_SIZE", mask.BLOCK_SIZE, 1)
    rows, columns = (
        -(-n // size) for n, size in zip(mask.seq_lengths, mask.BLOCK_SIZE)
    )
    _check_lists(mask, "kv", rows, columns)
    _check_lists(mask, "q", columns, rows)
    backed = _stored(mask.kv_num_blocks) + _stored(mask.kv_indices)
    if mask.kv_num_blocks.numel() * columns > max(_MAX_BLOCKS, backed**2):
        refuse(f"its lists are too short for seq_lengths={mask.seq_lengths}")

    if type(mask_mod) is TracedMaskMod:
        for x in mask_mod.inputs:
            if isinstance(x, Tensor):
                _check_tensor("a captured tensor", x)
            elif type(x) is not int or abs(x) >= 2**63:
                refuse("its mask_mod captures something that is not a tensor")
        stored = [_stored(x) for x in mask_mod.inputs if isinstance(x, Tensor)]
        check_program(mask_mod.program, mask_mod.inputs, max(stored, default=0))
    elif (
        mask_mod is not flex_attention.noop_mask
        and mask_mod is not flex_attention._sliced_mask_mod_error
    ):
        refuse("its mask_mod is not a program")
