"""Gives ``torch.compile(create_block_mask)`` the bounded build, where that beats a compiled one."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch.nn.attention._mask_analysis.intervals import has_rule
from torch.nn.attention._mask_analysis.program import Program
from torch.nn.attention._mask_analysis.trace import trace

from . import eager_device


# Queries times keys. Below this, a compiled graph evaluates them all in about the same time.
_MIN_PAIRS = {"cpu": 1 << 26, "cuda": 1 << 34}


def _bounds_pay(arguments: dict[str, Any]) -> bool:
    lengths, device = (arguments["Q_LEN"], arguments["KV_LEN"]), arguments.get("device")
    if not all(type(n) is int for n in lengths):
        return False
    if (pairs := lengths[0] * lengths[1]) < min(_MIN_PAIRS.values()):
        return False
    if device is None:
        device = torch.accelerator.current_accelerator() or "cpu"
    if (device := eager_device(device)) is None or pairs < _MIN_PAIRS[device.type]:
        return False
    # The bounded build waits for the GPU, and a compiled one does not.
    if device.type == "cuda" and torch.cuda.get_sync_debug_mode():
        return False
    output = trace(arguments["mask_mod"], device).output
    return output is not None and all(
        has_rule(node) for node, _ in Program([output]).steps if node.reads_pairs
    )


@torch._disable_dynamo
def _try_eagerly(create: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    arguments = inspect.signature(create).bind(*args, **kwargs).arguments
    return create(*args, **kwargs) if _bounds_pay(arguments) else None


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
