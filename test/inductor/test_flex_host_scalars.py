# Owner(s): ["module: flex attention"]


import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    assert_near,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.common_flex_triton import kernels_of


class TestHostScalars(TestCase):
    def test_new_values_take_effect(self, device):
        qkv = make_qkv(device, 1, 1, 128, dtype=torch.half, requires_grad=False)
        attend = torch.compile(flex_attention)
        for width, temperature in [
            (torch.tensor(9), torch.tensor(0.5)),
            (torch.tensor(70), torch.tensor(2.0)),
        ]:

            def window(b, h, i, j, width=width):
                return (i - j).abs() < width

            def tempered(score, b, h, i, j, temperature=temperature):
                return score * temperature

            block_mask = create_block_mask(window, None, None, 128, 128, device)
            with kernels_of(device):
                assert_near(
                    attend(*qkv, tempered, block_mask),
                    dense_attention(*qkv, window, tempered),
                )


instantiate_device_type_tests(TestHostScalars, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
