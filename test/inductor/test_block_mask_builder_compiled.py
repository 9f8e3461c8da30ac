# Owner(s): ["module: flex attention"]

import contextlib
import random
import unittest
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
from torch.testing._internal.common_mask_expressions import DRAWS, Expressions
from torch.testing._internal.common_utils import run_tests, TestCase


def documents(ids):
    return lambda b, h, i, j: (i >= j) & (ids[i] == ids[j])


def exhaustive(mask_mod, B, H, Q, KV, device, block):
    dense = create_mask(mask_mod, B, H, Q, KV, device)
    blocks = _convert_mask_to_block_mask(dense, block, block, separate_full_blocks=True)
    return _create_sparse_block_from_block_mask(blocks, mask_mod, (Q, KV), block, block)


def tables(mask):
    return [x for x in mask.as_tuple() if isinstance(x, torch.Tensor)]


@contextlib.contextmanager
def at_any_size(pairs=0):
    with (
        mock.patch.dict(
            "torch.nn.attention._mask_builder.compiled._MIN_PAIRS",
            cpu=pairs,
            cuda=pairs,
        ),
        mock.patch.dict("torch.nn.attention._mask_kernels._MIN_PAIRS", cuda=0),
    ):
        yield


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

    def test_the_compile_flag_sets_up_one_compile(self, device):
        arguments = lambda b, h, i, j: i >= j, 1, 1, 300, 200, device
        with at_any_size(), warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            create_block_mask(*arguments, _compile=True)
            with mock.patch("torch.compile", side_effect=AssertionError):
                mask = create_block_mask(*arguments, _compile=True)
        self.assertEqual(tables(mask), tables(exhaustive(*arguments, 128)))

    @unittest.skipUnless(
        hasattr(torch.compiler, "set_default_backend"), "needs a default backend"
    )
    def test_the_compile_flag_follows_the_default_backend(self, device):
        default = torch.compiler.get_default_backend()
        self.addCleanup(torch.compiler.set_default_backend, default)
        for counter in (CompileCounter(), CompileCounter()):
            torch.compiler.set_default_backend(counter)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)
                create_block_mask(
                    lambda b, h, i, j: i >= j, 1, 1, 300, 200, device, _compile=True
                )
            self.assertEqual(counter.frame_count, 1)

    def test_random_expressions(self, device):
        expressions, without_graph = Expressions(device), 0
        for seed in range(DRAWS // 20):  # Some of them compile.
            rng, counter = random.Random(seed), CompileCounter()
            sizes = (rng.randint(1, 3), 2, rng.randint(16, 130), rng.randint(16, 130))
            source = expressions.mask(rng, sizes, device)
            arguments = expressions.function(source), *sizes, device, 16
            torch._dynamo.reset()
            with at_any_size():
                mask = torch.compile(create_block_mask, backend=counter)(*arguments)
            expected = tables(exhaustive(*arguments))
            self.assertEqual(tables(mask), expected, source)
            if counter.op_count == 0:  # The flag would give a graph to Inductor.
                without_graph += 1
                with at_any_size(), warnings.catch_warnings():
                    warnings.simplefilter("ignore", DeprecationWarning)
                    mask = create_block_mask(*arguments, _compile=True)
                self.assertEqual(tables(mask), expected, source)
        self.assertGreater(without_graph, DRAWS // 100)

    def test_the_function_runs_once(self, device):
        calls = []

        def mask_mod(b, h, i, j):
            calls.append(None)
            return i >= j

        with at_any_size():
            torch.compile(create_block_mask, backend="eager")(
                mask_mod, 1, 1, 64, 64, device
            )
        self.assertEqual(len(calls), 1)

    def test_one_warm_up_serves_long_and_short_masks(self, device):
        causal = lambda b, h, i, j: i >= j
        for first, second in ((200, 600), (600, 200)):
            torch._dynamo.reset()
            build = torch.compile(create_block_mask, backend="eager", dynamic=True)
            arguments = causal, None, None, second, second, device, 32
            with at_any_size(500**2):
                build(causal, None, None, first, first, device, 32)
                with torch.compiler.set_stance("fail_on_recompile"):
                    mask = build(*arguments)
            self.assertEqual(tables(mask), tables(exhaustive(*arguments)))

    def test_a_missing_argument_is_named(self, device):
        with self.assertRaisesRegex(TypeError, "create_block_mask.*KV_LEN"):
            torch.compile(create_block_mask, backend="eager")(documents(None), 1, 1, 64)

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
