# Owner(s): ["module: flex attention"]


import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import (
    BlockMask,
    create_block_mask,
    flex_attention,
)
from torch.testing._internal.common_flex_attention import (
    assert_near,
    dense_attention,
    make_qkv,
)


class TestAdjust(TestCase):
    def test_rows_in_any_order(self):
        torch.manual_seed(0)
        order = torch.rand(2, 3, 6, 6).argsort().int()
        counts = torch.randint(0, 4, (2, 2, 3, 6), dtype=torch.int32)
        lists = counts[0], order[..., :3], counts[1], order[..., 3:]
        mask = BlockMask.from_kv_blocks(*lists, seq_lengths=(768, 768))
        for rows, cols in [(6, 6), (4, 2), (1, 5)]:
            cropped = mask._adjust(rows * 128, cols * 128)
            self.assertEqual(cropped.to_dense(), mask.to_dense()[..., :rows, :cols])

    def test_crop_inside_a_full_block(self):
        def anticausal(b, h, i, j):
            return i <= j

        mask = create_block_mask(anticausal, None, None, 384, 384, "cpu")._adjust(
            90, 150
        )
        self.assertEqual(mask.shape, (1, 1, 90, 150))
        self.assertEqual(mask.to_dense()[0, 0].tolist(), [[1, 1]])
        qkv = make_qkv("cpu", length=90, kv_length=150, requires_grad=False)
        assert_near(
            flex_attention(*qkv, block_mask=mask), dense_attention(*qkv, anticausal)
        )

    def test_cannot_grow(self):
        mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 256, 256, "cpu")
        for lengths in [(257, 256), (256, 257)]:
            with self.assertRaisesRegex(ValueError, "can only crop"):
                mask._adjust(*lengths)


if __name__ == "__main__":
    run_tests()
