# Owner(s): ["oncall: distributed"]

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import (
    pipeline,
    PipelineStage,
    Schedule1F1B,
    ScheduleDualPipeV,
    ScheduleGPipe,
    ScheduleInterleaved1F1B,
    ScheduleInterleavedZeroBubble,
    ScheduleLoopedBFS,
    ScheduleZBVZeroBubble,
    SplitPoint,
)
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    allow_cpu_gradients,
    assert_near,
    dense_attention,
    document_ids,
)
from torch.testing._internal.common_mask_mods import (
    by_closure,
    by_partial,
    document_mask,
)
from torch.testing._internal.common_ranks import run_on_ranks
from torch.testing._internal.common_utils import run_tests, TestCase


MICROBATCHES = 4
CUTS = (100, 128, 7, 200, 60, 129, 250, 33)
# The stages of each of two ranks.
SCHEDULES = {
    ScheduleGPipe: ([0], [1]),
    Schedule1F1B: ([0], [1]),
    ScheduleLoopedBFS: ([0, 2], [1, 3]),
    ScheduleInterleaved1F1B: ([0, 2], [1, 3]),
    ScheduleInterleavedZeroBubble: ([0, 2], [1, 3]),
    ScheduleZBVZeroBubble: ([0, 3], [1, 2]),
    ScheduleDualPipeV: ([0, 3], [1, 2]),
}


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(32, 96)

    def forward(self, x, block_mask):
        q, k, v = self.project(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        if isinstance(block_mask, BlockMask):
            out = flex_attention(q, k, v, block_mask=block_mask)
        else:
            out = dense_attention(q, k, v, block_mask)
        return x + out.transpose(1, 2).flatten(2)


class Model(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(depth))

    def forward(self, x, block_mask):
        for layer in self.layers:
            x = layer(x, block_mask)
        return x


def squared_error(out, target):
    return (out - target).square().sum() / 256


def check_step(device, schedule, model, local, cuts, positional=False):
    """Steps the schedule, and compares ``local``, its part of the parameters, with dense attention."""
    ids = document_ids(device, *cuts)
    x, target = torch.randn(2, len(cuts), 256, 32, device=device)
    reference = copy.deepcopy(model).double()
    reference.zero_grad()
    squared_error(reference(x.double(), by_closure(ids)), target).backward()

    for parameter in local.values():
        parameter.grad = None
    args = (x,) if "layers.0.project.weight" in local else ()
    kwargs = {"block_mask": document_mask(ids)}
    if positional and args:
        args, kwargs = (x, *kwargs.values()), {}
    is_last = f"layers.{len(model.layers) - 1}.project.weight" in local
    schedule.step(*args, target=target if is_last else None, **kwargs)
    for name, parameter in local.items():
        assert_near(
            parameter.grad, reference.get_parameter(name).grad, f"{schedule}: {name}"
        )


def train_with_schedules(device, schedules, positional):
    for schedule_class in schedules:
        indices = SCHEDULES[schedule_class][dist.get_rank()]
        model = Model(2 * len(indices)).to(device)
        own_device = next(model.parameters()).device
        stages = [
            PipelineStage(model.layers[i], i, len(model.layers), own_device)
            for i in indices
        ]
        schedule = schedule_class(
            stages if len(stages) > 1 else stages[0],
            MICROBATCHES,
            squared_error,
            scale_grads=False,
        )
        local = {
            name: parameter
            for i in indices
            for name, parameter in model.layers[i].named_parameters(f"layers.{i}")
        }
        for cuts in (CUTS, CUTS[::-1]):
            check_step(device, schedule, model, local, cuts, positional)


def trace(model, device):
    x, mask = (
        torch.randn(2, 256, 32, device=device),
        document_mask(document_ids(device, 5, 9)),
    )
    return pipeline(
        model, (x,), {"block_mask": mask}, {"layers.1": SplitPoint.BEGINNING}
    )


def train_a_traced_pipeline(device):
    model = Model(2).to(device)
    stage = trace(copy.deepcopy(model), device).build_stage(
        dist.get_rank(), next(model.parameters()).device
    )
    schedule = Schedule1F1B(stage, MICROBATCHES, squared_error, scale_grads=False)
    for cuts in (CUTS, CUTS[::-1]):
        check_step(device, schedule, model, dict(stage.submod.named_parameters()), cuts)


@allow_cpu_gradients()
def train_in_every_way(device):
    train_with_schedules(device, SCHEDULES, positional=False)
    train_with_schedules(device, [ScheduleGPipe], positional=True)
    train_a_traced_pipeline(device)


@allow_cpu_gradients()
class TestBlockMaskInPipelines(TestCase):
    def test_a_traced_pipe_follows_new_tensors_but_no_other_function(self, device):
        model, ids = Model(2).to(device), document_ids(device, 100, 128)
        pipe, x = trace(model, device), torch.randn(2, 256, 32, device=device)
        expected = copy.deepcopy(model).double()(x.double(), by_closure(ids))
        assert_near(pipe(x, block_mask=document_mask(ids, by_partial))[0], expected)

        other = document_mask(
            ids, lambda ids: lambda b, h, i, j: ids[b, i] >= ids[b, j]
        )
        with self.assertRaisesRegex(ValueError, "another mask_mod"):
            pipe(x, block_mask=other)

    def test_gradients_of_every_schedule(self, device):
        run_on_ranks(2, device, train_in_every_way)


instantiate_device_type_tests(
    TestBlockMaskInPipelines, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
