# Owner(s): ["module: flex attention"]

import torch
import torch.nn.functional as F
from torch._inductor.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import AuxRequest, flex_attention
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    assert_near,
    dense_attention_with_lse,
    make_qkv,
)
from torch.testing._internal.common_flex_triton import kernels_of
from torch.testing._internal.common_utils import parametrize


FLOAT8 = torch.float8_e4m3fn


class TestFloat8Mods(TestCase):
    def setUp(self):
        super().setUp()
        if self.device_type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
            self.skipTest("needs float8")

    def check(self, device, dtype, score_mod, reference=None):
        """The logsumexp is float32, so it shows what a float8 output would hide."""
        qkv = make_qkv(device, 1, 2, 128, 64, requires_grad=False)
        qkv = [x.to(dtype) for x in qkv]
        with kernels_of(device):
            _, aux = torch.compile(flex_attention)(
                *qkv, score_mod, return_aux=AuxRequest(lse=True)
            )
        _, lse = dense_attention_with_lse(*qkv, None, reference or score_mod)
        assert_near(aux.lse, lse, "lse", torch.half)

    def test_float32_scales_of_a_float8_score(self, device):
        # Float8 would round the first to zero, and the second to 448 or NaN.
        small = 5e-4 * (1 + torch.rand(2, 128, device=device))
        large = torch.full([2], 1000.0, device=device)
        self.check(device, FLOAT8, lambda s, b, h, i, j: s * small[h, j] * large[h])

    def test_numbers_and_indices_beside_a_float8_score(self, device):
        def capped(s, b, h, i, j):
            s = 2.1 * torch.tanh(s / 2.1) + 0.3 * (j - i)
            return torch.where(i >= j, s, -1.1) + (0.01 * j).to(s.dtype)

        self.check(device, FLOAT8, capped)

    @parametrize("dtype", [torch.half, FLOAT8])
    def test_a_float8_table(self, device, dtype):
        table = (4 * torch.randn(2, 128, device=device)).to(FLOAT8)
        wide = table.double()
        self.check(
            device,
            dtype,
            lambda s, b, h, i, j: (s + table[h, j]) * table[0, i] / 9,
            lambda s, b, h, i, j: (s + wide[h, j]) * wide[0, i] / 9,
        )

    @parametrize("inference", [False, True])
    def test_composite_operations_on_a_float8_table(self, device, inference):
        table = (2 * torch.randn(2, 128, device=device)).to(FLOAT8)

        def reading(t):
            def score_mod(s, b, h, i, j):
                s = torch.addcmul(s.clip(min=t[h, j]), s, t[h, i], value=0.1)
                s = (
                    s
                    + t[h, i] * t[0, j]
                    - torch.where(i > j, t[1, j], t[0, i]).square()
                )
                s += t[h, j] > t[h, i]
                # No quotient is close to a whole number, where rounding would decide.
                s = s + F.logsigmoid(t[0, j]) + (0.5 * i + 0.013) // (t[1, j].abs() + 8)
                return torch.where(i >= j, s + t[h, j], -torch.inf)

            return score_mod

        with torch.inference_mode(inference):
            self.check(device, torch.half, reading(table), reading(table.double()))

    @parametrize("narrow", ["query", "table"])
    def test_the_gradient_of_a_learned_bias(self, device, narrow):
        if narrow == "query" and device != "cpu":
            self.skipTest("Triton cannot compile the backward's float8 sum")
        dtypes = {"query": torch.half, "table": torch.float, narrow: FLOAT8}
        qkv = make_qkv(device, 1, 2, 128, 64, requires_grad=False)
        qkv = [x.to(dtypes["query"]) for x in qkv]
        table = (1 + torch.rand(128, device=device)).to(dtypes["table"])
        # In float8 its sigmoid is 1, whose derivative is 0.
        bias = (4 + torch.rand(2, 128, device=device)).requires_grad_()

        def gate(w, t):
            def score_mod(s, b, h, i, j):
                x = w[h, j]
                return s + torch.sigmoid(x * t[i]) + F.softplus(-x)

            return score_mod

        with kernels_of(device):
            _, aux = torch.compile(flex_attention)(
                *qkv, gate(bias, table), return_aux=AuxRequest(lse=True)
            )
            (got,) = torch.autograd.grad(1000 * aux.lse.sum(), bias)
        wide = bias.double()
        _, lse = dense_attention_with_lse(*qkv, None, gate(wide, table.double()))
        (expected,) = torch.autograd.grad(1000 * lse.sum(), wide)
        assert_near(got, expected, "bias", torch.half)

    def test_scales_that_are_exponents_are_refused(self, device):
        table = torch.ones(128, device=device).to(torch.float8_e8m0fnu)
        with self.assertRaisesRegex(Exception, r"Call \.float\(\) on the tensor"):
            self.check(device, torch.half, lambda s, b, h, i, j: s * table[j].float())

    def test_an_exported_program_compiles(self, device):
        qkv = make_qkv(device, 1, 2, 128, 16, requires_grad=False)
        table = torch.randn(128, device=device).to(FLOAT8)

        class Attention(torch.nn.Module):
            def forward(self, q, k, v, t):
                return flex_attention(
                    q, k, v, lambda s, b, h, i, j: s + (2 * t[j]).float()
                )

        module = torch.export.export(Attention(), (*qkv, table)).module()
        expected, _ = dense_attention_with_lse(
            *qkv, None, lambda s, b, h, i, j: s + 2 * table.double()[j]
        )
        compiled = torch._inductor.compile(module, [*qkv, table])
        assert_near(compiled(*qkv, table), expected)

    def test_comparisons_and_bits_of_a_float8_table(self, device):
        if device != "cpu":
            self.skipTest("Triton has no float8 constants")
        qkv = make_qkv(device, 1, 2, 128, 16, requires_grad=False)
        values = torch.tensor([0.3, -1.0, 1.0, 2.0]).repeat(32)
        table = values.to(FLOAT8)

        def on_float8(s, b, h, i, j):
            sign = table[j].masked_fill(j < 0, 0).view(torch.int8) < 0
            return s + (table[j] == 0.3) + ((-table[j]).abs() == 0.3) + sign

        expected, _ = dense_attention_with_lse(
            *qkv, None, lambda s, b, h, i, j: s + 2 * (j % 4 == 0) + (j % 4 == 1)
        )
        assert_near(torch.compile(flex_attention)(*qkv, on_float8), expected)

    def test_an_explicit_cast_still_rounds(self, device):
        # In float8 this is 4.
        bias = torch.full([128], 4.2, device=device)
        self.check(
            device,
            torch.half,
            lambda s, b, h, i, j: s + bias[j].to(FLOAT8).float(),
            lambda s, b, h, i, j: s + 4,
        )


instantiate_device_type_tests(TestFloat8Mods, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
