# Owner(s): ["module: flex attention"]


import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import flex_attention
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    assert_near,
    assert_near_with_grads,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.common_flex_triton import kernels_of


def check_replaced_score(device):
    qkv = make_qkv(device, 1, 1, 128, dtype=torch.half, requires_grad=False)
    bias = torch.randn(128, dtype=torch.double, device=device)

    def by_key(score, b, h, i, j):
        return bias[j]

    assert_near(
        torch.compile(flex_attention)(*qkv, by_key),
        dense_attention(*qkv, score_mod=by_key),
    )


class TestTritonScores(TestCase):
    def test_replaced_score(self, device):
        with kernels_of(device):
            check_replaced_score(device)

    def test_float64_slopes(self, device):
        qkv = make_qkv(device, 1, 1, 128, dtype=torch.half)
        slopes = torch.tensor([0.01], dtype=torch.double, device=device)

        def alibi(score, b, h, i, j):
            return score - slopes[h] * (i - j).abs()

        with kernels_of(device):
            out = torch.compile(flex_attention)(*qkv, alibi)
            assert_near_with_grads(out, dense_attention(*qkv, score_mod=alibi), qkv)


class TestCppScores(TestCase):
    def test_replaced_score(self):
        check_replaced_score("cpu")


instantiate_device_type_tests(TestTritonScores, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
