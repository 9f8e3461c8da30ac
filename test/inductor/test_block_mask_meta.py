# Owner(s): ["module: flex attention"]

import torch
from torch._subclasses import FakeTensorMode
from torch.nn.attention.flex_attention import create_block_mask, create_mask
from torch.testing._internal.common_utils import run_tests, TestCase


def causal(b, h, i, j):
    return i >= j


class TestBlockMaskWithoutValues(TestCase):
    def test_printing(self):
        masks = [create_block_mask(causal, 2, None, 256, 300, "meta")]
        with FakeTensorMode():
            masks.append(create_block_mask(causal, 2, None, 256, 300, "cpu"))
        for mask in masks:
            self.assertIn("(2, 1, 256, 300)", str(mask))
            self.assertIn("(2, 1, 256, 300)", repr(mask))

    def test_meta_as_the_default_device(self):
        with torch.device("meta"):
            self.assertTrue(create_block_mask(causal, 2, 1, 256, 256).q_indices.is_meta)
            self.assertTrue(create_mask(causal, 2, 1, 256, 256).is_meta)
            self.assertTrue(create_mask(causal, 2, 1, 256, 256, "cpu").is_cpu)


if __name__ == "__main__":
    run_tests()
