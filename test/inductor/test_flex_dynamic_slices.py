# Owner(s): ["module: flex attention"]

from unittest import mock

import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import AuxRequest, flex_attention
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    assert_near_with_grads,
    dense_attention_with_lse,
    make_qkv,
)
from torch.testing._internal.common_flex_triton import kernels_of


class TestDynamicSlices(TestCase):
    def test_backward_with_logsumexp(self, device):
        def attend(q, k, v, start):
            out, aux = flex_attention(
                q[:, :, start:], k, v, return_aux=AuxRequest(lse=True)
            )
            return out, aux.lse

        q, k, v = qkv = make_qkv(device, 3, 2, 12, kv_length=9, dtype=torch.half)
        # As on a GPU, where loops are merged only after fusion.
        with (
            kernels_of(device),
            mock.patch("torch._inductor.ir.is_gpu", return_value=True),
        ):
            actual = torch.compile(attend, dynamic=True)(*qkv, 5)
            assert_near_with_grads(
                actual, dense_attention_with_lse(q[:, :, 5:], k, v), qkv
            )


instantiate_device_type_tests(TestDynamicSlices, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
