"""One process of attention.py: prepares its jobs, then times those that it is asked for."""

import json
import math
import sys
import time
from collections.abc import Callable

from attention_cases import Case, document_lengths, Shape, WINDOW
from triton.testing import do_bench

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import sdpa_kernel, SDPBackend
from torch.nn.attention.flex_attention import (
    BlockMask,
    create_block_mask,
    create_mask,
    flex_attention,
)
from torch.nn.attention.varlen import varlen_attn


Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def mask_mod(case: Case) -> Callable[..., Tensor]:
    if case.mask == "window":
        return lambda b, h, i, j: (i >= j) & (i - j < WINDOW)
    if case.mask == "documents":
        rows = [
            torch.repeat_interleave(torch.tensor(r)) for r in document_lengths(case)
        ]
        ids = torch.stack(rows).int().cuda()
        return lambda b, h, i, j: (i >= j) & (ids[b, i] == ids[b, j])
    return lambda b, h, i, j: i >= j


def score_mod(case: Case) -> Callable[..., Tensor] | None:
    if case.mask == "alibi":
        slopes = torch.logspace(-1 / 4, -8, case.shape.heads, base=2).cuda()
        return lambda score, b, h, i, j: score + slopes[h] * (j - i)
    if case.mask == "soft-cap":
        return lambda score, b, h, i, j: 30 * torch.tanh(score / 30)
    return None


def block_mask(case: Case) -> BlockMask:
    length = case.shape.length
    if length <= 8192:
        batch = case.shape.batch if case.mask == "documents" else None
        return create_block_mask(mask_mod(case), batch, None, length, length, "cuda")
    # Stock would run out of memory. Only causal masks are this long.
    rows = torch.arange(length // 128, dtype=torch.int32, device="cuda")[None, None]
    columns = rows[:, :, None].repeat(1, 1, length // 128, 1)
    diagonal = (columns + rows[..., None]) % (length // 128)
    return BlockMask.from_kv_blocks(
        torch.ones_like(rows), diagonal, rows, columns, mask_mod=mask_mod(case)
    )


def flex(case: Case) -> Attention:
    mods = score_mod(case), block_mask(case)
    compiled = torch.compile(flex_attention, dynamic=False)
    return lambda q, k, v: compiled(q, k, v, *mods, enable_gqa=True)


def sdpa(backend: SDPBackend, dense_mask: Tensor | None = None) -> Attention:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(
                q, k, v, dense_mask, is_causal=dense_mask is None, enable_gqa=True
            )

    return attend


def cudnn(case: Case) -> Attention:
    """PyTorch can give cuDNN any mask but the causal one only as a dense bias."""
    if case.mask == "causal":
        return sdpa(SDPBackend.CUDNN_ATTENTION)
    sizes = (case.shape.batch, 1, case.shape.length, case.shape.length)
    allowed = create_mask(mask_mod(case), *sizes, "cuda")
    return sdpa(
        SDPBackend.CUDNN_ATTENTION, torch.where(allowed, 0, -torch.inf).bfloat16()
    )


def flash(case: Case) -> Attention:
    """The varlen interface needs equal heads and head dimensions; the copies are timed too."""
    shape, mask = case
    if mask == "causal" and shape.value_dim == shape.head_dim:
        return sdpa(SDPBackend.FLASH_ATTENTION)
    lengths = [n for row in document_lengths(case) for n in row]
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


KERNELS = {"flex": flex, "deterministic": flex, "cudnn": cudnn, "flash": flash}


class Step:
    """Forward plus backward."""

    def __init__(self, kernel: str, case: Case) -> None:
        shape = case.shape
        dims = [(shape.heads, shape.head_dim), (shape.kv_heads, shape.head_dim)]
        dims += [(shape.kv_heads, shape.value_dim)]
        self.qkv = [
            torch.randn(shape.batch, shape.length, *size, device="cuda")
            .bfloat16()
            .transpose(1, 2)
            .requires_grad_()
            for size in dims
        ]
        self.is_deterministic = kernel == "deterministic"
        self.is_long = shape.length > 16384
        self.attend = KERNELS[kernel](case)
        torch.use_deterministic_algorithms(self.is_deterministic)
        start = time.perf_counter()
        self.cotangent = torch.randn_like(self.attend(*self.qkv))
        self.once()
        self.first_seconds = time.perf_counter() - start

    def __call__(self) -> object:
        torch.use_deterministic_algorithms(self.is_deterministic)
        return torch.autograd.grad(self.attend(*self.qkv), self.qkv, self.cotangent)

    def once(self) -> float:
        start = time.perf_counter()
        self()
        torch.cuda.synchronize()
        return 1000 * (time.perf_counter() - start)

    def milliseconds(self) -> float:
        if self.is_long:
            return self.once()
        # The GPU runs at its power limit, and its clock takes a while to settle there.
        return do_bench(self, warmup=60, rep=120, return_mode="mean")


def main(jobs: str) -> None:
    torch._dynamo.config.recompile_limit = 64
    torch.utils.deterministic.fill_uninitialized_memory = False
    steps: list[Step | None] = []
    for kernel, (shape, mask) in json.loads(jobs):
        try:
            steps.append(Step(kernel, Case(Shape(*shape), mask)))
        except RuntimeError as error:
            if KERNELS[kernel] is flex:
                raise
            print(f"{kernel} cannot serve {shape} {mask}: {error}", file=sys.stderr)
            steps.append(None)
        torch.cuda.empty_cache()

    first_seconds = [step and step.first_seconds for step in steps]
    print(json.dumps([torch.cuda.get_device_name(), first_seconds]), flush=True)
    for request in sys.stdin:
        step = steps[int(request)]
        print(json.dumps(step.milliseconds() if step else math.nan), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
