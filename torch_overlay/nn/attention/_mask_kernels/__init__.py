"""Triton kernels that build a BlockMask with no wait for the device.

``source`` writes a recorded mask_mod as calls of a few operations. ``exact`` gives those
their meaning on pairs of tokens, and ``bounds`` on blocks. ``kernels`` uses both, and
``classify`` and ``tables`` give it the builder's two steps.
"""

import logging
import math
import os

import torch
from torch.nn.attention._mask_analysis.program import Node
from torch.nn.attention._mask_builder import Backend
from torch.nn.attention._mask_builder.classify import Grid
from torch.utils._triton import has_triton_package

from .source import Unsupported


log = logging.getLogger(__name__)

# A smaller mask is not worth a compile.
_MIN_PAIRS = {"cpu": math.inf, "cuda": 1 << 22}
# A program evaluates one block at a time, which suits neither tiny nor huge ones.
_BLOCK_AREAS = range(16 * 16, 512 * 512 + 1)


_failed_devices: set[torch.device] = set()


def give_up(device: torch.device, error: Exception) -> None:
    """An eager call must not start to need a C compiler, or a cache that can be written."""
    _failed_devices.add(device)
    log.warning("Masks on %s are built without Triton, which raised %r", device, error)


def _has_compiler() -> bool:
    interprets = os.environ.get("TRITON_INTERPRET") == "1"
    return has_triton_package() and not interprets and not torch.version.hip


def is_enabled(device: torch.device) -> bool:
    is_wanted = os.environ.get("TORCH_FLEX_ATTENTION_MASK_KERNELS") != "0"
    return is_wanted and device not in _failed_devices and _has_compiler()


def choose_kernels(output: Node | None, grid: Grid) -> Backend:
    is_small = math.prod(grid.lengths) <= _MIN_PAIRS[grid.device.type]
    if is_small or not is_enabled(grid.device):
        return Backend()
    try:
        from .classify import ByKernel
        from .tables import list_panel
    except Exception as error:  # Triton needs the source files, for one.
        give_up(grid.device, error)
        return Backend()
    if output is None or math.prod(grid.tile) not in _BLOCK_AREAS:
        return Backend(lister=list_panel)
    try:
        return Backend(ByKernel(output, grid), list_panel)
    except Unsupported:
        return Backend(lister=list_panel)
