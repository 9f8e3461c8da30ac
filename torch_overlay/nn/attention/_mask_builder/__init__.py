"""Builds the tables of a BlockMask without evaluating every pair of tokens at once."""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn.attention._mask_analysis.program import (
    BATCH,
    HEAD,
    KEY,
    Node,
    Program,
    QUERY,
)
from torch.nn.attention._mask_analysis.trace import trace

from .chunks import Box, CHUNK_BYTES
from .classify import by_calling, by_evaluating, ByBounding, Grid, PARTIAL
from .panels import narrow_panels, whole_panels
from .tables import ListPanel, make_tables


# Up to this many pairs, evaluating them all is quicker than bounding them.
_MIN_PAIRS_TO_BOUND = {"cpu": 1 << 16, "cuda": 1 << 26}


class Backend(NamedTuple):
    """What classifies the blocks, and what lists them, if not torch's operators."""

    classify: Callable[[Box], Tensor] | None = None
    lister: ListPanel | None = None


class BackendFailed(Exception):
    """It cannot run on this machine, and torch's operators must take over."""


# A caller that has recorded a function leaves what it found here, so that it runs only once.
recorded: ContextVar[tuple[Any, Node, Grid, Backend] | None] = ContextVar(
    "recorded", default=None
)


def build_tables(
    mask_mod: Callable[..., Tensor],
    lengths: tuple[int, ...],
    block_size: tuple[int, ...],
    device: Any,
    separate_full_blocks: bool = True,
    compact: bool = False,
    choose_backend: Callable[[Node | None, Grid], Backend] = lambda *_: Backend(),
) -> list[Tensor | None] | None:
    """The eight tensors of a BlockMask, in the order of its constructor.

    ``lengths`` is ``(B, H, Q_LEN, KV_LEN)``. Returns None where the caller should evaluate
    the dense mask, because the work must not depend on tensors' values.
    """
    if torch.compiler.is_compiling():
        return None
    if not are_sizes(*lengths, *block_size):
        return None
    lengths, block_size = tuple(map(int, lengths)), tuple(map(int, block_size))
    # Dynamo may be compiling the frames below a graph break. Importing it takes a second.
    build = _build_without_dynamo if "torch._dynamo" in sys.modules else _build
    return build(
        mask_mod,
        lengths,
        block_size,
        device,
        separate_full_blocks,
        compact,
        choose_backend,
    )


def are_sizes(*values: Any) -> bool:
    # Integral alone would do, but is slow to test.
    return all(isinstance(n, (int, Integral)) and int(n) > 0 for n in values)


def eager_device(device: Any) -> torch.device | None:
    """The device with its index, if tensors on it are plain ones, with values."""
    if (
        torch._C._are_functorch_transforms_active()
        or torch.jit.is_tracing()
        or get_proxy_mode() is not None
    ):
        return None
    probe = torch.empty(0, device=device)
    if type(probe) is not Tensor or probe.device.type not in _MIN_PAIRS_TO_BOUND:
        return None
    return probe.device


def _by_operators(
    output: Node, grid: Grid, planes: Sequence[int], captured: bool
) -> Callable[[Box], Tensor]:
    program, sizes = Program([output]), (*planes, *grid.lengths[2:])
    chunk = CHUNK_BYTES[grid.device.type]
    is_small = (
        math.prod(sizes) <= _MIN_PAIRS_TO_BOUND[grid.device.type]
        and program.memory(sizes) <= 4 * chunk
        and program.memory(grid.tile) <= chunk
    )
    if is_small or captured:
        return functools.partial(by_evaluating, program, grid)
    return ByBounding(output, grid)


def _build(
    mask_mod: Callable[..., Tensor],
    lengths: tuple[int, ...],
    block_size: tuple[int, ...],
    device: Any,
    separate_full_blocks: bool,
    compact: bool,
    choose_backend: Callable[[Node | None, Grid], Backend],
) -> list[Tensor | None] | None:
    output: Node | None
    if (known := recorded.get()) and known[0] is mask_mod:
        _, output, grid, backend = known
    else:
        if (device := eager_device(device)) is None:
            return None
        output, foreign = trace(mask_mod, device)
        if foreign:
            return None
        grid = Grid(lengths, (1, 1, *block_size), device)
        backend = choose_backend(output, grid)
    arguments = mask_mod, output, grid, separate_full_blocks, compact
    try:
        return _build_with(backend, *arguments)
    except BackendFailed:
        return _build_with(Backend(), *arguments)


def _build_with(
    backend: Backend,
    mask_mod: Callable[..., Tensor],
    output: Node | None,
    grid: Grid,
    separate_full_blocks: bool,
    compact: bool,
) -> list[Tensor | None]:
    device, lengths = grid.device, grid.lengths
    # The host cannot read a value while a CUDA graph is captured.
    captured = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    compact = compact and not captured
    classify: Callable[[Box], Tensor]
    if output is None:
        planes = list(lengths[:2])
        classify = functools.partial(by_calling, mask_mod, grid)
    else:
        planes = [lengths[axis] if axis in output.axes else 1 for axis in (BATCH, HEAD)]
        classify = backend.classify or _by_operators(output, grid, planes, captured)

    def states(box: Box) -> Tensor:
        result = classify(box)
        # A block that reaches past the last token is never full.
        for axis in (QUERY, KEY):
            if box[axis].stop * grid.block[axis] > lengths[axis]:
                result.select(axis, -1).clamp_(max=PARTIAL)
        return result

    with torch.no_grad():
        # On a GPU the launches for each band would cost more than the blocks that it saves.
        if compact and output is not None and device.type == "cpu":
            panels = narrow_panels(planes, output, grid)
        else:
            panels = whole_panels(planes, grid.shape)
        return make_tables(
            states,
            grid.shape,
            planes,
            panels,
            device,
            separate_full_blocks,
            compact,
            backend.lister,
        )


_build_without_dynamo = torch._disable_dynamo(_build)
