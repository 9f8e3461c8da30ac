"""A dense float64 reference for FlexAttention tests. It uses no FlexAttention code."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


_Mod = Callable[..., Tensor]

# Of the largest expected magnitude.
_TOLERANCES = {
    torch.float64: 1e-6,
    torch.float32: 1e-4,
    torch.float16: 4e-3,
    torch.bfloat16: 3e-2,
}


def dense_attention_with_lse(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask_mod: _Mod | None = None,
    score_mod: _Mod | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and logsumexp. A fully masked row gives zeros and minus infinity."""
    query, key, value = query.double(), key.double(), value.double()
    groups = query.size(1) // key.size(1)
    key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    scores = query @ key.mT * (query.size(-1) ** -0.5 if scale is None else scale)
    indices = [
        torch.arange(size, device=query.device).view(-1, *[1] * (3 - dim))
        for dim, size in enumerate(scores.shape)
    ]
    if score_mod is not None:
        scores = score_mod(scores, *indices).double().expand(scores.shape)
    if mask_mod is not None:
        scores = torch.where(mask_mod(*indices), scores, -torch.inf)
    dead = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(dead, 0.0)
    out = scores.softmax(-1).masked_fill(dead, 0.0) @ value
    return out, scores.logsumexp(-1).masked_fill(dead.squeeze(-1), -torch.inf)


def dense_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask_mod: _Mod | None = None,
    score_mod: _Mod | None = None,
    scale: float | None = None,
) -> Tensor:
    return dense_attention_with_lse(query, key, value, mask_mod, score_mod, scale)[0]


def make_qkv(
    device: str | torch.device,
    batch: int = 2,
    heads: int = 2,
    length: int = 256,
    head_dim: int = 16,
    *,
    kv_heads: int | None = None,
    kv_length: int | None = None,
    value_dim: int | None = None,
    dtype: torch.dtype = torch.float32,
    requires_grad: bool = True,
) -> tuple[Tensor, ...]:
    kv_shape = (batch, kv_heads or heads, kv_length or length)
    shapes = [
        (batch, heads, length, head_dim),
        (*kv_shape, head_dim),
        (*kv_shape, value_dim or head_dim),
    ]
    return tuple(
        torch.randn(shape, device=device, dtype=dtype, requires_grad=requires_grad)
        for shape in shapes
    )


def document_ids(device: str | torch.device, *cuts: int, length: int = 256) -> Tensor:
    """One row for each cut, at which that row's second document starts."""
    positions = torch.arange(length, device=device)
    return (positions >= torch.tensor(cuts, device=device)[:, None]).long()


def assert_near(
    actual: Tensor,
    expected: Tensor,
    name: str = "out",
    dtype: torch.dtype | None = None,
) -> None:
    """Allows the rounding error of ``dtype``, by default that of ``actual``."""
    expected = expected.detach().double()
    magnitude = (
        expected.nan_to_num(0.0, 0.0, 0.0).abs().max() if expected.numel() else 0
    )
    torch.testing.assert_close(
        actual.detach().double(),
        expected,
        rtol=0.0,
        atol=_TOLERANCES[dtype or actual.dtype] * max(1.0, float(magnitude)),
        msg=lambda message: f"{name}: {message}",
    )


def assert_near_with_grads(
    actual: Tensor | Sequence[Tensor],
    expected: Tensor | Sequence[Tensor],
    inputs: Sequence[Tensor],
) -> None:
    """Compares outputs, then the gradients of ``inputs`` for one random cotangent."""
    actual = [actual] if isinstance(actual, Tensor) else actual
    expected = [expected] if isinstance(expected, Tensor) else expected
    dtype = actual[0].dtype
    for i, pair in enumerate(zip(actual, expected, strict=True)):
        assert_near(*pair, f"output {i}", dtype)
    cotangents = [torch.randn_like(out) for out in actual]
    grads = torch.autograd.grad(actual, inputs, cotangents)
    expected_grads = torch.autograd.grad(
        expected, inputs, [c.double() for c in cotangents]
    )
    for i, pair in enumerate(zip(grads, expected_grads)):
        assert_near(*pair, f"gradient of input {i}", dtype)
