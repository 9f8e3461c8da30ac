"""Triton kernels that build a BlockMask with no wait for the device.

``source`` writes a recorded mask_mod as calls of a few operations. ``exact`` gives those
their meaning on pairs of tokens, and ``bounds`` on blocks. ``kernels`` uses both.
"""

import functools
import logging
import math
import os

import torch
from torch.nn.attention._mask_analysis.program import Node
from torch.nn.attention._mask_builder import Backend
from torch.nn.attention._mask_builder.classify import Grid


log = logging.getLogger(__name__)

# A smaller mask is not worth a compile.
_MIN_PAIRS = {"cpu": math.inf, "cuda": 1 << 22}
# A program evaluates one block at a time, which suits neither tiny nor huge ones.
_BLOCK_AREAS = range(16 * 16, 512 * 512 + 1)


@functools.cache
def _triton_runs_on(device: torch.device) -> bool:
    """An eager call must not start to need Triton, or the C compiler that Triton needs."""
    if torch.version.hip:
        return False
    try:
        from .launch import launch_nothing

        launch_nothing(device)
    except Exception as error:
        log.info("Masks on %s are built without Triton, which raised %r", device, error)
        return False
    return True


def is_enabled(device: torch.device) -> bool:
    is_wanted = os.environ.get("TORCH_FLEX_ATTENTION_MASK_KERNELS") != "0"
    return is_wanted and _triton_runs_on(device)


def choose_kernels(output: Node | None, grid: Grid) -> Backend:
    is_small = math.prod(grid.lengths) <= _MIN_PAIRS[grid.device.type]
    if is_small or not is_enabled(grid.device):
        return Backend()
    from .launch import ByKernel, list_panel
    from .source import Unsupported

    if output is None or math.prod(grid.tile) not in _BLOCK_AREAS:
        return Backend(lister=list_panel)
    try:
        return Backend(ByKernel(output, grid), list_panel)
    except Unsupported:
        return Backend(lister=list_panel)
