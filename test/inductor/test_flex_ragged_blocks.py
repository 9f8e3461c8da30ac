# Owner(s): ["module: flex attention"]


import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    assert_near_with_grads,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.common_flex_triton import kernels_of
from torch.testing._internal.common_utils import parametrize


class TestRaggedBlocks(TestCase):
    @parametrize(
        "q_length,kv_length,block", [(3, 130, 128), (130, 130, 128), (384, 384, 256)]
    )
    def test_last_block_listed_first(self, device, q_length, kv_length, block):
        def backwards(rows, cols):
            counts = torch.full((1, 1, rows), cols, dtype=torch.int32, device=device)
            order = torch.arange(cols, dtype=torch.int32, device=device).flip(0)
            return counts, order.repeat(1, 1, rows, 1)

        rows = -(-q_length // block)
        kv_lists, q_lists = backwards(rows, 2), backwards(2, rows)
        block_mask = BlockMask(
            (q_length, kv_length),
            *(0 * kv_lists[0], kv_lists[1].clone(), *kv_lists),
            *(0 * q_lists[0], q_lists[1].clone(), *q_lists),
            (block, block),
            lambda b, h, i, j: i < 0,
        )
        qkv = make_qkv(device, 1, 1, q_length, kv_length=kv_length, dtype=torch.half)
        with kernels_of(device):
            out = torch.compile(flex_attention)(*qkv, block_mask=block_mask)
            assert_near_with_grads(out, dense_attention(*qkv), qkv)


instantiate_device_type_tests(TestRaggedBlocks, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
