# Owner(s): ["module: flex attention"]


from unittest import mock

import torch
from torch._inductor.graph import GraphLowering
from torch._inductor.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import flex_attention
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    assert_near_with_grads,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.common_flex_triton import kernels_of
from torch.testing._internal.common_utils import parametrize


class TestScalarGradients(TestCase):
    @parametrize("compiled", [False, True])
    # As on a GPU, where a 0-dim tensor is not passed by value.
    @mock.patch.object(GraphLowering, "is_unspec_arg", lambda *_: False)
    def test_learned_scalar_used_twice(self, device, compiled):
        qkv = make_qkv(device, batch=1, length=30)
        learned = torch.tensor([0.7], device=device, requires_grad=True)

        def run(attention):
            scalar = learned.sum()
            return attention(
                *qkv,
                score_mod=lambda s, b, h, i, j: s * scalar
                - scalar * (i - j).abs() / 50,
            )

        with kernels_of(device):
            out = (torch.compile(run) if compiled else run)(flex_attention)
            assert_near_with_grads(out, run(dense_attention), (*qkv, learned))


instantiate_device_type_tests(TestScalarGradients, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
