"""Runs attention so that its backward fetches the keys again, in place of keeping them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn.attention._captures import split_captures
from torch.nn.attention._traced_mod import bind
from torch.utils.checkpoint import (
    checkpoint,
    CheckpointPolicy,
    create_selective_checkpoint_contexts,
    noop_context_fn,
)


def _policy(ctx: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    if op is torch.ops.higher_order.flex_attention:
        return CheckpointPolicy.MUST_SAVE
    return CheckpointPolicy.MUST_RECOMPUTE


_KEEP_ATTENTION = functools.partial(create_selective_checkpoint_contexts, _policy)


def with_refetch(
    attend: Callable[..., Any], mask_mod: Any, score_mod: Any, qkv: Sequence[Tensor]
) -> Any:
    """``attend(mask_mod, score_mod, *qkv)``"""
    mods, read, contexts = [mask_mod, score_mod], [], _KEEP_ATTENTION
    if not torch.compiler.is_dynamo_compiling():
        # The backward calls the functions again, when their closures may have changed.
        for k, dtype in enumerate((None, qkv[0].dtype)):
            if mods[k] is None:
                continue
            captures, template = split_captures(mods[k], qkv[0], dtype)
            if (program := template.program_or_none()) is None:
                return attend(mask_mod, score_mod, *qkv)
            mods[k] = bind(program, captures)
            read += captures
        if get_proxy_mode() is None:
            contexts = noop_context_fn  # which allows a second backward

    # As arguments, the captures are checked for changes in place.
    def run(*tensors: Tensor) -> Any:
        return attend(*mods, *tensors[:3])

    return checkpoint(run, *qkv, *read, use_reentrant=False, context_fn=contexts)
