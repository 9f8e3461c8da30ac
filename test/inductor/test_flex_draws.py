# Owner(s): ["module: flex attention"]

import dataclasses
from unittest import mock

from torch._dynamo.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import flex_attention
from torch.testing._internal import common_flex_drawn
from torch.testing._internal.common_flex_attention import allow_cpu_gradients
from torch.testing._internal.common_flex_drawn import check_case, draw_case


CASE = dataclasses.replace(
    draw_case(0, small=True),
    q_length=100,
    kv_length=100,
    mask="causal",
    lists="created",
    score="none",
    training=True,
)


@allow_cpu_gradients()
class TestCheckCase(TestCase):
    def test_errors_in_float16_do_not_vanish(self):
        errors = check_case(CASE, "cpu", None)
        for name in ("out", "dQ", "dK", "dV"):
            self.assertTrue(1e-6 < errors[name] < 1e-3, errors)

    def test_wrong_gradient_is_noticed(self):
        def attend(q, k, v, *args, **kwargs):
            return flex_attention(q, k, 2 * v - v.detach(), *args, **kwargs)

        with (
            mock.patch.object(common_flex_drawn, "flex_attention", attend),
            self.assertRaisesRegex(AssertionError, "dV of Case"),
        ):
            check_case(CASE, "cpu", None)


if __name__ == "__main__":
    run_tests()
