"""A DeepSeek-style language model of bytes. It knows nothing of parallelism."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn, Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention


@dataclass(frozen=True)
class Config:
    layers: int
    width: int
    heads: int
    latent_dim: int
    content_dim: int  # A query or key has content_dim + rotary_dim.
    rotary_dim: int
    value_dim: int
    experts: int
    expert_width: int
    dtype: torch.dtype  # Of the matrix products. Parameters are kept in float32.
    chosen_experts: int = 2
    vocabulary: int = 256
    sinks: bool = False  # Stock torch has none.


CONFIGS = {
    "tiny": Config(2, 64, 2, 32, 16, 16, 16, 4, 32, torch.float32),
    "gpu": Config(4, 2048, 16, 512, 128, 64, 128, 8, 1024, torch.bfloat16),
}


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    cos, sin = rotation.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).to(x.dtype)


class LatentAttention(nn.Module):
    """Keys and values grow from one small vector a token, and share their rotary part."""

    def __init__(self, c: Config) -> None:
        super().__init__()
        self.config = c
        query_dim, expanded = c.content_dim + c.rotary_dim, c.content_dim + c.value_dim
        self.query = nn.Linear(c.width, c.heads * query_dim, bias=False)
        self.compress = nn.Linear(c.width, c.latent_dim + c.rotary_dim, bias=False)
        self.norm = nn.RMSNorm(c.latent_dim, eps=1e-6)
        self.expand = nn.Linear(c.latent_dim, c.heads * expanded, bias=False)
        self.out = nn.Linear(c.heads * c.value_dim, c.width, bias=False)
        self.sinks = nn.Parameter(torch.randn(c.heads)) if c.sinks else None

    def forward(self, x: Tensor, rotation: Tensor, mask: BlockMask) -> Tensor:
        c = self.config
        q = self.query(x).unflatten(-1, (c.heads, -1))
        q, q_rotary = q.split([c.content_dim, c.rotary_dim], -1)
        latent, k_rotary = self.compress(x).split([c.latent_dim, c.rotary_dim], -1)
        kv = self.expand(self.norm(latent.to(x.dtype))).unflatten(-1, (c.heads, -1))
        k, v = kv.split([c.content_dim, c.value_dim], -1)
        q = torch.cat([q, rotate(q_rotary, rotation)], -1)
        k = torch.cat(
            [k, rotate(k_rotary[:, :, None], rotation).expand_as(q_rotary)], -1
        )
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        options = {"sinks": self.sinks} if c.sinks else {}
        # A traced step compiles what is marked so, and runs the rest as it is.
        with torch.fx.traceback.annotate({"compile_with_inductor": {}}):
            out = flex_attention(q, k, v, block_mask=mask, **options)
        return self.out(out.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, hidden, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


def count(indices: Tensor, size: int) -> Tensor:
    return (indices == torch.arange(size, device=indices.device)[:, None]).sum(1)


def run_experts(x: Tensor, choices: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """Passes row ``i`` of ``x`` through expert ``choices[i]``."""
    order = choices.argsort(stable=True)
    ends = count(choices, down.size(0)).cumsum(0).int()
    gate, up = F.grouped_mm(x[order], gate_up.to(x.dtype).mT, offs=ends).chunk(2, -1)
    out = F.grouped_mm(F.silu(gate) * up, down.to(x.dtype).mT, offs=ends)
    return out[order.argsort()]


class Experts(nn.Module):
    def __init__(self, experts: int, width: int, hidden: int) -> None:
        super().__init__()
        self.gate_up = nn.Parameter(torch.randn(experts, 2 * hidden, width) * 0.02)
        self.down = nn.Parameter(torch.randn(experts, width, hidden) * 0.02)

    def forward(self, x: Tensor, choices: Tensor) -> Tensor:
        return run_experts(x, choices, self.gate_up, self.down)


class Layer(nn.Module):
    def __init__(self, c: Config) -> None:
        super().__init__()
        self.chosen_experts = c.chosen_experts
        self.attention_norm = nn.RMSNorm(c.width, eps=1e-6)
        self.attention = LatentAttention(c)
        self.experts_norm = nn.RMSNorm(c.width, eps=1e-6)
        self.shared = FeedForward(c.width, 2 * c.expert_width)
        self.router = nn.Linear(c.width, c.experts, bias=False)
        self.experts = Experts(c.experts, c.width, c.expert_width)

    def forward(self, x: Tensor, rotation: Tensor, mask: BlockMask) -> Tensor:
        x = x + self.attention(self.attention_norm(x), rotation, mask)
        normed = self.experts_norm(x)
        weights, choices = self.router(normed).sigmoid().topk(self.chosen_experts)
        copies = normed.to(weights.dtype)[:, :, None].expand(*choices.shape, -1)
        routed = self.experts(copies.flatten(0, 2), choices.flatten()).view_as(copies)
        routed = (routed * weights[..., None]).sum(2, dtype=x.dtype)
        return x + self.shared(normed) + routed


class Model(nn.Module):
    def __init__(self, c: Config) -> None:
        super().__init__()
        self.config = c
        self.embedding = nn.Embedding(c.vocabulary, c.width)
        # Layers keep their names when a pipeline stage drops the others.
        self.layers = nn.ModuleDict({str(i): Layer(c) for i in range(c.layers)})
        self.norm = nn.RMSNorm(c.width, eps=1e-6)
        self.head = nn.Linear(c.width, c.vocabulary, bias=False)

    def forward(self, x: Tensor, positions: Tensor, mask: BlockMask) -> Tensor:
        c = self.config
        exponents = torch.arange(0, c.rotary_dim, 2, device=x.device) / c.rotary_dim
        angles = positions[:, :, None, None] * 1e-4**exponents
        rotation = torch.cat([angles.cos(), angles.sin()], -1)
        with torch.autocast(x.device.type, torch.bfloat16, c.dtype == torch.bfloat16):
            x = self.embedding(x)
            for layer in self.layers.values():
                x = layer(x, rotation, mask)
            return self.head(self.norm(x))
