"""A dense float64 reference for FlexAttention tests. It uses no FlexAttention code."""

from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor


_Mod = Callable[..., Tensor]

# In 16 bits, about eight roundings.
_TOLERANCES = {
    torch.float64: 1e-6,
    torch.float32: 1e-4,
    torch.float16: 4e-3,
    torch.bfloat16: 3e-2,
}
_FLOOR = 1 / 3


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


def allow_cpu_gradients() -> Any:
    """Lifts flex_attention's refusal of CPU inputs that require grad: its eager backward is right.

    Use it as a context manager, or to decorate a function or a class of tests.
    """
    return mock.patch(
        "torch.nn.attention.flex_attention._validate_device", lambda *inputs: None
    )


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


def _assert_rows_near(
    actual: Tensor, expected: Tensor, tolerance: float, name: str
) -> None:
    """Bounds the relative error of each row, and of ever longer runs of rows.

    A row can be small because its terms cancel, as dQ's do where one key takes nearly all the
    weight, and keep the error of terms of ordinary size. That is the floor. Such rows are few,
    so a run gets the floor of one row, and shows a fault that is too small to see in each.
    """
    shape = expected.shape[:-1]
    errors, sizes = (
        x.where(expected.isfinite(), 0.0).square().mean(-1).flatten()
        for x in (actual - expected, expected)
    )
    floor = _FLOOR * tolerance * max(1.0, float(sizes.max().sqrt()))
    run = 1
    while True:
        allowed = tolerance * sizes.sqrt() + floor
        excess, worst = (errors.sqrt() / allowed).max(0)
        if excess > 1:
            first = tuple(map(int, torch.unravel_index(worst * run, shape)))
            raise AssertionError(
                f"{name}: {run} row(s) from {first} on are off by {float(errors[worst] / run) ** 0.5:.3g} "
                f"in root mean square, where {float(allowed[worst]) / run**0.5:.3g} is allowed"
            )
        if len(errors) == 1:
            return
        # Rows that cancel exactly, as under a mask of one key a query, may be many.
        errors = errors.where(sizes > (tolerance * floor) ** 2, 0.0)
        errors, sizes = (
            F.pad(x, (0, -len(x) % 8)).view(-1, 8).sum(1) for x in (errors, sizes)
        )
        run *= 8


def assert_near(
    actual: Tensor,
    expected: Tensor,
    name: str = "out",
    dtype: torch.dtype | None = None,
) -> None:
    """Allows the rounding error of ``dtype``, by default that of ``actual``.

    It takes the inputs of the computation to be of size 1 or more, as ``make_qkv``'s are.
    """
    tolerance = _TOLERANCES[dtype or actual.dtype]
    actual, expected = actual.detach().double(), expected.detach().double()
    magnitude = (
        expected.nan_to_num(0.0, 0.0, 0.0).abs().max() if expected.numel() else 0
    )
    torch.testing.assert_close(
        actual,
        expected,
        rtol=0.0,
        atol=tolerance * max(1.0, float(magnitude)),
        msg=lambda message: f"{name}: {message}",
    )
    if expected.dim() > 1 and expected.numel():
        _assert_rows_near(actual, expected, tolerance, name)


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
