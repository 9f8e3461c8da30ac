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


def ramp(j):
    """Centred, since a row's rounding error counts with the mean."""
    return (j - 64) / 128


class TestModForms(TestCase):
    def test_learned_tables_and_a_literal(self, device):
        qkv = make_qkv(device, 1, 2, 128, dtype=torch.half)
        place, gate, decay = tables = [
            torch.rand(shape, device=device, requires_grad=True)
            for shape in ((128,), (2, 128), (2,))
        ]

        def score_mod(score, b, h, i, j):
            score = score * torch.tensor([0.5, 2.0], device=device)[h]
            return score + place[i] * place[j] + gate[h][j] + decay.exp()[h] * ramp(j)

        def meant(score, b, h, i, j):
            score = score * (0.5 + 1.5 * h)
            return score + place[i] * place[j] + gate[h, j] + decay[h].exp() * ramp(j)

        with kernels_of(device):
            for attend in (
                torch.compile(flex_attention, fullgraph=True),
                flex_attention,
            ):
                expected = dense_attention(*qkv, score_mod=meant)
                assert_near_with_grads(
                    attend(*qkv, score_mod), expected, [*qkv, *tables]
                )

    def test_a_scale_that_follows_the_length(self, device):
        @torch.compile(fullgraph=True, dynamic=True)
        def attend(q, k, v):
            return flex_attention(q, k, v, scale=32 / k.size(2))

        with kernels_of(device), torch._dynamo.config.patch(error_on_recompile=True):
            for length in (130, 200):
                qkv = make_qkv(device, 1, 2, length, dtype=torch.half)
                expected = dense_attention(*qkv, scale=32 / length)
                assert_near_with_grads(attend(*qkv), expected, qkv)

    def test_a_captured_float_under_dynamic_shapes(self, device):
        def capped_at(cap):
            return lambda score, b, h, i, j: cap * torch.tanh(score / cap)

        attend = torch.compile(flex_attention, fullgraph=True, dynamic=True)
        qkv = make_qkv(device, 1, 2, 130, dtype=torch.half)
        with kernels_of(device):
            for score_mod in (capped_at(1.5), capped_at(0.5)):
                expected = dense_attention(*qkv, None, score_mod)
                assert_near_with_grads(attend(*qkv, score_mod), expected, qkv)

    def test_a_derived_value_may_be_changed_in_place(self, device):
        weights = torch.rand(2, device=device, requires_grad=True)

        def score_mod(score, b, h, i, j):
            total = weights.sum()
            total *= 2
            return score * total

        qkv = make_qkv(device, 1, 2, 32, requires_grad=False)
        expected = dense_attention(*qkv, None, score_mod)
        assert_near(flex_attention(*qkv, score_mod), expected)


instantiate_device_type_tests(TestModForms, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
