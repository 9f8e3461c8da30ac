# Owner(s): ["module: flex attention"]


import torch
from torch._inductor.test_case import run_tests, TestCase
from torch._inductor.utils import run_and_get_code
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    assert_near,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.common_flex_triton import kernels_of
from torch.testing._internal.common_utils import parametrize


class TestDecodingGroups(TestCase):
    @parametrize(
        "q_length,block_size,options",
        [(100, 128, None), (20, 16, None), (4, 128, {"fwd_BLOCK_M": 32})],
    )
    def test_short_query(self, device, q_length, block_size, options):
        def causal_at_end(b, h, i, j):
            return i + 128 - q_length >= j

        qkv = make_qkv(
            device,
            1,
            4,
            q_length,
            kv_heads=1,
            kv_length=128,
            dtype=torch.half,
            requires_grad=False,
        )
        block_mask = create_block_mask(
            causal_at_end, None, None, q_length, 128, device, (block_size, 128)
        )
        with kernels_of(device):
            out, (code,) = run_and_get_code(
                torch.compile(flex_attention),
                *qkv,
                block_mask=block_mask,
                enable_gqa=True,
                kernel_options={"BACKEND": "TRITON_DECODE", **(options or {})},
            )
        self.assertIn("SPLIT_KV", code)
        assert_near(out, dense_attention(*qkv, causal_at_end))


instantiate_device_type_tests(TestDecodingGroups, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
