# Owner(s): ["module: flex attention"]

import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import (
    flex_attention,
)
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    assert_near_with_grads,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.common_flex_triton import kernels_of


class TestModReductions(TestCase):
    def test_dot_products(self, device):
        qkv = make_qkv(device, 1, 2, 128, dtype=torch.half)
        left, right = torch.randn(2, 128, 12, device=device) / 3

        def score_mod(score, b, h, i, j):
            return score + (left[i] * right[j]).sum() + left[j] @ right[i]

        def meant(score, b, h, i, j):
            return score + (left @ right.T)[i, j] + (left @ right.T)[j, i]

        with kernels_of(device):
            out = torch.compile(flex_attention, dynamic=True)(*qkv, score_mod)
            assert_near_with_grads(out, dense_attention(*qkv, None, meant), qkv)

    def test_the_error_has_the_line_and_a_remedy(self, device):
        qkv = make_qkv(device, 1, 2, 128, requires_grad=False)
        table = torch.randn(128, 500, device=device)

        def score_mod(score, b, h, i, j):
            too_long = table[j].sum()
            return score + too_long

        with (
            kernels_of(device),
            self.assertRaisesRegex(
                RuntimeError, r"(?s)look up its result.*too_long = table"
            ),
        ):
            torch.compile(flex_attention)(*qkv, score_mod)


instantiate_device_type_tests(TestModReductions, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
