"""Each way of scaling the model, applied from outside. The order here is the order of use.

--tp shards the heads and the shared expert, and passes DTensors straight to flex_attention.
--ep sends tokens to their experts with all-to-alls. --fsdp is fully_shard, or data_parallel when
traced. --cp makes a ContextParallelPlan. For --pp, trainer.py runs the stages with Schedule1F1B.

What only patched torch has is imported where it is used, so that the rest runs on stock.
"""

from functools import partial

from model import count, Experts, Model, run_experts

import torch
import torch.distributed._functional_collectives as funcol
from torch import nn, Tensor
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    checkpoint_wrapper,
)
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard, MixedPrecisionPolicy
from torch.distributed.tensor import (
    distribute_module,
    distribute_tensor,
    Replicate,
    Shard,
)
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    parallelize_module,
    PrepareModuleInput,
    RowwiseParallel,
)
from torch.fx import GraphModule
from torch.nn.attention.flex_attention import BlockMask


def keep_pipeline_stage(model: Model, mesh: DeviceMesh) -> None:
    stage, stages, names = mesh.get_local_rank(), mesh.size(), list(model.layers)
    for i, name in enumerate(names):
        if i * stages // len(names) != stage:
            del model.layers[name]
    if stage > 0:
        model.embedding = nn.Identity()
    if stage < stages - 1:
        model.norm = model.head = nn.Identity()


def apply_tensor_parallelism(model: Model, mesh: DeviceMesh) -> None:
    inputs = (Replicate(), Replicate(), None)
    plan = {
        "attention": PrepareModuleInput(
            input_layouts=inputs, desired_input_layouts=inputs
        ),
        "attention.query": ColwiseParallel(use_local_output=False),
        "attention.expand": ColwiseParallel(use_local_output=False),
        "attention.out": RowwiseParallel(),
        "shared.gate": ColwiseParallel(),
        "shared.up": ColwiseParallel(),
        "shared.down": RowwiseParallel(),
    }
    for layer in model.layers.values():
        parallelize_module(layer, mesh, plan, src_data_rank=None)
        distribute_module(layer.attention, mesh)  # Replicates the rest.


class ShardedExperts(nn.Module):
    """Holds some of the experts, and sends each token to the rank that has its own."""

    def __init__(self, experts: Experts, mesh: DeviceMesh) -> None:
        super().__init__()
        self.group = mesh.get_group()
        for name, param in experts.named_parameters():
            shards = distribute_tensor(param, mesh, [Shard(0)], src_data_rank=None)
            self.register_parameter(name, nn.Parameter(shards))

    def forward(self, x: Tensor, choices: Tensor) -> Tensor:
        exchange = partial(funcol.all_to_all_single_autograd, group=self.group)
        gate_up, down = self.gate_up.to_local(), self.down.to_local()
        owners, choices = choices // down.size(0), choices % down.size(0)
        order, sizes = owners.argsort(stable=True), count(owners, self.group.size())
        sent, received = sizes.tolist(), exchange(sizes, None, None).tolist()
        x, choices = (exchange(t[order], received, sent) for t in (x, choices))
        out = run_experts(x, choices, gate_up, down)
        return exchange(out, sent, received)[order.argsort()]


def apply_expert_parallelism(model: Model, mesh: DeviceMesh) -> None:
    for layer in model.layers.values():
        layer.experts = ShardedExperts(layer.experts, mesh)


def apply_checkpointing(model: Model) -> None:
    for name, layer in model.layers.items():
        model.layers[name] = checkpoint_wrapper(layer)


def apply_compile(model: Model, backend: str) -> None:
    for name, layer in model.layers.items():
        model.layers[name] = torch.compile(layer, backend=backend, fullgraph=True)


def apply_fsdp(model: Model, mesh: DeviceMesh) -> None:
    policy = MixedPrecisionPolicy(
        model.config.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False
    )
    for module in (*model.layers.values(), model):
        fully_shard(module, mesh=mesh, mp_policy=policy)


def apply_traceable_fsdp(model: Model, mesh: DeviceMesh) -> None:
    from torch.distributed.simple_fsdp import data_parallel

    data_parallel(model, mesh, param_dtype=model.config.dtype)


def optimize_graph(gm: GraphModule, model: Model, has_fsdp: bool, backend: str) -> None:
    from torch._inductor.fx_passes.overlap_manual_scheduling import (
        manual_overlap_bucketing,
    )
    from torch.distributed.simple_fsdp import reshard_after_forward
    from torch.fx.passes.regional_inductor import regional_inductor

    if has_fsdp and torch.is_grad_enabled():
        reshard_after_forward(gm)
        manual_overlap_bucketing(gm, [f"layers.{name}" for name in model.layers])
    if backend == "inductor":
        regional_inductor(gm)


def shard_sequence(
    tokens: Tensor, labels: Tensor, positions: Tensor, mask: BlockMask, mesh: DeviceMesh
) -> tuple[Tensor, Tensor, Tensor, BlockMask]:
    from torch.distributed.tensor.experimental import ContextParallelPlan

    plan = ContextParallelPlan(mask, mesh)
    labels = plan.shard(labels, 1, fill=-100)  # cross_entropy ignores the padding.
    return plan.shard(tokens, 1), labels, plan.shard(positions, 1), plan.block_mask
