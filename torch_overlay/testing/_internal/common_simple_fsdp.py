"""Models for tests of simple_fsdp, and their check against an unsharded model."""

import copy
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import nn, Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.simple_fsdp import data_parallel
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    parallelize_module,
    RowwiseParallel,
)
from torch.fx import GraphModule
from torch.fx.experimental.traced_step import trace_step
from torch.testing._internal.common_utils import TestCase
from torch.utils.checkpoint import checkpoint


class Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 64, 32))

    def forward(self, x: Tensor) -> Tensor:
        offsets = torch.arange(1, 5, dtype=torch.int32) * 4
        gate, up = (
            torch._grouped_mm(x, weight.mT, offsets)
            for weight in self.weight.chunk(2, 1)
        )
        return gate.tanh() * up.sin()


def sharded_experts(layers: int, param_dtype: torch.dtype | None = None) -> nn.Module:
    model = nn.Sequential(*(Experts() for _ in range(layers)))
    return data_parallel(model, init_device_mesh("cpu", (4,)), param_dtype=param_dtype)


def all_gradients(model: nn.Module, x: Tensor) -> Sequence[Tensor]:
    return torch.autograd.grad(model(x).square().sum(), [x, *model.parameters()])


class Model(nn.Module):
    """Has uneven, empty, tied, frozen and scalar parameters, and reads a child's."""

    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(5, 6), nn.Linear(6, 5)
        self.first, self.last = nn.Linear(5, 5), nn.Linear(5, 5)
        self.last.weight = self.first.weight
        self.first.bias.requires_grad_(False)
        self.head = nn.Linear(5, 1)
        self.scale = nn.Parameter(torch.tensor(2.0))

    def _head(self, x: Tensor) -> Tensor:
        return (x @ self.head.weight.t() + self.head.bias).tanh() * self.scale

    def forward(self, x: Tensor) -> Tensor:
        x = self.last(self.down(self.up(self.first(x)).tanh()))
        return checkpoint(self._head, x, use_reentrant=False)


def step(model: nn.Module, x: Tensor) -> Sequence[Tensor]:
    loss = model(x).square().mean()
    return torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])


def _check_mode(
    passes: Callable[[GraphModule], object],
    mode: str,
    mesh: DeviceMesh,
    tp_mesh: DeviceMesh | None = None,
    dtype: torch.dtype = torch.float32,
) -> None:
    device = mesh.device_type
    reference = Model().to(device)
    model = copy.deepcopy(reference)
    if tp_mesh is not None:
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(model, tp_mesh, plan)
    data_parallel(model.first, mesh, mode, param_dtype=dtype)
    data_parallel(model, mesh, mode, param_dtype=dtype)
    state = {name: p.full_tensor() for name, p in model.state_dict().items()}
    torch.testing.assert_close(state, dict(reference.state_dict()))

    batch = torch.randn(mesh.size(), 3, 5, device=device)
    x = batch[mesh.mesh.flatten().tolist().index(dist.get_rank())].to(dtype)
    traced = trace_step(step, model, x)
    passes(traced.graph_module)
    tolerance = 1e-5 if dtype == torch.float32 else 5e-2
    for gradients in (step(model, x), traced(model, x)):
        params = [p for p in model.parameters() if p.requires_grad]
        for p, actual, expected in zip(
            params, gradients, step(reference, batch), strict=True
        ):
            TestCase().assertEqual(actual.placements, p.placements)
            torch.testing.assert_close(
                actual.full_tensor(), expected, atol=tolerance, rtol=tolerance
            )


def check_all_modes(device: str, passes: Callable[[GraphModule], object]) -> None:
    """On four ranks, in eager and through a graph that has had those passes."""
    flat = init_device_mesh(device, (4,))
    square = init_device_mesh(device, (2, 2), mesh_dim_names=("outer", "inner"))
    _check_mode(passes, "replicate", flat)
    _check_mode(passes, "fully_shard", flat)
    _check_mode(passes, "hybrid_shard", square)
    _check_mode(passes, "hybrid_shard", square, dtype=torch.bfloat16)
    _check_mode(passes, "fully_shard", square["outer"], square["inner"])
    _check_mode(passes, "replicate", square["outer"], square["inner"])
