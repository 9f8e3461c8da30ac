# Owner(s): ["module: inductor"]

import itertools

import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import create_block_mask
from torch.testing._internal.common_device_type import (
    instantiate_device_type_tests,
    onlyCUDA,
)
from torch.utils._sympy.value_ranges import SymPyValueRangeAnalysis, ValueRanges


class TestBooleanEquality(TestCase):
    def test_the_bounds_hold_every_result(self, device):
        sets = (False,), (True,), (False, True)
        for left, right in itertools.product(sets, repeat=2):
            ranges = [ValueRanges(x[0], x[-1]) for x in (left, right)]
            equal = SymPyValueRangeAnalysis.eq(*ranges)
            unequal = SymPyValueRangeAnalysis.ne(*ranges)
            for x, y in itertools.product(left, right):
                self.assertIn(x == y, equal)
                self.assertIn(x != y, unequal)

    @onlyCUDA
    def test_a_mask_of_two_halves(self, device):
        same_half = lambda b, h, i, j: (i >= 192) == (j >= 192)
        mask = torch.compile(create_block_mask)(same_half, 1, 1, 384, 384, device)
        self.assertEqual(mask.kv_num_blocks.flatten().tolist(), [1, 3, 1])
        self.assertEqual(mask.full_kv_num_blocks.flatten().tolist(), [1, 0, 1])


instantiate_device_type_tests(TestBooleanEquality, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
