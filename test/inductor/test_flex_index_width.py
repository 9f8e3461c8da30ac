# Owner(s): ["module: flex attention"]


import torch
from torch._inductor.test_case import run_tests, TestCase
from torch._inductor.utils import run_and_get_code
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    assert_near,
    assert_near_with_grads,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.common_flex_triton import kernels_of


class TestIndexWidth(TestCase):
    def test_products_past_int32(self, device):
        def hashed(b, h, i, j):
            return (i * 123456789 + (j << 27)) % 7 < 4

        def fading(score, b, h, i, j):
            return score * (1 - (i - j) ** 6 / 128.0**6)

        qkv = make_qkv(device, 1, 1, 128, dtype=torch.half)
        block_mask = create_block_mask(hashed, None, None, 128, 128, device)
        with kernels_of(device):
            out = torch.compile(flex_attention)(*qkv, fading, block_mask)
            assert_near_with_grads(out, dense_attention(*qkv, hashed, fading), qkv)

    def test_only_lengths_that_need_it_are_widened(self, device):
        def fading(score, b, h, i, j):
            return score - ((i * 2**23) % 7) * j / 1000

        attend = torch.compile(flex_attention, dynamic=True)
        with kernels_of(device):
            for length, is_wide in [(130, False), (300, True)]:
                qkv = make_qkv(
                    device,
                    1,
                    1,
                    length,
                    kv_length=20,
                    dtype=torch.half,
                    requires_grad=False,
                )
                out, (code,) = run_and_get_code(attend, *qkv, fading)
                self.assertEqual(f"{2**23}, tl.int64" in code, is_wide)
                assert_near(out, dense_attention(*qkv, score_mod=fading))


instantiate_device_type_tests(TestIndexWidth, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
