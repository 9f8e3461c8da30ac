# Owner(s): ["module: flex attention"]

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import create_mask, flex_attention
from torch.testing._internal.common_flex_attention import (
    assert_near,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
)


class Window:
    def allows(self, b, h, i, j, width=2):
        return (i - j).abs() < width

    def penalize(self, score, b, h, i, j):
        return torch.where(i == j, score, -torch.inf)


def maybe_compiled(function, compiled):
    return (
        torch.compile(function, backend="eager", fullgraph=True)
        if compiled
        else function
    )


def band(width):
    return (torch.arange(8)[:, None] - torch.arange(8)).abs() < width


@instantiate_parametrized_tests
class TestModSignatures(TestCase):
    @parametrize("compiled", [False, True])
    def test_bound_methods_are_told_apart(self, compiled):
        build = maybe_compiled(create_mask, compiled)
        self.assertEqual(build(Window().allows, 1, 1, 8, 8, "cpu")[0, 0], band(2))
        self.assertEqual(build(Window().penalize, 1, 1, 8, 8, "cpu")[0, 0], band(1))

    def test_compiled_create_mask_follows_a_default_argument(self):
        build = maybe_compiled(create_mask, True)
        for width in (2, 5):
            mask_mod = lambda b, h, i, j, width=width: (i - j).abs() < width
            self.assertEqual(build(mask_mod, 1, 1, 8, 8, "cpu")[0, 0], band(width))

    def test_tensor_as_a_default_inside_compile(self):
        def build(width):
            mask_mod = lambda b, h, i, j, width=width: (i - j).abs() < width
            return create_mask(mask_mod, 1, 1, 8, 8, "cpu")[0, 0]

        self.assertEqual(maybe_compiled(build, True)(torch.tensor(3)), band(3))

    @parametrize("compiled", [False, True])
    def test_attention_follows_a_default_argument(self, compiled):
        qkv = make_qkv("cpu", length=8, requires_grad=False)
        attend = maybe_compiled(flex_attention, compiled)
        for slope in (0.5, 2.0):

            def score_mod(score, b, h, i, j, slope=slope):
                return score + slope * (i - j)

            score_mod.__qualname__ = "score_mod"  # as in a loop at the top of a script
            assert_near(attend(*qkv, score_mod), dense_attention(*qkv, None, score_mod))


if __name__ == "__main__":
    run_tests()
