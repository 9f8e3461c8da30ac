"""Triton kernels that build a BlockMask with no wait for the device.

``source`` writes a recorded mask_mod as calls of a few operations. ``exact`` gives those
their meaning on pairs of tokens, and ``bounds`` on blocks. ``kernels`` uses both.
"""

import math
import os

from torch.nn.attention._mask_analysis.program import Node
from torch.nn.attention._mask_builder import Backend
from torch.nn.attention._mask_builder.classify import Grid


# A smaller mask is not worth a compile.
_MIN_PAIRS = {"cpu": math.inf, "cuda": 1 << 22}
# A program evaluates one block at a time, which suits neither tiny nor huge ones.
_BLOCK_AREAS = range(16 * 16, 512 * 512 + 1)


def is_enabled() -> bool:
    return os.environ.get("TORCH_FLEX_ATTENTION_MASK_KERNELS") == "1"


def choose_kernels(output: Node | None, grid: Grid) -> Backend:
    if not is_enabled() or math.prod(grid.lengths) <= _MIN_PAIRS[grid.device.type]:
        return Backend()
    from .launch import ByKernel, KernelTable
    from .source import Unsupported

    if output is None or math.prod(grid.tile) not in _BLOCK_AREAS:
        return Backend(table=KernelTable)
    try:
        return Backend(ByKernel(output, grid), KernelTable)
    except Unsupported:
        return Backend(table=KernelTable)
