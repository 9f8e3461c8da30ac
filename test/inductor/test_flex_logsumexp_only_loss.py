# Owner(s): ["module: flex attention"]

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


class TestLogsumexpOnlyLoss(TestCase):
    def test_compiled(self, device):
        @torch.compile
        def logsumexp(q, k, v):
            return flex_attention(q, k, v, return_aux=AuxRequest(lse=True))[1].lse

        q, k, v = make_qkv(device, batch=1, length=30)
        _, expected = dense_attention_with_lse(q, k, v)
        with kernels_of(device):
            assert_near_with_grads(logsumexp(q, k, v), expected, (q, k))


instantiate_device_type_tests(
    TestLogsumexpOnlyLoss, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
