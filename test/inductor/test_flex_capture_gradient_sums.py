# Owner(s): ["module: flex attention"]

from unittest import mock

import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    assert_near_with_grads,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.common_flex_triton import interpreted_triton, kernels_of
from torch.testing._internal.common_utils import DeterministicGuard, parametrize


def causal(b, h, i, j):
    return i >= j


def learning(device, length):
    """A score_mod with a tensor for the heads, one for the queries and one for the keys."""
    tables = [
        torch.rand(2, *shape, device=device, requires_grad=True)
        for shape in ((), (length,), (length,))
    ]
    slope, temperature, gate = tables

    def score_mod(score, b, h, i, j):
        return score * temperature[h, i] + slope[1 - h] * (j - i) / length + gate[h, j]

    return score_mod, tables


class TestWithoutGpu(TestCase):
    def test_atomics_are_fewer_than_pairs(self):
        from triton.runtime.interpreter import interpreter_builder as builder

        qkv = make_qkv("cpu", 1, 2, 128, dtype=torch.half)
        with (
            interpreted_triton(),
            mock.patch.object(
                builder, "create_atomic_rmw", wraps=builder.create_atomic_rmw
            ) as atomics,
        ):
            out = torch.compile(flex_attention)(*qkv, learning("cpu", 128)[0])
            out.sum().backward()
        additions = sum(call.args[1].data.size for call in atomics.call_args_list)
        self.assertTrue(0 < additions < 2 * 128 * 128 // 8, additions)


class TestSums(TestCase):
    @parametrize("write_dq", [True, False])
    def test_gradients(self, device, write_dq):
        qkv = make_qkv(device, 1, 2, 150, dtype=torch.half)
        score_mod, tables = learning(device, 150)
        mask = create_block_mask(causal, None, None, 150, 150, device)
        with kernels_of(device):
            out = torch.compile(flex_attention)(
                *qkv, score_mod, mask, kernel_options={"WRITE_DQ": write_dq}
            )
            expected = dense_attention(*qkv, causal, score_mod)
            assert_near_with_grads(out, expected, [*qkv, *tables])


class TestOnDevice(TestCase):
    def test_deterministic_algorithms_warn(self, device):
        qkv, (score_mod, _) = make_qkv(device, 1, 2, 128), learning(device, 128)
        with (
            DeterministicGuard(True),
            self.assertWarnsRegex(UserWarning, "fixed order"),
        ):
            torch.compile(flex_attention, backend="eager")(*qkv, score_mod)


instantiate_device_type_tests(TestSums, globals(), only_for=("cpu", "cuda"))
instantiate_device_type_tests(TestOnDevice, globals(), only_for=("cuda",))

if __name__ == "__main__":
    run_tests()
