"""FlexAttention from ordinary operators, for what must see through it.

Function transforms, forward-mode AD and FlopCounterMode know those. Like any uncompiled call,
this makes all the scores.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops import flex_attention_extras as extras
from torch._higher_order_ops.flex_attention_fit import fit_block_lists
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack


def must_be_plain() -> bool:
    from torch.utils.flop_counter import _FlopCounterMode

    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or any(
            isinstance(m, _FlopCounterMode) for m in _get_current_dispatch_mode_stack()
        )
    )


class _PlainLookups(TorchFunctionMode):
    """The operator's own lookup has no jvp, and sums its gradient over every vmap."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__getitem__:
            table, indices = (
                args[0],
                args[1] if isinstance(args[1], tuple) else args[1:],
            )
            if all(isinstance(i, (Tensor, int)) for i in indices):
                with torch._C.DisableTorchFunction():
                    indices = [torch.as_tensor(i, device=table.device) for i in indices]
                    return torch.ops.aten.index(table, indices)
        return func(*args, **(kwargs or {}))


def autocast(x: Tensor) -> Tensor:
    """What the operator's rule for autocast makes of a query, key or value."""
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def plain_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: tuple[Any, ...],
    scale: float,
    kernel_options: dict[str, Any],
    captures: tuple[Any, ...] = (),
    mask_captures: tuple[Any, ...] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """Takes the operator's arguments, and gives its results."""
    from torch._higher_order_ops.flex_attention import _math_attention_inner

    block_mask, options = fit_block_lists(query, key, block_mask, kernel_options)
    score_mod, options, captures = extras.capture_in_function(
        score_mod, options, captures
    )
    query, key, value = map(autocast, (query, key, value))

    def plain_score_mod(*args: Any) -> Tensor:
        with _PlainLookups():
            return score_mod(*args[:5], *captures)

    group = query.size(1) // key.size(1)
    key, value = (x.repeat_interleave(group, 1) for x in (key, value))
    # The stand-in says that score_mod may capture tensors.
    _, scores = _math_attention_inner(
        query,
        key,
        value,
        plain_score_mod,
        block_mask,
        scale,
        options,
        (query,),
        mask_captures,
    )
    weights, logsumexp = extras.softmax(options, scores, captures)
    out = weights.to(query.dtype) @ value.to(query.dtype)
    return out, logsumexp / math.log(2), scores.detach().amax(-1) / math.log(2)
