# Owner(s): ["module: flex attention"]


import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import flex_attention
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    assert_near,
    assert_near_with_grads,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.common_flex_triton import kernels_of


def attend(attention, q, k, v, table, position):
    end, bias = position + 1, (table * 2)[:, ::2]
    offset = k.size(2) - q.size(2)

    def score_mod(score, b, h, i, j):
        return torch.where(
            (j < end) & (j <= i + offset), score + bias[b, j], -torch.inf
        )

    return attention(q, k, v, score_mod=score_mod)


def check(device, q_length, requires_grad):
    compiled = torch.compile(attend, fullgraph=True, dynamic=True)
    for batch, kv_length, position in [(3, 140, 50), (4, 150, 70)][
        : 1 if requires_grad else 2
    ]:
        qkv = make_qkv(
            device,
            batch,
            1,
            q_length,
            kv_length=kv_length,
            dtype=torch.half,
            requires_grad=requires_grad,
        )
        args = *qkv, torch.randn(batch, 2 * kv_length, device=device), position
        out, expected = compiled(flex_attention, *args), attend(dense_attention, *args)
        if requires_grad:
            assert_near_with_grads(out, expected, qkv)
        else:
            assert_near(out, expected)


class TestCppCaptures(TestCase):
    def test_changing_sizes(self):
        check("cpu", 20, requires_grad=False)


class TestTritonCaptures(TestCase):
    def test_training(self, device):
        with kernels_of(device):
            check(device, 20, requires_grad=True)

    def test_decoding(self, device):
        qkv = make_qkv(
            device, 1, 1, 2, kv_length=100, dtype=torch.half, requires_grad=False
        )
        table = torch.randn(1, 200, device=device)
        compiled = torch.compile(attend, fullgraph=True)
        with kernels_of(device):
            for position in (20, 50, 70):
                args = *qkv, table, position
                assert_near(
                    compiled(flex_attention, *args), attend(dense_attention, *args)
                )


instantiate_device_type_tests(TestTritonCaptures, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
