# Owner(s): ["oncall: distributed"]

import copy
import io

import torch
from torch.testing._internal.common_context_parallel import (
    make_plan,
    spans_mask,
)
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_fake_world import fake_world
from torch.testing._internal.common_utils import run_tests, TestCase


class TestSavedMask(TestCase):
    def test_loaded_and_copied_masks_keep_the_exchange(self, device):
        with fake_world(2):
            mask = make_plan(
                spans_mask(device, [(0, 200)], 200, block_size=16)
            ).block_mask
        file = io.BytesIO()
        torch.save(mask, file)
        file.seek(0)
        loaded = torch.load(file, weights_only=True)
        move = torch.compile(lambda m: m.to(device), backend="eager", fullgraph=True)
        self.assertIsNotNone(mask._shard.exchange)
        for other in (loaded, copy.deepcopy(mask), move(mask)):
            self.assertEqual(other._shard, mask._shard)


instantiate_device_type_tests(TestSavedMask, globals(), only_for=("cpu", "cuda"))


if __name__ == "__main__":
    run_tests()
