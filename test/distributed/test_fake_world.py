# Owner(s): ["oncall: distributed"]

import torch.distributed as dist
from torch.testing._internal.common_fake_world import fake_world
from torch.testing._internal.common_utils import run_tests, TestCase


class TestFakeWorld(TestCase):
    def test_world_ends_with_its_block_even_on_an_error(self):
        with self.assertRaisesRegex(RuntimeError, "rank 5 of 8"), fake_world(8, rank=5):
            raise RuntimeError(f"rank {dist.get_rank()} of {dist.get_world_size()}")
        self.assertFalse(dist.is_initialized())


if __name__ == "__main__":
    run_tests()
