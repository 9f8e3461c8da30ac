"""Gives ``torch.compile(create_block_mask)`` the bounded build, where that beats a compiled one."""

import functools
import inspect
from collections.abc import Callable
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
_MIN_PAIRS = {"cpu": 1 << 26, "cuda": 1 << 34}

_has_skipped_a_graph = False
_signature = functools.cache(inspect.signature)


def _grid_if_long(call: dict[str, Any]) -> Grid | None:
    planes = [1 if call[name] is None else call[name] for name in ("B", "H")]
    lengths, block = (*planes, call["Q_LEN"], call["KV_LEN"]), call["BLOCK_SIZE"]
    block = tuple(block) if isinstance(block, (tuple, list)) else (block, block)
    if len(block) != 2 or not are_sizes(*lengths, *block):
        return None
    # A long call in the warm-up would have compiled the graph that a short one now needs.
    stance = torch._dynamo.eval_frame._stance.stance
    must_not_compile = _has_skipped_a_graph and stance == "fail_on_recompile"
    pairs = float("inf") if must_not_compile else int(lengths[2]) * int(lengths[3])
    if pairs < min(_MIN_PAIRS.values()):
        return None
    device = call["device"]
    if device is None:
        device = torch.accelerator.current_accelerator() or "cpu"
    if (device := eager_device(device)) is None or pairs < _MIN_PAIRS[device.type]:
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
    steps = Program([output]).steps
    if not all(has_rule(node) for node, _ in steps if node.reads_pairs):
        return None
    backend = choose_kernels(output, grid)
    if needs_kernels and backend.classify is None:
        return None
    return output, grid, backend


@torch._disable_dynamo
def _try_eagerly(create: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    global _has_skipped_a_graph
    try:
        call = _signature(create).bind(*args, **kwargs)
    except TypeError:
        return None  # The call itself raises it, with the function's name.
    call.apply_defaults()
    mask_mod, grid = call.arguments["mask_mod"], _grid_if_long(call.arguments)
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


def start_no_graph(function: Callable[..., Any]) -> None:
    """It then runs with real arguments. A larger graph still inlines it, and its callees compile."""
    skip = eval_frame._FrameExecStrategy(
        eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT
    )
    eval_frame.set_code_exec_strategy(function.__code__, skip)
