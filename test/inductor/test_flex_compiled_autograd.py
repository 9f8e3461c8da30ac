# Owner(s): ["module: flex attention"]

import torch
from torch._dynamo import compiled_autograd
from torch._inductor.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    allow_cpu_gradients,
    assert_near,
    dense_attention,
    make_qkv,
)


def causal(b, h, i, j):
    return i >= j


def soft_cap(score, b, h, i, j):
    return 2 * (score / 2).tanh()


@allow_cpu_gradients()
class TestCompiledAutograd(TestCase):
    def test_an_uncompiled_call_with_a_nonlinear_score_mod(self, device):
        qkv = make_qkv(device, batch=1, length=40)
        mask = create_block_mask(causal, None, None, 40, 40, device)
        reference = dense_attention(*qkv, causal, soft_cap)
        expected = torch.autograd.grad(reference.square().sum(), qkv)
        with compiled_autograd._enable(torch.compile(backend="eager")):
            out = flex_attention(*qkv, soft_cap, mask)
            out.square().sum().backward()
        assert_near(out, reference)
        for name, x, grad in zip(("dQ", "dK", "dV"), qkv, expected):
            assert_near(x.grad, grad, name)


instantiate_device_type_tests(TestCompiledAutograd, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
