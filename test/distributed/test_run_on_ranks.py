# Owner(s): ["oncall: distributed"]

import torch
import torch.distributed as dist
from torch.multiprocessing import ProcessRaisedException
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_ranks import run_on_ranks
from torch.testing._internal.common_utils import run_tests, TestCase


def check_sum_of_ranks(device, expected):
    total = torch.tensor(dist.get_rank() + 1, device=device)
    dist.all_reduce(total)
    if total.item() != expected:
        raise AssertionError(f"the sum is {total.item()}")


class TestRunOnRanks(TestCase):
    def test_ranks_communicate_and_failures_reach_the_caller(self, device):
        with self.assertRaisesRegex(ProcessRaisedException, "the sum is 3"):
            run_on_ranks(2, device, check_sum_of_ranks, 0)


instantiate_device_type_tests(TestRunOnRanks, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
