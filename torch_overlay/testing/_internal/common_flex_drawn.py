"""FlexAttention calls drawn from a seed, and checked against dense float64 attention."""

import dataclasses
import math
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import (
    and_masks,
    AuxRequest,
    BlockMask,
    create_block_mask,
    flex_attention,
)
from torch.testing._internal.common_flex_attention import (
    assert_near,
    dense_attention_with_lse,
)
from torch.utils.checkpoint import checkpoint


_Mod = Callable[..., Tensor]

_MASKS = (
    "none causal window documents padding chunks stripes table by_head offset".split()
)
_SCORES = (
    "none none soft_cap alibi relative bias scalar one_element log distance".split()
)
_LISTS = "created created broadcast shuffled partial_only sliced cropped".split()
_LAYOUTS = "dense dense heads_inner padded transposed".split()


@dataclasses.dataclass(frozen=True)
class Case:
    seed: int
    batch: int
    kv_heads: int
    group: int
    q_length: int
    kv_length: int
    head_dim: int
    value_dim: int
    dtype: torch.dtype
    layouts: tuple[str, ...]
    shared_kv: bool
    sliced_in_graph: bool
    mask: str
    lists: str
    block_size: tuple[int, int]
    score: str
    scale: float | None
    training: bool
    checkpointed: bool
    dynamic: bool

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        return self.batch, self.kv_heads * self.group, self.q_length, self.kv_length


def draw_case(seed: int, small: bool = False) -> Case:
    """A ``small`` case suits Triton's interpreter."""
    rng = random.Random(seed)

    def pick(*values: Any, large: tuple[Any, ...] = ()) -> Any:
        return rng.choice(values if small else values + large)

    lengths = partial(pick, 1, 3, 37, 100, 128, 129, 200, large=(256, 384, 641, 1024))
    dtype = pick(torch.half, large=(torch.half, *[torch.bfloat16] * 3, torch.float))
    wide = () if dtype == torch.float else (64, 96, 128, 128, 192, 256)
    head_dims = partial(pick, 16, 24, 32, large=(64, *wide))
    head_dim, q_length, mask = head_dims(), lengths(), pick(*_MASKS)
    lists = pick(*_LISTS)
    return Case(
        seed=seed,
        batch=pick(1, 2, large=(3,)),
        kv_heads=pick(1, 1, 2),
        group=pick(1, 1, 2, large=(3, 4, 8)),
        q_length=q_length,
        kv_length=pick(q_length, lengths(), lengths()),
        head_dim=head_dim,
        value_dim=pick(head_dim, head_dim, head_dims()),
        dtype=dtype,
        layouts=tuple(pick(*_LAYOUTS) for _ in range(3)),
        shared_kv=mask != "none" and lists != "broadcast" and rng.random() < 0.15,
        sliced_in_graph=rng.random() < 0.25,
        mask=mask,
        lists=lists,
        block_size=pick(
            *[(128, 128)] * 4,
            (64, 64),
            (64, 128),
            (256, 256),
            (96, 96),
            large=((32, 32), (128, 16)),
        ),
        score=pick(*_SCORES),
        scale=pick(None, None, 0.1),
        training=rng.random() < 0.7,
        checkpointed=rng.random() < 0.25,
        dynamic=rng.random() < 0.2,
    )


def _make_input(shape: tuple[int, ...], layout: str, **options: Any) -> Tensor:
    order = {"heads_inner": (0, 2, 1, 3), "transposed": (0, 1, 3, 2)}.get(layout)
    if order is not None:
        return torch.randn([shape[dim] for dim in order], **options).permute(order)
    if layout == "padded":
        return torch.randn([size + 1 for size in shape], **options)[1:, 1:, 1:, 1:]
    return torch.randn(shape, **options)


def _make_mask_mod(case: Case, device: str) -> _Mod | None:
    batch, heads, q_length, kv_length = case.sizes
    # Twice the lengths, for the larger mask that a cropped one is cut from.
    span = 2 * max(q_length, kv_length)
    shift = kv_length - q_length
    ids = (torch.rand(batch + 1, span, device=device) < 0.02).cumsum(-1)
    filled = torch.randint(0, kv_length + 1, (batch + 1,), device=device)
    table = torch.rand(span, span, device=device) < 0.5
    offset = torch.tensor([shift], device=device)

    def causal(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return i + shift >= j

    masks: dict[str, _Mod | None] = {
        "none": None,
        "causal": causal,
        "window": and_masks(causal, lambda b, h, i, j: i + shift - j < 150),
        "documents": lambda b, h, i, j: ids[b, i] == ids[b, j],
        "padding": lambda b, h, i, j: j < filled[b],
        "chunks": lambda b, h, i, j: (i - 128) // 64 >= (j - 192) // 64,
        "stripes": lambda b, h, i, j: (i - 128) % 64 >= (j - 64) % 32,
        "table": lambda b, h, i, j: table[i - j, j],
        "by_head": lambda b, h, i, j: (i - j).abs() < 20 + 130 * h,
        "offset": lambda b, h, i, j: i + offset > j,
    }
    return masks[case.mask]


def _make_score_mod(case: Case, device: str) -> tuple[_Mod | None, list[Tensor]]:
    """The score_mod, and the tensors that it learns."""
    batch, heads, q_length, kv_length = case.sizes
    span = max(q_length, kv_length)
    shapes = {
        "alibi": (heads,),
        "relative": (heads, 2 * span),
        "bias": (batch, q_length, kv_length),
        "scalar": (),
        "one_element": (1,),
        "log": (heads,),
    }
    weight = torch.rand(shapes.get(case.score, ()), device=device) + 0.5
    weight.requires_grad_(case.training)
    scores: dict[str, _Mod | None] = {
        "none": None,
        "soft_cap": lambda s, b, h, i, j: 2 * (s / 2).tanh(),
        "alibi": lambda s, b, h, i, j: s - weight[h] * (i - j).abs() / span,
        "relative": lambda s, b, h, i, j: s + weight[h, i - j],
        "bias": lambda s, b, h, i, j: s * weight[b, i, j],
        "scalar": lambda s, b, h, i, j: s * weight,
        "one_element": lambda s, b, h, i, j: (s * weight).tanh(),
        "log": lambda s, b, h, i, j: s - weight[h] * ((i - j).abs() / span).log1p(),
        "distance": lambda s, b, h, i, j: s - ((i - j) * 1000) ** 2 / (1e3 * span) ** 2,
    }
    return scores[case.score], [weight] if case.score in shapes else []


def _shuffled(num_blocks: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The same lists in a random order, and no wider than their longest row."""
    indices = indices[..., : int(num_blocks.max())]
    unused = (
        torch.arange(indices.size(-1), device=indices.device) >= num_blocks[..., None]
    )
    order = (torch.rand(indices.shape, device=indices.device) + unused).argsort()
    return num_blocks, indices.gather(-1, order)


def _make_block_mask(case: Case, mask_mod: _Mod, device: str) -> BlockMask:
    batch, heads, *lengths = case.sizes
    create = partial(
        create_block_mask, mask_mod, device=device, BLOCK_SIZE=case.block_size
    )
    if case.lists == "broadcast":
        return create(None, None, *lengths)
    if case.lists == "cropped":
        return create(batch, heads, *(2 * n for n in lengths))._adjust(*lengths)
    if case.lists == "sliced":
        mask = create(batch + 1, heads + 1, *lengths)[:batch, :heads]
        mask.mask_mod = mask_mod
        return mask
    mask = create(batch, heads if case.mask == "by_head" else None, *lengths)
    if case.lists == "created":
        return mask
    if case.lists == "partial_only":
        listed = mask.to_dense()
        indices = listed.argsort(descending=True).int()
        lists: tuple[Tensor, ...] = _shuffled(listed.sum(-1).int(), indices)
    else:
        lists = _shuffled(mask.kv_num_blocks, mask.kv_indices)
        lists += _shuffled(mask.full_kv_num_blocks, mask.full_kv_indices)
    return BlockMask.from_kv_blocks(
        *lists,
        BLOCK_SIZE=case.block_size,
        mask_mod=mask_mod,
        seq_lengths=tuple(lengths),
    )


def _error(actual: Tensor, expected: Tensor) -> float:
    difference = (actual.double() - expected.double()).where(expected.isfinite(), 0.0)
    return difference.square().mean().sqrt().item()


def check_case(
    case: Case,
    device: str,
    backend: str | None,
    with_lse: bool = True,
    recompile: bool = True,
    **kernel_options: Any,
) -> dict[str, float]:
    """Compares out, logsumexp and every gradient, and returns their root mean square errors.

    A ``backend`` of None is eager.
    """
    if recompile:
        torch.compiler.reset()
    torch.manual_seed(case.seed)
    batch, heads, q_length, kv_length = case.sizes
    skipped = 5 if case.sliced_in_graph else 0
    kv_shape = 1 if case.shared_kv else batch, case.kv_heads, kv_length + skipped
    shapes = [
        (batch, heads, q_length + skipped, case.head_dim),
        (*kv_shape, case.head_dim),
        (*kv_shape, case.value_dim),
    ]
    qkv = [
        _make_input(shape, layout, device=device, dtype=case.dtype).requires_grad_(
            case.training
        )
        for shape, layout in zip(shapes, case.layouts)
    ]
    mask_mod = _make_mask_mod(case, device)
    score_mod, learned = _make_score_mod(case, device)
    block_mask = None if mask_mod is None else _make_block_mask(case, mask_mod, device)

    def attend(*inputs: Tensor) -> tuple[Tensor, ...]:
        out, aux = flex_attention(
            *(x[:, :, skipped:] if skipped else x for x in inputs),
            score_mod,
            block_mask,
            case.scale,
            enable_gqa=True,
            kernel_options=kernel_options,
            return_aux=AuxRequest(lse=with_lse),
        )
        return (out, aux.lse) if with_lse else (out,)

    run: Any = attend
    if backend is not None:
        run = torch.compile(run, backend=backend, fullgraph=True, dynamic=case.dynamic)
    if case.checkpointed:
        run = partial(checkpoint, run, use_reentrant=False)
    actual = run(*qkv)
    # A gradient has the dtype of its leaf.
    exact = [x.detach().double().requires_grad_(case.training) for x in qkv]
    q, k, v = (x[:, :, skipped:] for x in exact)
    expected = dense_attention_with_lse(q, k, v, mask_mod, score_mod, case.scale)
    errors = {}
    for name, *pair in zip(("out", "logsumexp"), actual, expected):
        assert_near(*pair, f"{name} of {case}", case.dtype)
        errors[name] = _error(*pair)
    if not case.training:
        return errors

    cotangents = [torch.randn_like(x) for x in actual]
    grads = torch.autograd.grad(actual, qkv + learned, cotangents)
    wanted = torch.autograd.grad(
        expected[: len(actual)], exact + learned, [x.double() for x in cotangents]
    )
    for name, grad, want in zip(("dQ", "dK", "dV", "dWeight"), grads, wanted):
        # An entry that sums many rows sums their rounding errors too, even if the rows cancel.
        rows = actual[0].numel() / grad.numel() if name == "dWeight" else 0
        noise = max(1.0, math.sqrt(rows) / 4)
        assert_near(grad / noise, want / noise, f"{name} of {case}", case.dtype)
        errors[name] = _error(grad, want)
    return errors
