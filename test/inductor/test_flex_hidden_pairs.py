# Owner(s): ["module: flex attention"]


import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing._internal.common_device_type import (
    instantiate_device_type_tests,
)
from torch.testing._internal.common_flex_attention import (
    allow_cpu_gradients,
    assert_near_with_grads,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.common_flex_triton import kernels_of
from torch.testing._internal.common_utils import parametrize


def causal(b, h, i, j):
    return i >= j


@allow_cpu_gradients()
class TestHiddenPairs(TestCase):
    def test_eager_lookup_out_of_range_only_where_hidden(self, device):
        qkv = make_qkv(device, length=40)
        bias = torch.randn(2, 8, device=device, requires_grad=True)
        starts = torch.tensor([3, 20], device=device)

        def window(b, h, i, j):
            return (i >= j) & (i - j < 8) & (j >= starts[b])

        block_mask = create_block_mask(window, 2, None, 40, 40, device)
        out = flex_attention(*qkv, lambda s, b, h, i, j: s * bias[h, i - j], block_mask)
        expected = dense_attention(
            *qkv, window, lambda s, b, h, i, j: s * bias[h, (i - j) % 8]
        )
        assert_near_with_grads(out, expected, (*qkv, bias))

    @parametrize("path", ["eager", "dq_loop", "dk_loop"])
    def test_score_mod_is_nan_where_hidden(self, device, path):
        qkv = make_qkv(device, batch=1, length=30)
        slopes = torch.rand(2, device=device, requires_grad=True)

        def logarithmic(distance):
            return lambda s, b, h, i, j: s - slopes[h] * distance(i - j).float().log1p()

        block_mask = create_block_mask(causal, None, None, 30, 30, device)
        attend = flex_attention if path == "eager" else torch.compile(flex_attention)
        with kernels_of(device):
            out = attend(
                *qkv,
                logarithmic(lambda d: d),
                block_mask,
                kernel_options={"WRITE_DQ": path == "dq_loop"},
            )
            expected = dense_attention(*qkv, causal, logarithmic(torch.abs))
            assert_near_with_grads(out, expected, (*qkv, slopes))


@allow_cpu_gradients()
class TestVisiblePairs(TestCase):
    def test_eager_lookup_out_of_range_where_visible(self):
        bias = torch.randn(8)
        block_mask = create_block_mask(causal, None, None, 40, 40, "cpu")
        with self.assertRaisesRegex(IndexError, "out of bounds"):
            flex_attention(
                *make_qkv("cpu", length=40),
                lambda s, b, h, i, j: s + bias[i - j],
                block_mask,
            )


instantiate_device_type_tests(TestHiddenPairs, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
