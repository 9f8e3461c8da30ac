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


def window(b, h, i, j):
    return (i - j).abs() < 40


class TestSmallBlocks(TestCase):
    @parametrize("q_length,block_size", [(130, (96, 32)), (20, (32, 48))])
    def test_default_tiles(self, device, q_length, block_size):
        qkv = make_qkv(device, 1, 1, q_length, 64, kv_length=130, dtype=torch.half)
        block_mask = create_block_mask(
            window, None, None, q_length, 130, device, block_size
        )
        with kernels_of(device):
            out = torch.compile(flex_attention)(*qkv, block_mask=block_mask)
            assert_near_with_grads(out, dense_attention(*qkv, window), qkv)

    def test_backward_tile_larger_than_a_block_is_refused(self, device):
        qkv = make_qkv(device, 1, 1, 128, dtype=torch.half)
        block_mask = create_block_mask(window, None, None, 128, 128, device, 64)
        with kernels_of(device), self.assertRaisesRegex(Exception, "must be divisible"):
            out = torch.compile(flex_attention)(
                *qkv, block_mask=block_mask, kernel_options={"bwd_BLOCK_M2": 128}
            )
            out.sum().backward()


instantiate_device_type_tests(TestSmallBlocks, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
