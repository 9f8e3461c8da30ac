"""A dense float64 reference for FlexAttention with sinks and dropout."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import flex_attention
from torch.testing._internal.common_flex_attention import dense_attention_with_lse


def dense_with_extras(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask_mod: Callable[..., Tensor] | None = None,
    score_mod: Callable[..., Tensor] | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """The output and logsumexp. It draws from the generator as one call does.

    Only dropout's pattern is FlexAttention's: an eager call with one-hot values shows it.
    """
    one_hot = torch.eye(key.size(2), device=key.device).expand(*key.shape[:2], -1, -1)
    weights, lse = dense_attention_with_lse(
        query, key, one_hot, mask_mod, score_mod, scale
    )
    if sinks is not None:
        total = torch.logaddexp(lse, sinks.double()[:, None])
        weights, lse = weights * (lse - total).exp()[..., None], total
    if dropout_p:
        q, k = (one_hot.new_zeros(*query.shape[:2], x.size(2), 1) for x in (query, key))
        v = one_hot[:1, :1].expand(*query.shape[:2], -1, -1)
        is_kept = flex_attention(q, k, v, dropout_p=dropout_p) != 0
        weights = weights * is_kept / (1 - dropout_p)
    groups = query.size(1) // key.size(1)
    return weights @ value.double().repeat_interleave(groups, 1), lse
