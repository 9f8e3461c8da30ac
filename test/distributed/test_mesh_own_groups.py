# Owner(s): ["oncall: distributed"]

import os
import random
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed import device_mesh, distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_fake_world import fake_world
from torch.testing._internal.common_ranks import run_on_ranks
from torch.testing._internal.common_utils import run_tests, TestCase


def spy_on_new_group():
    return mock.patch.object(device_mesh, "new_group", wraps=dist.new_group)


def never_skip():
    return mock.patch.object(
        device_mesh, "_can_skip_new_groups", lambda: False, create=True
    )


def build_groups(ranks, rank):
    with fake_world(26, rank):
        mesh = DeviceMesh("cpu", ranks, mesh_dim_names=("a", "b", "c"))
        groups = []
        if mesh.get_coordinate() is not None:
            flat = DeviceMesh._concatenate([mesh["c"], mesh["a"]])._flatten()
            split = mesh._unflatten(2, (2, 2), ("x", "y"))
            groups = [*mesh.get_all_groups(), flat.get_group(), *split.get_all_groups()]
        groups.append(dist.new_group())
        return [(g.group_name, dist.get_process_group_ranks(g)) for g in groups]


def check_ranks_that_skip_meet_ranks_that_do_not(device):
    if dist.get_rank() in (1, 2):
        with never_skip():
            mesh = init_device_mesh(device, (2, 2))
    else:
        mesh = init_device_mesh(device, (2, 2))
    for dim, expected in enumerate(([2, 4, 2, 4], [1, 1, 5, 5])):
        total = torch.tensor(dist.get_rank(), device=device)
        dist.all_reduce(total, group=mesh.get_group(dim))
        torch.testing.assert_close(total.item(), expected[dist.get_rank()])


class TestMeshOwnGroups(TestCase):
    def test_one_new_group_call_for_each_dim(self):
        with fake_world(1024, rank=77), spy_on_new_group() as new_group:
            mesh = init_device_mesh("cpu", (16, 8, 8), mesh_dim_names=("a", "b", "c"))
            mesh["a", "c"]._flatten()
        self.assertEqual(new_group.call_count, 4)

    def test_groups_keep_their_names(self):
        for ranks in (range(24), random.Random(0).sample(range(26), 24)):
            ranks = torch.tensor(ranks).view(2, 3, 4)
            for rank in range(26):
                with never_skip():
                    expected = build_groups(ranks, rank)
                self.assertEqual(build_groups(ranks, rank), expected)

    def test_every_rank_joins_the_barrier_of_every_group(self):
        with (
            fake_world(8),
            mock.patch.dict(os.environ, TORCH_DIST_INIT_BARRIER="1"),
            mock.patch.object(c10d, "_store_based_barrier") as barrier,
        ):
            init_device_mesh("cpu", (2, 4))
        self.assertEqual(barrier.call_count, 6)

    def test_every_rank_joins_each_split_of_a_bound_communicator(self):
        with (
            fake_world(8),
            mock.patch.object(c10d, "_get_split_source") as source,
            # Without an accelerator, the mesh splits through new_group.
            mock.patch.object(torch.cuda, "is_available", lambda: False),
            mock.patch.object(torch.accelerator, "is_available", lambda: False),
        ):
            dist.group.WORLD.bound_device_id = torch.device("cuda", 0)
            DeviceMesh("cpu", [[1, 2], [3, 4]])
        self.assertEqual(source.return_value.perform_nocolor_split.call_count, 4)

    def test_invalid_rank_in_another_group_raises(self):
        with fake_world(4), self.assertRaisesRegex(ValueError, "world_size"):
            DeviceMesh("cpu", [[0, 1], [2, 4]])


class TestMeshOwnGroupsOnRanks(TestCase):
    def test_ranks_that_skip_meet_ranks_that_do_not(self, device):
        run_on_ranks(4, device, check_ranks_that_skip_meet_ranks_that_do_not)


instantiate_device_type_tests(
    TestMeshOwnGroupsOnRanks, globals(), only_for=("cpu", "cuda")
)


if __name__ == "__main__":
    run_tests()
