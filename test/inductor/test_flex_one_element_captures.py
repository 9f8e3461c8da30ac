# Owner(s): ["module: flex attention"]


import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    assert_near_with_grads,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.common_flex_triton import kernels_of
from torch.testing._internal.common_utils import parametrize


class TestOneElementCaptures(TestCase):
    @parametrize("compiled", [False, True])
    def test_out_and_gradients(self, device, compiled):
        qkv = make_qkv(device, batch=1, length=30)
        offset = torch.tensor([5], device=device)
        temperature = torch.full((1, 1), 0.7, device=device, requires_grad=True)

        def mask_mod(b, h, i, j):
            return (i + offset >= j) & (j >= offset[0])

        def score_mod(score, b, h, i, j):
            return score * temperature.exp()

        block_mask = create_block_mask(mask_mod, None, None, 30, 30, device)
        attend = torch.compile(flex_attention) if compiled else flex_attention
        with kernels_of(device):
            out = attend(*qkv, score_mod, block_mask)
            expected = dense_attention(*qkv, mask_mod, score_mod)
            assert_near_with_grads(out, expected, (*qkv, temperature))


instantiate_device_type_tests(
    TestOneElementCaptures, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
