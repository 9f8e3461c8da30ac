"""Gives ``torch.compile(create_block_mask)`` the bounded build, where that beats a compiled one."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch.nn.attention._mask_analysis.intervals import has_rule
from torch.nn.attention._mask_analysis.program import Node, Program
from torch.nn.attention._mask_analysis.trace import trace
from torch.nn.attention._mask_kernels import choose_kernels, is_enabled

from . import are_sizes, Backend, eager_device, recorded
from .classify import Grid


# Queries times keys. Below this, a compiled graph evaluates them all in about the same time.
_MIN_PAIRS = {"cpu": 1 << 26, "cuda": 1 << 31}

_has_skipped_a_graph = False


def _bind(
    mask_mod: Any,
    B: Any,
    H: Any,
    Q_LEN: Any,
    KV_LEN: Any,
    device: Any = None,
    BLOCK_SIZE: Any = 128,
    *args: Any,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """As create_block_mask takes them. ``inspect`` would slow a short mask by a tenth."""
    lengths = 1 if B is None else B, 1 if H is None else H, Q_LEN, KV_LEN
    return mask_mod, lengths, device, BLOCK_SIZE


def _grid_if_long(lengths: Sequence[Any], device: Any, block: Any) -> Grid | None:
    block = tuple(block) if isinstance(block, (tuple, list)) else (block, block)
    if len(block) != 2 or not are_sizes(*lengths, *block):
        return None
    # A long call in the warm-up would have compiled the graph that a short one now needs.
    stance = torch._dynamo.eval_frame._stance.stance
    must_not_compile = _has_skipped_a_graph and stance == "fail_on_recompile"
    if device is None:
        device = torch.accelerator.current_accelerator() or "cpu"
    least = 0 if must_not_compile else _MIN_PAIRS.get(torch.device(device).type, 0)
    if int(lengths[2]) * int(lengths[3]) < least:
        return None
    if (device := eager_device(device)) is None:
        return None
    return Grid(tuple(map(int, lengths)), (1, 1, *map(int, block)), device)


def _record_if_bounded(
    mask_mod: Callable[..., Any], grid: Grid
) -> tuple[Node, Grid, Backend] | None:
    # A compiled graph never waits for the GPU, and only the kernels can say the same.
    needs_kernels = grid.device.type == "cuda"
    if needs_kernels and not is_enabled(grid.device):
        return None
    if (output := trace(mask_mod, grid.device).output) is None:
        return None
    pairs = Program([output], lambda node: not node.reads_pairs)
    if not all(has_rule(node) for node, _ in pairs.steps):
        return None
    backend = choose_kernels(output, grid)
    if needs_kernels and backend.classify is None:
        return None
    return output, grid, backend


@torch._disable_dynamo
def _try_eagerly(create: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    global _has_skipped_a_graph
    try:
        mask_mod, *sizes = _bind(*args, **kwargs)
    except TypeError:
        return None  # The call itself raises it, with the function's name.
    grid = _grid_if_long(*sizes)
    if grid is None or (record := _record_if_bounded(mask_mod, grid)) is None:
        return None
    _has_skipped_a_graph = True
    token = recorded.set((mask_mod, *record))
    try:
        return create(*args, **kwargs)
    finally:
        recorded.reset(token)


def build_without_graph(create: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The mask, if Dynamo is about to start a graph for this call and need not. Or else None."""
    if torch.compiler.is_compiling() or eval_frame.get_eval_frame_callback() is None:
        return None
    return _try_eagerly(create, args, kwargs)


@functools.lru_cache(maxsize=1)
def _compiled(create: Callable[..., Any], settings: Any) -> Callable[..., Any]:
    return torch.compile(create)


def compile_once(create: Callable[..., Any], backend: Any = None) -> Callable[..., Any]:
    """``torch.compile(create)``, which alone takes longer than building a mask.

    It is made anew when what torch.compile reads changes: the default ``backend``, for one.
    """
    return _compiled(create, (id(backend), os.environ.get("TORCHDYNAMO_DISABLE")))


def start_no_graph(function: Callable[..., Any]) -> None:
    """It then runs with real arguments. A larger graph still inlines it, and its callees compile."""
    skip = eval_frame._FrameExecStrategy(
        eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT
    )
    eval_frame.set_code_exec_strategy(function.__code__, skip)
