"""Launches the kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention._mask_builder import BackendFailed

from . import give_up


# Triton's own search for a binary takes longer than the launch.
_binaries: dict[Any, Any] = {}


def launch(kernel: Any, grid: tuple[int, int, int], *arguments: Any) -> None:
    """The kernel must specialize on nothing but the dtypes of its tensors."""
    device = arguments[0].device
    key = kernel.fn, device, *[x.dtype for x in arguments if type(x) is not int]
    with torch.cuda.device_of(arguments[0]):
        try:
            if (binary := _binaries.get(key)) is not None:
                binary[grid](*arguments)
            else:  # There are no floats, but Triton warns if their fusion is left open.
                _binaries[key] = kernel[grid](*arguments, enable_fp_fusion=False)
        except Exception as error:
            give_up(device, error)
            raise BackendFailed from error


def view_of(x: Tensor) -> tuple[Tensor | int, ...]:
    """Only one of queries and keys varies, so their strides add up to that one's."""
    b, h, q, kv = [step if n > 1 else 0 for n, step in zip(x.shape, x.stride())]
    return x, b, h, q + kv
