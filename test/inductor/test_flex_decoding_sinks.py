# Owner(s): ["module: flex attention"]

import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import (
    AuxRequest,
    create_block_mask,
    flex_attention,
)
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import assert_near, make_qkv
from torch.testing._internal.common_flex_decoding import decoding_kernels_of
from torch.testing._internal.common_flex_extras import dense_with_extras


class TestDecodingSinks(TestCase):
    def test_a_sink_counts_once_in_whole_cut_and_empty_rows(self, device):
        lengths = torch.tensor([900, 0, 7], device=device)
        qkv = make_qkv(
            device,
            3,
            4,
            2,
            kv_heads=2,
            kv_length=900,
            dtype=torch.half,
            requires_grad=False,
        )
        sinks = torch.tensor([6.0, 0.0, -3.0, 1.0], device=device)

        def written(b, h, i, j):
            return j < lengths[b]

        with decoding_kernels_of(device):
            out, aux = torch.compile(flex_attention)(
                *qkv,
                block_mask=create_block_mask(written, 3, None, 2, 900, device),
                enable_gqa=True,
                return_aux=AuxRequest(lse=True),
                sinks=sinks,
            )
        expected, lse = dense_with_extras(*qkv, written, sinks=sinks)
        assert_near(out, expected)
        assert_near(aux.lse, lse, "lse")


instantiate_device_type_tests(TestDecodingSinks, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
