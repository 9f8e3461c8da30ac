# Owner(s): ["module: flex attention"]

import warnings
from unittest import mock

import torch
from torch._dynamo.testing import CompileCounter
from torch.nn.attention.flex_attention import (
    _convert_mask_to_block_mask,
    _create_sparse_block_from_block_mask,
    create_block_mask,
    create_mask,
)
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import run_tests, TestCase


def documents(ids):
    return lambda b, h, i, j: (i >= j) & (ids[i] == ids[j])


def exhaustive(mask_mod, B, H, Q, KV, device, block):
    dense = create_mask(mask_mod, B, H, Q, KV, device)
    blocks = _convert_mask_to_block_mask(dense, block, block, separate_full_blocks=True)
    return _create_sparse_block_from_block_mask(blocks, mask_mod, (Q, KV), block, block)


def tables(mask):
    return [x for x in mask.as_tuple() if isinstance(x, torch.Tensor)]


def at_any_size():
    limits = "torch.nn.attention._mask_builder.compiled._MIN_PAIRS"
    return mock.patch.dict(limits, {"cpu": 0, "cuda": 0})


class TestCompiledBuilder(TestCase):
    def setUp(self):
        super().setUp()
        torch._dynamo.reset()

    def test_long_masks_need_no_graph(self, device):
        counter = CompileCounter()
        build = torch.compile(create_block_mask, backend=counter, fullgraph=True)
        shortest = 1 << (17 if torch.device(device).type == "cuda" else 13)
        for length, size in ((shortest, 1000), (shortest + 77, 3000)):
            mask_mod = documents(torch.arange(length, device=device) // size)
            arguments = mask_mod, None, None, length, length, device
            mask = build(*arguments)
            self.assertIs(mask.mask_mod, mask_mod)
            self.assertEqual(tables(mask), tables(create_block_mask(*arguments)))
        self.assertEqual(counter.op_count, 0)

    def test_the_compile_flag(self, device):
        mask_mod = documents(torch.arange(300, device=device) // 70)
        with (
            at_any_size(),
            warnings.catch_warnings(),
            torch._dynamo.config.patch(
                recompile_limit=1, fail_on_recompile_limit_hit=True
            ),
        ):
            warnings.simplefilter("ignore", DeprecationWarning)
            for block in (16, 32, 64):
                arguments = mask_mod, 2, 1, 300, 200, device, block
                mask = create_block_mask(*arguments, _compile=True)
                self.assertEqual(tables(mask), tables(exhaustive(*arguments)))

    def test_what_bounds_do_not_help_is_compiled(self, device):
        def ops_of(function, mask_mod):
            counter, arguments = CompileCounter(), (mask_mod, 1, 1, 64, 64, device, 16)
            with at_any_size():
                mask = torch.compile(function, backend=counter, fullgraph=True)(
                    *arguments
                )
            self.assertEqual(tables(mask), tables(exhaustive(*arguments)))
            return counter.op_count

        causal = lambda b, h, i, j: i >= j
        self.assertEqual(ops_of(create_block_mask, causal), 0)
        self.assertGreater(ops_of(create_block_mask, lambda b, h, i, j: i ^ j < 16), 0)
        self.assertGreater(ops_of(lambda *args: create_block_mask(*args), causal), 0)


instantiate_device_type_tests(TestCompiledBuilder, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
