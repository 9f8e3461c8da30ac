# Owner(s): ["oncall: distributed"]

import copy
import functools

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import (
    PipelineStage,
    ScheduleInterleaved1F1B,
    ScheduleInterleavedZeroBubble,
    ScheduleZBVZeroBubble,
)
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_ranks import run_on_ranks
from torch.testing._internal.common_utils import run_tests, TestCase


MICROBATCHES, STAGES, WIDTH = 4, 4, 3


def squared_error(out, target):
    return (out - target).square().mean()


def add_late(layer):
    """A weight backward that writes to .grad by itself, differently on each replica."""
    layer.bias.grad += layer.bias.new_tensor(layer.replica)


def train(device, mesh, schedule_type, late=False, **options):
    """Two steps of two replicas, each with two stages on each of two ranks."""
    (replica, place), data = mesh.get_coordinate(), mesh.get_group("data")
    is_v = schedule_type is ScheduleZBVZeroBubble
    mine = (place, STAGES - 1 - place if is_v else place + 2)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(STAGES))).to(device)
    layers, stages, reductions = copy.deepcopy(model), [], []
    model.double()

    def counted(index, bucket):
        reductions.append(index)
        return allreduce_hook(data, bucket)

    for index in mine:
        layer = layers[index]
        layer.replica = replica
        if options.get("find_unused_parameters"):
            layer.unused = nn.Parameter(torch.ones(1, device=device))
        wrapped = DistributedDataParallel(layer, process_group=data, **options)
        wrapped.register_comm_hook(index, counted)
        examples = [
            torch.zeros(2, WIDTH, device=device, requires_grad=needed)
            for needed in (index > 0, True)
        ]
        runner = functools.partial(add_late, layer)
        stages.append(
            PipelineStage(
                wrapped,
                index,
                STAGES,
                layer.weight.device,
                *examples,
                group=mesh.get_group("pipe"),
                dw_builder=(lambda runner=runner: runner) if late else None,
            )
        )
    schedule = schedule_type(stages, MICROBATCHES, squared_error)

    for step in range(2):
        message = f"{schedule_type.__name__}, {late=}, {options}, step {step}"
        x, target = torch.randn(2, 2, 2 * MICROBATCHES, WIDTH, device=device)
        for module in (model, layers):
            module.zero_grad()
        reductions.clear()
        squared_error(model(x.double()), target).backward()
        schedule.step(
            *([x[replica]] if 0 in mine else []),
            target=target[replica] if STAGES - 1 in mine else None,
        )
        for index in mine:
            ours, whole = layers[index], model[index]
            torch.testing.assert_close(
                (ours.weight.grad, ours.bias.grad),
                (whole.weight.grad.float(), whole.bias.grad.float() + 0.5 * late),
                msg=f"{message}, stage {index}: {{}}".format,
            )
        torch.testing.assert_close(sorted(reductions), sorted(mine), msg=message)


def train_in_every_way(device):
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("data", "pipe"))
    train(device, mesh, ScheduleInterleaved1F1B)
    train(device, mesh, ScheduleInterleavedZeroBubble)
    train(device, mesh, ScheduleZBVZeroBubble, gradient_as_bucket_view=True)
    train(device, mesh, ScheduleInterleavedZeroBubble, find_unused_parameters=True)
    train(device, mesh, ScheduleInterleavedZeroBubble, late=True)
    train(device, mesh, ScheduleInterleaved1F1B, late=True)


class TestScheduleWithDDP(TestCase):
    def test_gradients_are_averaged_once_a_step(self, device):
        run_on_ranks(4, device, train_in_every_way)


instantiate_device_type_tests(TestScheduleWithDDP, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
