# Owner(s): ["module: flex attention"]

import itertools

import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing._internal.common_flex_attention import (
    assert_near,
    dense_attention,
    make_qkv,
)


def causal(b, h, i, j):
    return i >= j


class TestSlices(TestCase):
    def test_index_out_of_range(self):
        mask = create_block_mask(causal, 2, 3, 256, 256, "cpu")
        for index, name in [
            (2, "batch"),
            (-3, "batch"),
            ((0, 3), "head"),
            ((0, 0, 2), "query block"),
        ]:
            with self.assertRaisesRegex(IndexError, f"{name} index .* out of range"):
                mask[index]

    def test_length_of_every_slice(self):
        mask = create_block_mask(causal, None, None, 70, 40, "cpu", BLOCK_SIZE=16)
        lengths = [16, 16, 16, 16, 6]
        for bounds in itertools.product(
            (None, -9, -2, 1, 4), (None, -1, 3, 9), (None, 2, 3)
        ):
            rows = slice(*bounds)
            if lengths[rows]:
                self.assertEqual(mask[:, :, rows].shape, (1, 1, sum(lengths[rows]), 40))
        for row in range(-5, 5):
            self.assertEqual(mask[:, :, row].shape, (1, 1, lengths[row], 40))
        self.assertEqual(mask[:, :, torch.tensor([2, 0])].shape, (1, 1, 32, 40))

    def test_slice_is_a_mask_for_its_queries(self):
        q, k, v = make_qkv("cpu", length=300, requires_grad=False)
        mask = create_block_mask(causal, None, None, 300, 300, "cpu")[:, :, 1:]
        mask.mask_mod = lambda b, h, i, j: i + 128 >= j
        out = flex_attention(q[:, :, 128:], k, v, block_mask=mask)
        assert_near(out, dense_attention(q, k, v, causal)[:, :, 128:])


if __name__ == "__main__":
    run_tests()
