"""One process of attention.py: prepares a shape's cases, then times those that it is asked for."""

import sys
from collections.abc import Callable

from attention_cases import BATCH, document_lengths, MASKS, Shape, SHAPES, WINDOW
from triton.testing import do_bench

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import sdpa_kernel, SDPBackend
from torch.nn.attention.flex_attention import (
    create_block_mask,
    create_mask,
    flex_attention,
)
from torch.nn.attention.varlen import varlen_attn


Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def mask_mod(mask: str, length: int) -> Callable[..., Tensor]:
    if mask == "causal":
        return lambda b, h, i, j: i >= j
    if mask == "window":
        return lambda b, h, i, j: (i >= j) & (i - j < WINDOW)
    rows = [
        torch.repeat_interleave(torch.tensor(row))
        for row in document_lengths(mask, length)
    ]
    ids = torch.stack(rows).int().cuda()
    return lambda b, h, i, j: (i >= j) & (ids[b, i] == ids[b, j])


def flex(shape: Shape, mask: str) -> Attention:
    batch = BATCH if mask == "documents" else None
    sizes = (batch, None, shape.length, shape.length)
    block_mask = create_block_mask(mask_mod(mask, shape.length), *sizes, "cuda")
    compiled = torch.compile(flex_attention, dynamic=False)
    return lambda q, k, v: compiled(q, k, v, block_mask=block_mask, enable_gqa=True)


def sdpa(backend: SDPBackend, dense_mask: Tensor | None = None) -> Attention:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(
                q, k, v, dense_mask, is_causal=dense_mask is None, enable_gqa=True
            )

    return attend


def cudnn(shape: Shape, mask: str) -> Attention:
    """PyTorch can give cuDNN any mask but the causal one only as a dense bias."""
    if mask == "causal":
        return sdpa(SDPBackend.CUDNN_ATTENTION)
    sizes = (BATCH, 1, shape.length, shape.length)
    allowed = create_mask(mask_mod(mask, shape.length), *sizes, "cuda")
    return sdpa(
        SDPBackend.CUDNN_ATTENTION, torch.where(allowed, 0, -torch.inf).bfloat16()
    )


def flash(shape: Shape, mask: str) -> Attention:
    """The varlen interface needs equal heads and head dimensions; the copies are timed too."""
    if mask == "causal" and shape.value_dim == shape.head_dim:
        return sdpa(SDPBackend.FLASH_ATTENTION)
    lengths = [n for row in document_lengths(mask, shape.length) for n in row]
    offsets, longest = torch.tensor([0, *lengths]).cumsum(0).int().cuda(), max(lengths)
    window = (WINDOW - 1 if mask == "window" else -1, 0)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if shape.value_dim < shape.head_dim:
            v = F.pad(v, (0, shape.head_dim - shape.value_dim))
        packed = [x.transpose(1, 2).flatten(0, 1) for x in (q, k, v)]
        if shape.kv_heads < shape.heads:
            groups = shape.heads // shape.kv_heads
            packed[1:] = [x.repeat_interleave(groups, 1) for x in packed[1:]]
        return varlen_attn(
            *packed, offsets, offsets, longest, longest, window_size=window
        )

    return attend


def training_step(attend: Attention, qkv: list[Tensor]) -> Callable[[], object]:
    cotangent = torch.randn_like(attend(*qkv))

    def step() -> object:
        return torch.autograd.grad(attend(*qkv), qkv, cotangent)

    step()
    return step


def main(shape_name: str, *kernels: str) -> None:
    shape = SHAPES[shape_name]
    dims = [(shape.heads, shape.head_dim)]
    dims += [(shape.kv_heads, shape.head_dim), (shape.kv_heads, shape.value_dim)]
    qkv = [torch.randn(BATCH, shape.length, *size, device="cuda") for size in dims]
    qkv = [x.bfloat16().transpose(1, 2).requires_grad_() for x in qkv]

    steps = {}
    for kernel in kernels:
        for mask in MASKS:
            attend = {"flex": flex, "cudnn": cudnn, "flash": flash}[kernel](shape, mask)
            try:
                steps[f"{kernel} {mask}"] = training_step(attend, qkv)
            except RuntimeError as error:
                if kernel == "flex":
                    raise
                print(
                    f"{kernel} cannot serve {shape_name} {mask}: {error}",
                    file=sys.stderr,
                )
            torch.cuda.empty_cache()

    print(torch.cuda.get_device_name(), flush=True)
    for request in sys.stdin:
        step = steps.get(request.strip())
        print(
            do_bench(step, warmup=5, rep=40, return_mode="median") if step else "nan",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
