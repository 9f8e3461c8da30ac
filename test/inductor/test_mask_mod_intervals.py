# Owner(s): ["module: flex attention"]

import itertools
import random

import torch
from torch.nn.attention._mask_analysis import intervals
from torch.nn.attention._mask_analysis.program import compute, Program
from torch.nn.attention._mask_analysis.trace import trace
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_mask_expressions import DRAWS, Expressions
from torch.testing._internal.common_utils import run_tests, TestCase


LENGTHS, BLOCK = (1, 2, 72, 72), 6


def block_extremes(value):
    for dim in (3, 2):
        value = value.unflatten(dim, (-1, min(BLOCK, value.size(dim))))
    return value.amin((3, 5)), value.amax((3, 5))


class TestMaskModIntervals(TestCase):
    def test_bounds_contain_every_value(self, device):
        def check(node, exact, bounds):
            if isinstance(bounds, intervals.Interval):
                lo, hi = block_extremes(exact)
                inside = (bounds.lo <= lo) & (hi <= bounds.hi)
                self.assertTrue(inside.all(), f"{node.op} in {source}")
                self.assertLessEqual(bounds.extent[0], exact.min().item(), source)
                self.assertGreaterEqual(bounds.extent[1], exact.max().item(), source)
            return exact, bounds

        def measured(node, exact):
            if not intervals.can_bound(node):
                return exact, None
            extent = intervals.extent_of(node, LENGTHS)
            bounds = intervals.Interval(*block_extremes(exact), extent)
            return check(node, exact, intervals.if_finite(bounds))

        def step(node, inputs):
            exact = compute(node, [x[0] if type(x) is tuple else x for x in inputs])
            if not node.reads_pairs and node.op != "constant":
                return measured(node, exact)
            bounds = [x[1] if type(x) is tuple else x for x in inputs]
            return check(node, exact, intervals.bound(exact.device, node, bounds))

        indices = [
            torch.arange(n, device=device).view(
                [-1 if d == axis else 1 for d in range(4)]
            )
            for axis, n in enumerate(LENGTHS)
        ]
        expressions, rng = Expressions(device), random.Random(0)
        templates = itertools.chain(*expressions.rules.values())
        for template, _ in itertools.product(templates, range(DRAWS // 40)):
            source = expressions.expand(rng, template, 1)
            mask_mod = expressions.function(f"{source} != 0")
            program = Program([trace(mask_mod, indices[0].device).output])
            program.run(
                [measured(x, indices[min(x.axes)]) for x in program.sources], step
            )


instantiate_device_type_tests(TestMaskModIntervals, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
