# Owner(s): ["oncall: distributed"]

import copy

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_fake_world import fake_world
from torch.testing._internal.common_utils import run_tests, TestCase


RANKS = torch.tensor([[0, 1], [3, 2]])


def build_meshes():
    names = ("a", "b")
    root = init_device_mesh("cpu", (2, 2), mesh_dim_names=names)
    groups = root.get_all_groups()
    return [
        root,
        DeviceMesh("cpu", [[3, 0], [1, 2]]),
        DeviceMesh("cpu", RANKS),
        DeviceMesh.from_group(groups[0], "cpu"),
        DeviceMesh.from_group(groups, "cpu", [[0, 1], [2, 3]], mesh_dim_names=names),
        root["b"],
        root._flatten(),
        root._unflatten(0, (1, 2), ("x", "y")),
        DeviceMesh._concatenate([root["b"], root["a"]]),
        copy.deepcopy(root["a"]),
        root._get_all_submeshes("a")[1],
    ]


def describe(meshes):
    return [
        (
            mesh.mesh.tolist(),
            mesh.get_coordinate(),
            [dist.get_process_group_ranks(group) for group in mesh.get_all_groups()],
        )
        for mesh in meshes
    ]


class TestMeshFakeMode(TestCase):
    def test_meshes_are_the_same_under_fake_mode(self):
        with fake_world(4, rank=3):
            expected = build_meshes()
            with FakeTensorMode():
                meshes = build_meshes()
                described = describe(meshes)
            self.assertTrue(meshes == expected)
            self.assertEqual(described, describe(expected))

    def test_meshes_leave_nothing_in_a_trace(self):
        def negate(x):
            build_meshes()
            return -x

        with fake_world(4, rank=3):
            for pre_dispatch in (False, True):
                trace = make_fx(negate, tracing_mode="fake", pre_dispatch=pre_dispatch)
                nodes = trace(torch.ones(2)).graph.nodes
                self.assertEqual([n.name for n in nodes], ["x_1", "neg", "output"])

    def test_fake_ranks_are_refused(self):
        with fake_world(4), FakeTensorMode():
            with self.assertRaisesRegex(ValueError, "FakeTensor.*Pass a list"):
                DeviceMesh("cpu", torch.arange(4))

    def test_fsdp_builds_its_post_forward_mesh(self):
        with fake_world(4), FakeTensorMode():
            mesh = init_device_mesh("cpu", (4,))
            model = torch.nn.Linear(8, 8)
            fully_shard(model, mesh=mesh, reshard_after_forward=2)
            self.assertEqual(model.weight.to_local().shape, (2, 8))


if __name__ == "__main__":
    run_tests()
