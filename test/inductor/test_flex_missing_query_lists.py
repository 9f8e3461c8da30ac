# Owner(s): ["module: flex attention"]

import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import (
    BlockMask,
    create_block_mask,
    flex_attention,
)
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    assert_near_with_grads,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.common_flex_triton import kernels_of
from torch.testing._internal.common_utils import parametrize


class TestMissingQueryLists(TestCase):
    @parametrize("compiled", [True, False])
    def test_gradients(self, device, compiled):
        def window(b, h, i, j):
            return (j <= i + 200 * b) & (i - j < 150)

        whole = create_block_mask(window, 2, None, 200, 500, device)
        mask = BlockMask.from_kv_blocks(
            *whole.as_tuple()[2:6],
            mask_mod=window,
            seq_lengths=whole.seq_lengths,
            compute_q_blocks=False,
        )
        qkv = make_qkv(device, 2, 1, 200, kv_length=500, dtype=torch.half)
        attend = torch.compile(flex_attention) if compiled else flex_attention
        with kernels_of(device):
            out = attend(*qkv, block_mask=mask)
            assert_near_with_grads(out, dense_attention(*qkv, window), qkv)
        self.assertIsNone(mask.q_indices)


instantiate_device_type_tests(
    TestMissingQueryLists, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
