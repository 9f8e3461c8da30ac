# Owner(s): ["oncall: distributed"]

import copy
import pickle

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed import config as dist_config
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor._redistribute import get_redistribute_planner
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_fake_world import fake_world
from torch.testing._internal.common_ranks import run_on_ranks
from torch.testing._internal.common_utils import run_tests, TestCase


def mesh_on_new_group(device="cpu"):
    return DeviceMesh.from_group(dist.new_group(), device, mesh_dim_names=("dp",))


def sharded(mesh, **kwargs):
    return DTensor.from_local(torch.ones(2, 2, **kwargs), mesh, [Shard(0)] * mesh.ndim)


def check_collectives_use_the_groups_of_their_input(device):
    meshes = [mesh_on_new_group(device), mesh_on_new_group(device)]
    x = torch.ones(2, device=device)

    def counts():
        groups = [mesh.get_group() for mesh in meshes]
        return torch.tensor([g._get_sequence_number_for_group() for g in groups])

    def of_mesh(mesh):
        return funcol.all_reduce(x, "sum", mesh) + 0

    def of_new_dtensor(mesh):
        return DTensor.from_local(x, mesh, [Partial()]).full_tensor() + 0

    def of_dtensor(partial):
        return partial.abs().to_local() + 0

    partials = [DTensor.from_local(x, mesh, [Partial()]) for mesh in meshes]
    cases = {of_mesh: meshes, of_new_dtensor: meshes, of_dtensor: partials}
    for function, args in cases.items():
        compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
        for run in (function, compiled):
            for arg, expected in zip(args, ([1, 0], [0, 1])):
                before = counts()
                assert_close(run(arg), x * 2)
                assert_close((counts() - before).tolist(), expected)


class TestMeshGroupIdentity(TestCase):
    def test_results_stay_on_the_groups_of_their_input(self):
        with fake_world(4):
            for mesh in (mesh_on_new_group(), mesh_on_new_group()):
                x = sharded(mesh)
                results = [x + x, x.sum(), x.view(-1), torch.cat([x, x]), x @ x.T]
                for result in results + list(torch._foreach_neg([x])):
                    self.assertIs(result.device_mesh.get_group(), mesh.get_group())

    def test_meshes_with_different_groups_stay_equal_and_mix(self):
        def add(x, y):
            return x + y.redistribute(placements=[Replicate()])

        with fake_world(4):
            first, second = mesh_on_new_group(), mesh_on_new_group()
            self.assertTrue(first == second and hash(first) == hash(second))
            for run in (add, torch.compile(add, backend="aot_eager", fullgraph=True)):
                x, y = (sharded(m, requires_grad=True) for m in (first, second))
                total = run(x, y)
                self.assertIs(total.device_mesh.get_group(), first.get_group())
                (grad,) = torch.autograd.grad(total, x, sharded(second))
                self.assertEqual(grad.to_local(), torch.ones(2, 2))

    def test_nothing_of_a_destroyed_world_is_used(self):
        def double(x):
            return x + x

        compiled = torch.compile(double, backend="aot_eager", fullgraph=True)
        for rank in (0, 3, 3):
            with fake_world(4, rank):
                mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
                x = sharded(mesh)
                self.assertIs(double(x).device_mesh, mesh)
                self.assertIs(compiled(x).device_mesh, mesh)
                planner = get_redistribute_planner(mesh, x._spec.tensor_meta)
                self.assertIs(planner.device_mesh, mesh)

    def test_graph_follows_the_coordinate_after_a_restart(self):
        def own_shard(x, mesh):
            x = DTensor.from_local(x, mesh, [Replicate()])
            return x.redistribute(placements=[Shard(0)]).to_local()

        compiled = torch.compile(own_shard, backend="aot_eager", fullgraph=True)
        for rank in (0, 3):
            with fake_world(4, rank):
                mesh = init_device_mesh("cpu", (4,))
                self.assertEqual(compiled(torch.arange(4), mesh).tolist(), [rank])

    def test_meshes_with_the_same_groups_share_specs_and_graphs(self):
        counter = CompileCounterWithBackend("aot_eager")
        compiled = torch.compile(lambda x, mesh: x * mesh.size(), backend=counter)
        with fake_world(4):
            root = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
            first = root["b"]
            for mesh in (
                first,
                root["b"],
                copy.deepcopy(first),
                pickle.loads(pickle.dumps(first)),
                root._unflatten(0, (1, 2), ("x", "y"))["b"],
            ):
                self.assertIn(sharded(mesh)._spec, {sharded(first)._spec})
                compiled(sharded(mesh), mesh)
        self.assertEqual(counter.frame_count, 1)

    def test_mesh_that_outlives_its_world_still_compiles(self):
        with fake_world(4):
            x = sharded(init_device_mesh("cpu", (4,)))
        with fake_world(4):
            compiled = torch.compile(lambda x: x + x, backend="eager", fullgraph=True)
            self.assertEqual(compiled(x).to_local(), torch.full((2, 2), 2.0))

    @dist_config.patch(compile_on_one_rank=True)
    def test_graph_compiled_on_one_rank_takes_no_groups_from_an_equal_mesh(self):
        with fake_world(4):
            given, captured = (
                init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
                for _ in range(2)
            )
            inner = captured["b"]
            trace = make_fx(
                lambda x, mesh: funcol.all_reduce(x, "sum", inner), tracing_mode="fake"
            )
            graph = trace(torch.ones(2), given).graph
            _, mesh_input = graph.find_nodes(op="placeholder")
            self.assertEqual(len(mesh_input.users), 0)

    def test_disk_cache_tells_groups_apart(self):
        from torch._functorch._aot_autograd.autograd_cache import (
            AOTAutogradCachePickler,
        )

        def key(mesh):
            x = DTensor.from_local(local, mesh, [Shard(0)])
            return AOTAutogradCachePickler(torch.fx.symbolic_trace(lambda: 0)).dumps(x)

        local = torch.ones(2)
        with fake_world(4):
            first, second = mesh_on_new_group(), mesh_on_new_group()
            self.assertTrue(key(first) == key(first) != key(second))


class TestMeshGroupIdentityOnRanks(TestCase):
    def test_collectives_use_the_groups_of_their_input(self, device):
        run_on_ranks(2, device, check_collectives_use_the_groups_of_their_input)


instantiate_device_type_tests(
    TestMeshGroupIdentityOnRanks, globals(), only_for=("cpu", "cuda")
)


if __name__ == "__main__":
    run_tests()
