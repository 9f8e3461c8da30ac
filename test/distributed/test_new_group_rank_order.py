# Owner(s): ["oncall: distributed"]

import torch
import torch.distributed as dist
from torch.distributed._local_tensor import LocalTensor, LocalTensorMode
from torch.testing._internal.common_fake_world import fake_world
from torch.testing._internal.common_utils import run_tests, TestCase


class TestNewGroupRankOrder(TestCase):
    def test_group_ranks_follow_the_list(self):
        with fake_world(4, rank=3):
            group = dist.new_group([3, 0, 2], sort_ranks=False)
            self.assertEqual(dist.get_process_group_ranks(group), [3, 0, 2])
            self.assertEqual(group.rank(), 0)
            self.assertEqual(dist.get_global_rank(group, 1), 0)
            self.assertEqual(dist.new_group([3, 0, 2]).rank(), 2)

    def test_local_tensor_broadcasts_from_the_group_rank(self):
        with fake_world(4):
            group = dist.new_group([2, 0], sort_ranks=False)
            x = LocalTensor({rank: torch.tensor([rank]) for rank in range(4)})
            with LocalTensorMode(4):
                dist.broadcast(x, group=group, group_src=0)
        self.assertEqual([x._local_tensors[r].item() for r in range(4)], [2, 3, 2, 3])


if __name__ == "__main__":
    run_tests()
