# Owner(s): ["module: flex attention"]

import torch
import torch.nn.functional as F
from torch.testing._internal.common_flex_attention import (
    assert_near,
    assert_near_with_grads,
    dense_attention,
    dense_attention_with_lse,
    make_qkv,
)
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    TestCase,
)


def causal(b, h, i, j):
    return i >= j


def as_a_kernel_rounds(q, k, v, cotangent, visible):
    """out, dQ, dK and dV, with float32 sums, and P, dS and the results in the inputs' dtype."""
    dtype, scale = q.dtype, q.size(-1) ** -0.5
    q, k, v, cotangent = (x.detach().float() for x in (q, k, v, cotangent))

    def rounded(x):
        return x.to(dtype).float()

    scores = (q @ k.mT * scale).where(visible, -torch.inf)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    out = rounded(rounded(weights) @ v / weights.sum(-1, keepdim=True))
    p = scores.softmax(-1)
    ds = rounded(p * (cotangent @ v.mT - (cotangent * out).sum(-1, keepdim=True)))
    results = out, ds @ k * scale, ds.mT @ q * scale, rounded(p).mT @ cotangent
    return [x.to(dtype) for x in results]


def results(dtype, mask_mod, length, heads=1, head_dim=64):
    """Pairs of a right kernel's result and the exact one."""
    qkv = make_qkv("cpu", 1, heads, length, head_dim, dtype=dtype)
    exact = [x.detach().double().requires_grad_() for x in qkv]
    cotangent, positions = torch.randn_like(qkv[0]), torch.arange(length)
    out = dense_attention(*exact, mask_mod)
    visible = mask_mod(0, 0, positions[:, None], positions)
    return zip(
        as_a_kernel_rounds(*qkv, cotangent, visible),
        (out, *torch.autograd.grad(out, exact, cotangent.double())),
    )


@instantiate_parametrized_tests
class TestAssertNear(TestCase):
    @parametrize("dtype", [torch.bfloat16, torch.float16])
    def test_rounding_of_a_kernel_passes(self, dtype):
        # With one or two keys, the terms of dQ and dK cancel.
        for width in (1, 2, 3, 256):
            window = lambda b, h, i, j, width=width: (i >= j) & (i - j < width)
            for head_dim in (16, 128):
                for pair in results(dtype, window, 256, 8, head_dim):
                    assert_near(*pair)

    @parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
    def test_planted_faults_are_noticed(self, dtype):
        faults = {
            "later half scaled": lambda x: x[..., 512:, :].mul_(0.8),
            "all scaled a little": lambda x: x.mul_(0.95),
            "one tile scaled": lambda x: x[..., 512:576, :].mul_(0.8),
            "one row lost": lambda x: x[..., 500, :].zero_(),
            "one row repeated": lambda x: x[..., 700, :].copy_(x[..., 699, :]),
            "one column lost": lambda x: x[..., 256:, 5].zero_(),
            "one NaN": lambda x: x[..., -1, -1].fill_(torch.nan),
        }
        for i, (actual, expected) in enumerate(results(dtype, causal, 1024)):
            assert_near(actual, expected)
            for name, plant in faults.items():
                plant(wrong := actual.clone())
                with self.assertRaises(AssertionError, msg=f"{name} in result {i}"):
                    assert_near(wrong, expected)

    def test_small_values_are_compared_too(self):
        expected = torch.randn(4096, 64) / 100
        with self.assertRaisesRegex(AssertionError, r"dQ: \d+ row\(s\) from"):
            assert_near((0.9 * expected).bfloat16(), expected, "dQ")

    def test_infinities_must_agree(self):
        expected = torch.tensor([[1.0, -torch.inf], [2.0, 3.0]])
        assert_near(expected.clone(), expected)
        with self.assertRaises(AssertionError):
            assert_near(expected.nan_to_num(), expected)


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
