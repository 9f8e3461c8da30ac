# Owner(s): ["module: flex attention"]

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import flex_attention
from torch.testing._internal.common_flex_attention import (
    allow_cpu_gradients,
    assert_near_with_grads,
    dense_attention,
    make_qkv,
)


@allow_cpu_gradients()
class TestDenseCapturedGradients(TestCase):
    def test_a_capture_that_is_computed_in_the_graph(self):
        qkv = make_qkv("cpu", length=32)
        weight = torch.randn(32, requires_grad=True)

        def biased(attention):
            bias = weight.sin()
            return attention(*qkv, score_mod=lambda s, b, h, i, j: s + bias[j])

        out = torch.compile(biased, backend="aot_eager", fullgraph=True)(flex_attention)
        assert_near_with_grads(out, biased(dense_attention), (*qkv, weight))


if __name__ == "__main__":
    run_tests()
