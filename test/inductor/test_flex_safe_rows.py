# Owner(s): ["module: flex attention"]

import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import (
    AuxRequest,
    create_block_mask,
    flex_attention,
)
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    assert_near,
    assert_near_with_grads,
    dense_attention,
    dense_attention_with_lse,
    make_qkv,
)
from torch.testing._internal.common_flex_triton import kernels_of
from torch.testing._internal.common_utils import parametrize


SAFE = {"ROWS_GUARANTEED_SAFE": True}


class TestRowsGuaranteedSafe(TestCase):
    """Every row sees a key, but not in the first tile that the kernel visits."""

    def test_window(self, device):
        def window(b, h, i, j):
            return (i >= j) & (i - j < 8)

        qkv = make_qkv(device, 1, 1, 256, dtype=torch.half)
        block_mask = create_block_mask(window, None, None, 256, 256, device)
        with kernels_of(device):
            out, aux = torch.compile(flex_attention)(
                *qkv,
                block_mask=block_mask,
                kernel_options={**SAFE, "BACKEND": "TRITON"},
                return_aux=AuxRequest(lse=True),
            )
            expected = dense_attention_with_lse(*qkv, window)
            assert_near_with_grads((out, aux.lse), expected, qkv)

    def test_decoding_with_splits_that_see_nothing(self, device):
        def latest(score, b, h, i, j):
            return torch.where(j >= 500 + i, score, -torch.inf)

        qkv = make_qkv(
            device, 1, 1, 2, kv_length=512, dtype=torch.half, requires_grad=False
        )
        with kernels_of(device):
            out = torch.compile(flex_attention)(
                *qkv, latest, kernel_options={**SAFE, "BACKEND": "TRITON_DECODE"}
            )
        assert_near(out, dense_attention(*qkv, score_mod=latest))

    @parametrize("backend", ["TRITON", "TRITON_DECODE"])
    def test_batch_with_no_blocks_keeps_an_infinite_logsumexp(self, device, backend):
        def first_batch(b, h, i, j):
            return b == 0

        qkv = make_qkv(device, 2, 1, 16, kv_length=128, dtype=torch.half)
        block_mask = create_block_mask(first_batch, 2, None, 16, 128, device)
        with kernels_of(device):
            out, aux = torch.compile(flex_attention)(
                *qkv,
                block_mask=block_mask,
                kernel_options={**SAFE, "BACKEND": backend},
                return_aux=AuxRequest(lse=True),
            )
        expected, lse = dense_attention_with_lse(*qkv, first_batch)
        assert_near(out, expected)
        assert_near(aux.lse, lse, "lse", torch.half)


instantiate_device_type_tests(
    TestRowsGuaranteedSafe, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
