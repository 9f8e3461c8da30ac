# Owner(s): ["oncall: distributed"]

import copy
import tempfile
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed import device_mesh
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import distribute_tensor, Partial, Replicate, Shard
from torch.testing import assert_close
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_fake_world import fake_world
from torch.testing._internal.common_ranks import run_on_ranks
from torch.testing._internal.common_utils import run_tests, TestCase


def check_redistribution(mesh, full):
    rows, columns = [Shard(0)] * mesh.ndim, [Shard(1)] * mesh.ndim
    for source in (None, 0):
        x = distribute_tensor(full, mesh, rows, src_data_rank=source)
        expected = full
        for size, index in zip(mesh.shape, mesh.get_coordinate()):
            expected = expected.chunk(size)[index]
        assert_close(x.to_local(), expected)
        assert_close(x.full_tensor(), full)
    assert_close(x.redistribute(placements=columns).full_tensor(), full)
    total = x.sum(0)
    assert_close(total.placements == (Partial(),) * mesh.ndim, True)
    assert_close(total.redistribute(placements=rows).full_tensor(), full.sum(0))


def check_fsdp_and_its_checkpoint(mesh, folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.fsdp import fully_shard

    reference = torch.nn.Linear(4, 8, device=mesh.device_type)
    model = fully_shard(copy.deepcopy(reference), mesh=mesh)
    x = torch.randn(2, 4, device=mesh.device_type)
    for module in (model, reference):
        module(x).square().sum().backward()
    assert_close(model.weight.grad.full_tensor(), reference.weight.grad)

    dcp.save({"weight": model.weight}, checkpoint_id=folder)
    loaded = {"weight": torch.empty_like(reference.weight)}
    dcp.load(loaded, checkpoint_id=folder)
    assert_close(loaded["weight"], reference.weight)


def check_permuted_meshes(device, folder):
    full = torch.arange(56.0, device=device).view(7, 8)
    line = DeviceMesh(device, [2, 0, 3, 1])
    grid = DeviceMesh(device, [[3, 0], [1, 2]], mesh_dim_names=("a", "b"))
    for mesh in (line, grid, grid._flatten()):
        check_redistribution(mesh, full)
    first = distribute_tensor(full + dist.get_rank(), line, [Replicate()])
    assert_close(first.to_local(), full + 2)
    check_fsdp_and_its_checkpoint(line, folder)


class TestMeshRankOrder(TestCase):
    def assert_group_ranks(self, mesh, *expected):
        groups = mesh.get_all_groups()
        self.assertEqual([dist.get_process_group_ranks(g) for g in groups], expected)
        self.assertEqual([g.rank() for g in groups], mesh.get_coordinate())

    def test_groups_follow_the_mesh(self):
        with fake_world(4, rank=1):
            self.assert_group_ranks(DeviceMesh("cpu", [3, 2, 1, 0]), [3, 2, 1, 0])
            mesh = DeviceMesh("cpu", [[3, 2], [1, 0]], mesh_dim_names=("a", "b"))
            self.assert_group_ranks(mesh, [3, 1], [1, 0])
            split = mesh._flatten()._unflatten(0, (2, 2), ("x", "y"))
            self.assert_group_ranks(split, [3, 1], [1, 0])

    def test_flattening_can_permute_ascending_dims(self):
        with fake_world(4, rank=1):
            mesh = DeviceMesh("cpu", [[0, 2], [1, 3]], mesh_dim_names=("a", "b"))
            self.assert_group_ranks(mesh._flatten(), [0, 2, 1, 3])
            mesh = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("a", "b"))
            swapped = DeviceMesh._concatenate([mesh["b"], mesh["a"]])
            self.assert_group_ranks(swapped._flatten(), [0, 2, 1, 3])

    def test_ascending_world_reuses_the_default_group(self):
        with fake_world(4), mock.patch.object(device_mesh, "new_group") as new_group:
            mesh = DeviceMesh("cpu", [0, 1, 2, 3])
            self.assertIs(mesh.get_group(), dist.group.WORLD)
        new_group.assert_not_called()

    def test_from_group_warns_of_groups_in_another_order(self):
        def from_groups(sort_ranks):
            groups = [
                dist.new_group(r, sort_ranks=sort_ranks) for r in ([0, 3], [1, 0])
            ]
            DeviceMesh.from_group(
                groups, "cpu", [[1, 0], [2, 3]], mesh_dim_names=("a", "b")
            )

        with fake_world(4):
            with self.assertWarnsRegex(UserWarning, "index 1 along mesh dim 1"):
                from_groups(sort_ranks=True)
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                from_groups(sort_ranks=False)


class TestMeshRankOrderOnRanks(TestCase):
    def test_shards_stay_in_order(self, device):
        with tempfile.TemporaryDirectory() as folder:
            run_on_ranks(4, device, check_permuted_meshes, folder)


instantiate_device_type_tests(
    TestMeshRankOrderOnRanks, globals(), only_for=("cpu", "cuda")
)


if __name__ == "__main__":
    run_tests()
