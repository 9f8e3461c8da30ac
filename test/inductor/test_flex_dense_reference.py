# Owner(s): ["module: flex attention"]

import torch
import torch.nn.functional as F
from torch.testing._internal.common_flex_attention import (
    assert_near_with_grads,
    dense_attention,
    dense_attention_with_lse,
    make_qkv,
)
from torch.testing._internal.common_utils import run_tests, TestCase


class TestDenseReference(TestCase):
    def test_agrees_with_scaled_dot_product_attention(self):
        qkv = make_qkv("cpu", heads=4, kv_heads=2, length=20, dtype=torch.float64)
        bias = torch.randn(4, 20, 20, dtype=torch.float64)
        attn_mask = bias.masked_fill(~torch.ones(20, 20).tril().bool(), -torch.inf)
        assert_near_with_grads(
            F.scaled_dot_product_attention(*qkv, attn_mask, enable_gqa=True),
            dense_attention(
                *qkv, lambda b, h, i, j: i >= j, lambda s, b, h, i, j: s + bias[h, i, j]
            ),
            qkv,
        )

    def test_fully_masked_row(self):
        qkv = make_qkv("cpu", length=4)
        out, lse = dense_attention_with_lse(*qkv, lambda b, h, i, j: i > j)
        self.assertEqual(out[:, :, 0].count_nonzero(), 0)
        self.assertTrue(lse[:, :, 0].isneginf().all())
        for grad in torch.autograd.grad(out.sum(), qkv):
            self.assertTrue(grad.isfinite().all())

    def test_wrong_gradient_is_noticed(self):
        q, k, v = make_qkv("cpu", length=8)
        out = F.scaled_dot_product_attention(q, 2 * k - k.detach(), v)
        with self.assertRaisesRegex(AssertionError, "gradient of input 1"):
            assert_near_with_grads(out, dense_attention(q, k, v), (q, k, v))


if __name__ == "__main__":
    run_tests()
