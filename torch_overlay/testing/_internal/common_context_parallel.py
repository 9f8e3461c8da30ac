"""Masks and a layer for tests of ContextParallelPlan, and their checks against dense attention."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn, Tensor
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, experimental
from torch.nn.attention.flex_attention import (
    BlockMask,
    create_block_mask,
    flex_attention,
)
from torch.testing._internal.common_flex_attention import (
    assert_near,
    dense_attention,
    document_ids,
)
from torch.utils.checkpoint import checkpoint


# This rank's input and mask, and the gradients for the whole sequence.
Batch = tuple[Tensor, BlockMask, Sequence[Tensor]]

LENGTH = 500
# Where each row's second document starts. On two ranks these take different collectives.
PACKINGS = [(100, 300), (256, 256), (0, 450)]


def make_plan(mask: BlockMask, **options: Any) -> Any:
    mesh = init_device_mesh(mask.kv_indices.device.type, (dist.get_world_size(),))
    return experimental.ContextParallelPlan(mask, mesh, **options)


def spans_mask(
    device: str,
    spans: Iterable[tuple[int, int]],
    length: int,
    causal: bool = True,
    block_size: int = 128,
) -> BlockMask:
    """Each span of tokens attends to itself. The tokens between them are padding."""
    starts, stops = torch.zeros(2, length, dtype=torch.int32)
    for start, stop in spans:
        starts[start:stop] = start
        stops[start:stop] = torch.arange(start, stop) + 1 if causal else stop
    starts, stops = starts.to(device, copy=True), stops.to(device, copy=True)

    def mask_mod(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (j >= starts[i]) & (j < stops[i])

    return create_block_mask(mask_mod, None, None, length, length, device, block_size)


def penalty(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return score - 0.02 * (h + 1) * (i - j).abs()


class Layer(nn.Module):
    """Takes a BlockMask for FlexAttention, or a mask_mod for dense attention."""

    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(8, 96, bias=False)
        self.out = nn.Linear(32, 8, bias=False)

    def forward(self, x: Tensor, mask: BlockMask | Callable[..., Tensor]) -> Tensor:
        q, k, v = self.project(x).unflatten(-1, (2, 3, 16)).transpose(1, 2).unbind(3)
        if isinstance(mask, BlockMask):
            out = flex_attention(q, k, v, penalty, mask)
        else:
            out = dense_attention(q, k, v, mask, penalty)
        return self.out(out.transpose(1, 2).flatten(2))


def error(out: Tensor, target: Tensor) -> Tensor:
    return (out - target).square().sum() / LENGTH


def step(model: nn.Module, x: Tensor, mask: Any) -> Sequence[Tensor]:
    return torch.autograd.grad(error(model(x, mask), x), list(model.parameters()))


def checkpointed_step(model: nn.Module, x: Tensor, mask: Any) -> Sequence[Tensor]:
    out = checkpoint(model, x, mask, use_reentrant=False)
    return torch.autograd.grad(error(out, x), list(model.parameters()))


def make_batch(
    reference: nn.Module, mesh: DeviceMesh, cuts: Sequence[int], **options: Any
) -> Batch:
    device = mesh.device_type
    ids = document_ids(device, *cuts, length=LENGTH)

    def mask_mod(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return ids[b, i] == ids[b, j]

    mask = create_block_mask(mask_mod, len(cuts), None, LENGTH, LENGTH, device)
    plan = experimental.ContextParallelPlan(mask, mesh, **options)
    x = torch.randn(len(cuts), LENGTH, 8, device=device)
    expected = step(copy.deepcopy(reference).double(), x.double(), mask_mod)
    return plan.shard(x, 1), plan.block_mask, expected


def assert_mean_near(
    grads: Sequence[DTensor], expected: Sequence[Tensor], mesh: DeviceMesh
) -> None:
    """Data parallelism has taken the mean over the mesh."""
    for ours, theirs in zip(grads, expected, strict=True):
        assert_near(ours.full_tensor() * mesh.size(), theirs)


def assert_sum_near(
    grads: Sequence[Tensor], expected: Sequence[Tensor], mesh: DeviceMesh
) -> None:
    for ours, theirs in zip(grads, expected, strict=True):
        total = ours.full_tensor() if isinstance(ours, DTensor) else ours.contiguous()
        for group in mesh.get_all_groups():
            dist.all_reduce(total, group=group)
        assert_near(total, theirs)


def check_compiled(
    model: nn.Module, mesh: DeviceMesh, batches: Sequence[Batch], backend: str
) -> None:
    counter = CompileCounterWithBackend(backend)
    compiled = copy.copy(model)
    compiled.forward = torch.compile(
        lambda *args: checkpoint(model, *args, use_reentrant=False),
        backend=counter,
        fullgraph=True,
    )
    for x, mask, expected in batches:
        assert_sum_near(step(compiled, x, mask), expected, mesh)
    if counter.frame_count != 1:
        raise AssertionError(f"the batches took {counter.frame_count} graphs, not one")
