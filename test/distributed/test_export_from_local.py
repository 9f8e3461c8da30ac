# Owner(s): ["oncall: distributed"]

import io

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import distribute_tensor, DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    parallelize_module,
    RowwiseParallel,
)
from torch.testing import assert_close
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_fake_world import fake_world
from torch.testing._internal.common_ranks import run_on_ranks
from torch.testing._internal.common_utils import run_tests, TestCase


class Gather(torch.nn.Module):
    def __init__(self, mesh):
        super().__init__()
        self.mesh = mesh

    def forward(self, x):
        sharded = DTensor.from_local(x, self.mesh, [Shard(0)])
        return sharded.sin().redistribute(placements=[Replicate()]).to_local() + 1


class ScaleByShard(torch.nn.Module):
    def __init__(self, mesh):
        super().__init__()
        weight = distribute_tensor(torch.ones(8), mesh, [Shard(0)], src_data_rank=None)
        self.weight = torch.nn.Parameter(weight)

    def forward(self, x):
        return x * self.weight.to_local()


def check_values_and_gradients(device):
    mesh = init_device_mesh(device, (2,))
    full = torch.randn(4, 4, device=device, requires_grad=True)
    x = full.detach().chunk(2)[dist.get_rank()].clone().requires_grad_()
    program = torch.export.export(Gather(mesh), (x,))
    assert_close(program.run_decompositions().module()(x), full.sin() + 1)
    (grad,) = torch.autograd.grad(program.module()(x).sum(), x)
    assert_close(grad, x.cos())

    layers = [torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 4)]
    model = torch.nn.Sequential(*layers).to(device)
    expected = model(full)
    expected_grads = torch.autograd.grad(expected.sum(), (full, model[0].weight))
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    exported = torch.export.export(model, (full,)).module()
    out = exported(full) + 0
    grads = torch.autograd.grad(out.sum(), (full, exported.get_parameter("0.weight")))
    assert_close(out, expected)
    assert_close((grads[0] + 0, grads[1].full_tensor()), expected_grads)


class TestExportFromLocal(TestCase):
    def test_strict_and_non_strict(self):
        with fake_world(4):
            model, x = Gather(init_device_mesh("cpu", (4,))), torch.randn(2, 3)
            for strict in (False, True):
                program = torch.export.export(model, (x,), strict=strict)
                self.assertEqual(program.module()(x), model(x))

    def test_dynamic_sizes(self):
        class Scale(torch.nn.Module):
            def forward(self, x):
                rows = x.size(0)
                shape, stride = torch.Size([rows, 12]), (12, 1)
                y = DTensor.from_local(x, mesh, [Shard(1)], shape=shape, stride=stride)
                z = DTensor.from_local(x, mesh, [Shard(1)])
                return (y * z).to_local() * y.size(0)

        with fake_world(4):
            mesh = init_device_mesh("cpu", (4,))
            program = torch.export.export(
                Scale(),
                (torch.randn(5, 3),),
                dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
            )
            x = torch.randn(7, 3)
            self.assertEqual(program.module()(x), x * x * 7)

    def test_decomposed_program_holds_the_collective_and_can_be_saved(self):
        with fake_world(4):
            model, x = Gather(init_device_mesh("cpu", (4,))), torch.randn(2, 3)
            program = torch.export.export(model, (x,)).run_decompositions()
            self.assertIn("all_gather_into_tensor", program.graph_module.code)
            file = io.BytesIO()
            torch.export.save(program, file)
            file.seek(0)
            self.assertEqual(torch.export.load(file).module()(x), model(x))

    def test_to_local_alone_is_still_traced(self):
        with fake_world(4):
            model = ScaleByShard(init_device_mesh("cpu", (4,)))
            program = torch.export.export(model, (torch.ones(2),))
            self.assertNotIn("flat_apply", program.graph_module.code)

    def test_to_local_before_from_local_passes_its_gradient(self):
        with fake_world(4):
            mesh, x = init_device_mesh("cpu", (4,)), torch.randn(2)
            model = torch.nn.Sequential(ScaleByShard(mesh), Gather(mesh))
            grads = [
                torch.autograd.grad(m(x).sum(), m.get_parameter("0.weight"))[0]
                for m in (model, torch.export.export(model, (x,)).module())
            ]
            self.assertEqual(grads[1].to_local(), grads[0].to_local())


class TestExportFromLocalOnRanks(TestCase):
    def test_values_and_gradients(self, device):
        run_on_ranks(2, device, check_values_and_gradients)


instantiate_device_type_tests(
    TestExportFromLocalOnRanks, globals(), only_for=("cpu", "cuda")
)


if __name__ == "__main__":
    run_tests()
