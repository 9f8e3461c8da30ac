# Owner(s): ["oncall: distributed"]

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.simple_fsdp import data_parallel
from torch.distributed.tensor import DTensor, experimental
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    parallelize_module,
    RowwiseParallel,
)
from torch.fx.experimental.traced_step import trace_step
from torch.nn.attention.flex_attention import (
    BlockMask,
    create_block_mask,
    flex_attention,
)
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    assert_near,
    dense_attention,
    document_ids,
)
from torch.testing._internal.common_ranks import run_on_ranks
from torch.testing._internal.common_utils import run_tests, TestCase
from torch.utils.checkpoint import checkpoint


LENGTH = 500
# Where each row's second document starts. On two ranks these take different collectives.
PACKINGS = [(100, 300), (256, 256), (0, 450)]


def penalty(score, b, h, i, j):
    return score - 0.02 * (h + 1) * (i - j).abs()


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.out = (
            nn.Linear(8, 96, bias=False),
            nn.Linear(32, 8, bias=False),
        )

    def forward(self, x, mask):
        q, k, v = self.project(x).unflatten(-1, (2, 3, 16)).transpose(1, 2).unbind(3)
        if isinstance(mask, BlockMask):
            out = flex_attention(q, k, v, penalty, mask)
        else:
            out = dense_attention(q, k, v, mask, penalty)
        return self.out(out.transpose(1, 2).flatten(2))


def error(out, target):
    return (out - target).square().sum() / LENGTH


def step(model, x, mask):
    return torch.autograd.grad(error(model(x, mask), x), list(model.parameters()))


def checkpointed_step(model, x, mask):
    out = checkpoint(model, x, mask, use_reentrant=False)
    return torch.autograd.grad(error(out, x), list(model.parameters()))


def make_batch(reference, mesh, cuts):
    """This rank's input and mask, and the gradients for the whole sequence."""
    device = mesh.device_type
    ids = document_ids(device, *cuts, length=LENGTH)

    def mask_mod(b, h, i, j):
        return ids[b, i] == ids[b, j]

    mask = create_block_mask(mask_mod, len(cuts), None, LENGTH, LENGTH, device)
    plan = experimental.ContextParallelPlan(mask, mesh)
    x = torch.randn(len(cuts), LENGTH, 8, device=device)
    expected = step(copy.deepcopy(reference).double(), x.double(), mask_mod)
    return plan.shard(x, 1), plan.block_mask, expected


def assert_mean_near(grads, expected, mesh):
    """Data parallelism has taken the mean over the mesh."""
    for ours, theirs in zip(grads, expected, strict=True):
        assert_near(ours.full_tensor() * mesh.size(), theirs)


def assert_sum_near(grads, expected, mesh):
    for ours, theirs in zip(grads, expected, strict=True):
        total = ours.full_tensor() if isinstance(ours, DTensor) else ours.contiguous()
        dist.all_reduce(total, group=mesh.get_group())
        assert_near(total, theirs)


def check_compiled(model, mesh, batches, backend):
    counter = CompileCounterWithBackend(backend)
    compiled = copy.copy(model)
    compiled.forward = torch.compile(
        lambda *args: checkpoint(model, *args, use_reentrant=False),
        backend=counter,
        fullgraph=True,
    )
    for x, mask, expected in batches:
        assert_sum_near(step(compiled, x, mask), expected, mesh)
    TestCase().assertEqual(counter.frame_count, 1)


def train_on_two_ranks(device):
    mesh, model = init_device_mesh(device, (2,)), Layer().to(device)
    batches = [make_batch(model, mesh, cuts) for cuts in PACKINGS]
    check_compiled(
        model, mesh, batches, "inductor" if device == "cuda" else "aot_eager"
    )

    x, mask, expected = batches[0]
    assert_sum_near(checkpointed_step(model, x, mask), expected, mesh)

    sharded = fully_shard(copy.deepcopy(model), mesh=mesh)
    error(sharded(x, mask), x).backward()
    assert_mean_near([p.grad for p in sharded.parameters()], expected, mesh)

    sharded = data_parallel(copy.deepcopy(model), mesh)
    traced = trace_step(checkpointed_step, sharded, x, mask)
    for x, mask, expected in batches:
        assert_mean_near(traced(sharded, x, mask), expected, mesh)


class TwoLayers(nn.Sequential):
    def forward(self, x, mask):
        return self[1](self[0](x, mask), mask)


def train_on_four_ranks(device):
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("cp", "other"))
    cp, other = mesh["cp"], mesh["other"]

    model = Layer().to(device)
    batches = [make_batch(model, cp, cuts) for cuts in PACKINGS[:2]]
    styles = {
        "project": ColwiseParallel(use_local_output=False),
        "out": RowwiseParallel(),
    }
    parallelize_module(model, other, styles)
    x, mask, expected = batches[0]
    assert_sum_near(step(model, x, mask), expected, cp)
    check_compiled(model, cp, batches, "aot_eager")

    model, index = TwoLayers(Layer(), Layer()).to(device), other.get_local_rank()
    x, mask, expected = make_batch(model, cp, PACKINGS[0])
    stage = PipelineStage(model[index], index, 2, x.device, group=other.get_group())
    schedule = ScheduleGPipe(stage, 2, error, scale_grads=False)
    if index == 0:
        schedule.step(x, mask=mask)
    else:
        schedule.step(target=x, mask=mask)
    grads = [p.grad for p in model[index].parameters()]
    assert_sum_near(grads, expected[2 * index : 2 * index + 2], cp)


class TestContextParallelTraining(TestCase):
    def test_compiled_checkpointed_traced_and_with_fsdp(self, device):
        run_on_ranks(2, device, train_on_two_ranks)

    def test_with_tensor_and_pipeline_parallelism(self, device):
        run_on_ranks(4, device, train_on_four_ranks)


instantiate_device_type_tests(
    TestContextParallelTraining, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
