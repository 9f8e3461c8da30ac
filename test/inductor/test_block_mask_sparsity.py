# Owner(s): ["module: flex attention"]


import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import BlockMask, create_block_mask


class TestSparsity(TestCase):
    def test_ragged_last_block(self):
        for length, percent in [(70, 0), (130, 25), (256, 25), (300, 100 / 3)]:
            mask = create_block_mask(
                lambda b, h, i, j: i >= j, 2, 3, length, length, "cpu"
            )
            self.assertEqual(mask.sparsity(), percent)

    def test_narrow_list(self):
        ones = torch.ones(1, 1, 2, 1, dtype=torch.int32)
        mask = BlockMask.from_kv_blocks(
            ones[..., 0], ones, seq_lengths=(256, 512), compute_q_blocks=False
        )
        self.assertEqual(mask.sparsity(), 75)


if __name__ == "__main__":
    run_tests()
