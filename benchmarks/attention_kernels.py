"""Each kernel of attention.py, given a case's mask in the way that suits it best."""

import inspect
import random
from collections.abc import Callable
from functools import partial

from attention_cases import (
    Case,
    document_lengths,
    DOCUMENTS,
    PAGES,
    request_lengths,
    SHAPES,
    TRAINING_MODES,
    UNMASKED,
    WINDOWS,
)

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import sdpa_kernel, SDPBackend
from torch.nn.attention.experimental._paged_attention import PagedAttention
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    create_block_mask,
    flex_attention,
)


# Takes the query, key and value, and then the learned tensor if the case has one.
Attention = Callable[..., Tensor]
Mod = Callable[..., Tensor]

SOFT_CAP = 30.0
DROPOUT = 0.1
IS_PATCHED = "sinks" in inspect.signature(flex_attention).parameters


def _neighbourhood(rows: int) -> Mod:
    """33 x 33 pixels of an image that is 128 wide, and stored in tiles of 8 x 16."""

    def is_near(centre: Tensor, other: Tensor, size: int) -> Tensor:
        return (centre.clamp(16, size - 17) - other).abs() <= 16

    def y(i: Tensor) -> Tensor:
        return i // 1024 * 8 + i % 128 // 16

    def x(i: Tensor) -> Tensor:
        return i % 1024 // 128 * 16 + i % 16

    return lambda b, h, i, j: is_near(y(i), y(j), rows) & is_near(x(i), x(j), 128)


def mask_mod(case: Case) -> Mod | None:
    if case.mask in UNMASKED:
        return None
    if queries := case.shape.queries:
        past = torch.tensor(request_lengths(case)).int().cuda() - queries
        return lambda b, h, i, j: i + past[b] >= j
    if width := WINDOWS.get(case.mask):
        return lambda b, h, i, j: (i >= j) & (i - j < width)
    if case.mask in DOCUMENTS:
        rows = map(torch.tensor, document_lengths(case))
        ids = torch.stack([torch.repeat_interleave(row) for row in rows]).int().cuda()
        return lambda b, h, i, j: (i >= j) & (ids[b, i] == ids[b, j])
    if case.mask == "blocks-64":
        count = case.shape.length // 64
        draws = torch.rand(count, count, generator=torch.Generator().manual_seed(0))
        table = (draws < 1 / 8).fill_diagonal_(True).cuda()
        return lambda b, h, i, j: table[i // 64, j // 64]
    if case.mask == "neighbourhood":
        return _neighbourhood(case.shape.length // 128)
    return lambda b, h, i, j: i >= j


def score_mod(case: Case) -> Mod | None:
    if case.mask == "alibi":
        slopes = torch.logspace(-1 / 4, -8, case.shape.heads, base=2).cuda()
        return lambda score, b, h, i, j: score + slopes[h] * (j - i)
    if case.mask == "soft-cap":
        return lambda score, b, h, i, j: SOFT_CAP * torch.tanh(score / SOFT_CAP)
    return None


def useful_flops(case: Case) -> int:
    """Two matmuls over the visible pairs in the forward, and five in the backward."""
    shape, mod = case.shape, mask_mod(case)
    keys = torch.arange(shape.length, device="cuda")
    queries = keys[: shape.queries or None]
    pairs = shape.batch * len(queries) * shape.length
    if mod is not None:
        slabs = queries[:, None].split(1024)
        pairs = int(
            sum(mod(b, 0, i, keys).sum() for b in range(shape.batch) for i in slabs)
        )
    by_qk, by_v = (4, 3) if case.mode in TRAINING_MODES else (1, 1)
    return 2 * pairs * shape.heads * (by_qk * shape.head_dim + by_v * shape.value_dim)


def block_mask(case: Case) -> BlockMask | None:
    length, mod = case.shape.length, mask_mod(case)
    if mod is None:
        return None
    if queries := case.shape.queries:
        blocks = 128, PAGES.get(case.mask, 128)
        return create_block_mask(
            mod, case.shape.batch, None, queries, length, "cuda", blocks
        )
    if length <= 16384:
        batch = case.shape.batch if case.mask in DOCUMENTS else None
        size = 64 if case.mask == "blocks-64" else 128
        return create_block_mask(mod, batch, None, length, length, "cuda", size)
    # Stock would run out of memory. Only causal masks are this long.
    rows = torch.arange(length // 128, dtype=torch.int32, device="cuda")[None, None]
    columns = rows[:, :, None].repeat(1, 1, length // 128, 1)
    diagonal = (columns + rows[..., None]) % (length // 128)
    return BlockMask.from_kv_blocks(
        torch.ones_like(rows), diagonal, rows, columns, mask_mod=mod
    )


def _with_bias(kind: str, mask: BlockMask | None, *inputs: Tensor) -> Tensor:
    q, k, v, table = inputs
    length = k.size(2)
    mod = {
        "learned-alibi": lambda s, b, h, i, j: s + table[h] * (j - i),
        "learned-t5": lambda s, b, h, i, j: s + table[h, j - i + length],
        "learned-pair": lambda s, b, h, i, j: s + table[h, i, j],
    }[kind]
    return flex_attention(q, k, v, mod, mask)


def _with_sinks(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, mask: BlockMask
) -> Tensor:
    if IS_PATCHED:
        return flex_attention(q, k, v, None, mask, enable_gqa=True, sinks=sinks)
    request = AuxRequest(lse=True)
    out, aux = flex_attention(q, k, v, None, mask, enable_gqa=True, return_aux=request)
    return (out * (aux.lse - sinks[:, None]).sigmoid()[..., None]).to(q.dtype)


def _paged_cache(case: Case) -> PagedAttention:
    """Its pages are those of the inputs, in a shuffled order."""
    batch, page = case.shape.batch, PAGES[case.mask]
    cache = PagedAttention(batch * case.shape.length // page, page, batch, "cuda")
    random.Random(0).shuffle(cache.empty_pages)
    for request in torch.tensor(list(enumerate(request_lengths(case)))).cuda():
        cache.reserve(*request.split(1))
    return cache


def flex(case: Case) -> Attention:
    mod, mask = score_mod(case), block_mask(case)
    if case.mask == "window-sinks":
        compiled = torch.compile(_with_sinks, dynamic=False)
        return lambda *inputs: compiled(*inputs, mask)
    if case.mask.startswith("learned"):
        return partial(torch.compile(_with_bias, dynamic=False), case.mask, mask)
    compiled = torch.compile(flex_attention, dynamic=False)
    if case.mask == "dropout":
        return partial(compiled, block_mask=mask, enable_gqa=True, dropout_p=DROPOUT)
    if case.mask not in PAGES:
        return lambda q, k, v: compiled(q, k, v, mod, mask, enable_gqa=True)
    paged = _paged_cache(case).convert_logical_block_mask(mask)

    def attend(q: Tensor, *caches: Tensor) -> Tensor:
        k, v = (x.transpose(1, 2).flatten(0, 1).transpose(0, 1)[None] for x in caches)
        return compiled(q, k, v, mod, paged, enable_gqa=True)

    return attend


def _needs_flex(case: Case) -> bool:
    return "fp8" in case.mode or case.shape == SHAPES["latent"]


def _sdpa(case: Case, backend: SDPBackend) -> Attention | None:
    """PyTorch gives these any other mask only as a dense bias, which skips nothing."""
    masks = ("causal", "none", "dropout", "learned-pair")
    if case.mask not in masks or case.mode == "deterministic":
        return None
    if case.mask == "learned-pair" and backend == SDPBackend.FLASH_ATTENTION:
        backend = SDPBackend.EFFICIENT_ATTENTION
    if case.shape.queries > 1 or _needs_flex(case):
        return None
    is_causal = case.mask not in UNMASKED and not case.shape.queries
    dropout_p = DROPOUT if case.mask == "dropout" else 0.0

    def attend(q: Tensor, k: Tensor, v: Tensor, table: Tensor | None = None) -> Tensor:
        bias = None if table is None else table.bfloat16()[None]
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(
                q, k, v, bias, dropout_p, is_causal, enable_gqa=q.size(1) != k.size(1)
            )

    return attend


def flash_attention_4(case: Case) -> Attention | None:
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func

    others = ("alibi", "blocks-64", "neighbourhood", "learned", "dropout")
    if case.mask.startswith(others) or _needs_flex(case):
        return None
    options: dict[str, object] = {
        "causal": case.mask != "none",
        "deterministic": case.mode == "deterministic",
        "softcap": SOFT_CAP if case.mask == "soft-cap" else 0.0,
    }
    if width := WINDOWS.get(case.mask):
        options["window_size"] = (width - 1, 0)
    lengths = [length for row in document_lengths(case) for length in row]
    offsets, longest = torch.tensor([0, *lengths]).cumsum(0).int().cuda(), max(lengths)
    used = torch.tensor(request_lengths(case)).int().cuda()
    if page := PAGES.get(case.mask):
        table = _paged_cache(case).page_table[:, : case.shape.length // page]
        options["page_table"] = table.clamp(min=0).int()

    def attend(*inputs: Tensor) -> Tensor:
        by_token = [x.transpose(1, 2) for x in inputs[:3]]
        if case.mask in DOCUMENTS:
            out, _ = flash_attn_varlen_func(
                *(x.flatten(0, 1) for x in by_token),
                cu_seqlens_q=offsets,
                cu_seqlens_k=offsets,
                max_seqlen_q=longest,
                max_seqlen_k=longest,
                **options,
            )
            return out.unflatten(0, (case.shape.batch, -1)).transpose(1, 2)
        if page or case.mask == "ragged":
            q, k, v = by_token
            if page:
                k, v = (x.view(-1, page, *x.shape[2:]) for x in (k, v))
            out, _ = flash_attn_varlen_func(q, k, v, seqused_k=used, **options)
            return out.transpose(1, 2)
        sinks = inputs[3].bfloat16() if inputs[3:] else None
        out, _ = flash_attn_func(*by_token, learnable_sink=sinks, **options)
        return out.transpose(1, 2)

    return attend


KERNELS: dict[str, Callable[[Case], Attention | None]] = {
    "Stock": flex,
    "Patched": flex,
    "FA4": flash_attention_4,
    "cuDNN": lambda case: _sdpa(case, SDPBackend.CUDNN_ATTENTION),
    "FA2": lambda case: _sdpa(case, SDPBackend.FLASH_ATTENTION),
}
