# Owner(s): ["module: flex attention"]

import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import (
    flex_attention,
)
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    assert_near,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.common_flex_triton import kernels_of
from torch.testing._internal.common_utils import parametrize


class TestZeroGradients(TestCase):
    @parametrize("kind", ["ignores_the_score", "only_compares"])
    def test_backward(self, device, kind):
        qkv = make_qkv(device, 1, 2, 128, dtype=torch.half)
        table = torch.randn(2, device=device, requires_grad=True)

        def score_mod(score, b, h, i, j):
            if kind == "ignores_the_score":
                return (i - j).abs() / -16
            return torch.where(table[h] > 0, score, score / 2)

        def gradients(out):
            return torch.autograd.grad(out.sum(), [*qkv, table], materialize_grads=True)

        with kernels_of(device):
            actual = gradients(torch.compile(flex_attention)(*qkv, score_mod))
        for pair in zip(actual, gradients(dense_attention(*qkv, None, score_mod))):
            assert_near(*pair)


instantiate_device_type_tests(TestZeroGradients, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
