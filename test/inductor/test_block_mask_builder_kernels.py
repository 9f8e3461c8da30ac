# Owner(s): ["module: flex attention"]

import contextlib
import os
import random
import sys
import unittest
from unittest import mock

import torch
from torch.nn.attention.flex_attention import (
    _convert_mask_to_block_mask,
    _create_sparse_block_from_block_mask,
    create_block_mask,
    create_mask,
    noop_mask,
    or_masks,
)
from torch.testing._internal.common_device_type import (
    instantiate_device_type_tests,
    onlyCPU,
    onlyCUDA,
)
from torch.testing._internal.common_flex_triton import interpreted_triton
from torch.testing._internal.common_mask_expressions import DRAWS, Expressions
from torch.testing._internal.common_utils import run_tests, TestCase
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._triton import has_triton_package


if has_triton_package():
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime import interpreter, JITFunction

KERNELS = "torch.nn.attention._mask_kernels"
PANEL = "torch.nn.attention._mask_builder.panels._PANEL_BLOCKS"


def causal(b, h, i, j):
    return i >= j


def documents(ids, window=1 << 30):
    return lambda b, h, i, j: (i >= j) & (i - j < window) & (ids[b, i] == ids[b, j])


def exhaustive(mask_mod, B, H, Q, KV, device, block):
    dense = create_mask(mask_mod, B, H, Q, KV, device)
    blocks = _convert_mask_to_block_mask(dense, *block, separate_full_blocks=True)
    return _create_sparse_block_from_block_mask(blocks, mask_mod, (Q, KV), *block)


def tables(mask):
    return [x for x in mask.as_tuple() if isinstance(x, torch.Tensor)]


@contextlib.contextmanager
def launching(run, fails=False):
    """Chooses the kernels at any size, and gives their launches to ``run``."""
    with (
        mock.patch(f"{KERNELS}._has_compiler", lambda: True),
        mock.patch(f"{KERNELS}._failed_devices", set()) as failed,
        mock.patch.dict(f"{KERNELS}._MIN_PAIRS", cpu=0, cuda=0),
        mock.patch(f"{KERNELS}._BLOCK_AREAS", range(1 << 30)),
        mock.patch.object(JITFunction, "run", run),
        mock.patch(f"{KERNELS}.launch._binaries", {}),
    ):
        yield
    if bool(failed) != fails:
        raise AssertionError(f"The kernels failed on {failed or 'no device'}")


@contextlib.contextmanager
def kernels(device):
    """Runs the kernels on any device, and yields the names of those that were launched."""
    launched, compiled = [], JITFunction.run

    def run(kernel, *args, **kwargs):
        launched.append(kernel.__name__)
        if args[0].is_cuda:
            binary = compiled(kernel, *args, **kwargs)
        else:
            binary = interpreter.InterpretedFunction(kernel.fn)
            binary.run(*args, **kwargs)

        class Logged:
            def __getitem__(self, grid):
                launched.append(kernel.__name__)
                return binary[grid]

        return Logged()

    # The interpreter would otherwise keep these functions from being compiled later.
    jit = (
        lambda fn=None, **options: JITFunction(fn, **options)
        if fn
        else lambda fn: jit(fn, **options)
    )
    on_cpu = torch.device(device).type == "cpu"
    with (
        interpreted_triton() if on_cpu else contextlib.nullcontext(),
        mock.patch.object(triton, "jit", jit),
        launching(run),
    ):
        yield launched


class ForbidWaits(TorchDispatchMode):
    """Raises at an operator that makes a GPU's host wait, and counts the launches."""

    launches = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        if func is torch.ops.aten.index.Tensor:
            if any(x is not None and x.dtype == torch.bool for x in args[1]):
                raise AssertionError("indexed by a mask")
        elif waits & set(func.tags):
            raise AssertionError(f"{func} waits")
        self.launches += not func.is_view
        return func(*args, **(kwargs or {}))


@unittest.skipUnless(has_triton_package(), "needs Triton")
class TestMaskKernels(TestCase):
    def check(self, mask_mod, sizes, device, block, message=""):
        """Returns whether a kernel classified the blocks."""
        expected = tables(exhaustive(mask_mod, *sizes, device, block))
        with kernels(device) as launched:
            actual = tables(create_block_mask(mask_mod, *sizes, device, block))
        self.assertEqual(actual, expected, message, exact_stride=True)
        self.assertIn("list_blocks", launched)
        return "classify_blocks" in launched

    def test_the_host_reads_no_value(self, device):
        mask_mod = documents(torch.arange(4096, device=device)[None] // 700, 1000)
        reads = dict.fromkeys(
            ("tolist", "cpu", "numpy"), mock.Mock(side_effect=AssertionError)
        )
        with (
            launching(mock.MagicMock()),
            mock.patch.multiple(torch.Tensor, **reads),
            ForbidWaits() as mode,
        ):
            create_block_mask(mask_mod, 1, 1, 4096, 4096, device)
        self.assertLess(mode.launches, 30)

    def test_common_masks(self, device):
        ids = torch.arange(300, device=device) // torch.tensor(
            [[70], [25]], device=device
        )
        prefix, window = torch.tensor([10, 100], device=device), torch.tensor(50)
        for n, mask_mod in enumerate(
            (
                noop_mask,
                documents(ids),
                documents(ids * 7 % 5, window),
                or_masks(causal, lambda b, h, i, j: j < prefix[b]),
                lambda b, h, i, j: ((i - j).abs() < 40 * (h + 1)) & ((i - j) % 3 == 0),
                lambda b, h, i, j: (i - j).clamp(max=60, min=-9) * (j - i).clamp(max=3)
                < 0,
                lambda b, h, i, j: (i ^ j) >= 128,
                lambda b, h, i, j: j < 100,
            )
        ):
            self.assertTrue(self.check(mask_mod, (2, 2, 130, 300), device, (64, 96), n))

    def test_lookups_by_plain_indices(self, device):
        torch.manual_seed(0)
        steps = torch.rand(3, 3, 140, device=device) < 0.05
        ids = steps.cumsum(-1)
        strided, flat = ids.permute(2, 0, 1)[5::2], ids[1, 2, 7:]
        square = ids.flatten()[:70, None] - ids.flatten()[None, 100:170]
        for n, mask_mod in enumerate(
            (
                lambda b, h, i, j: ids[b, h, i] == ids[b, h, j],
                lambda b, h, i, j: ids[b, h, i] <= ids[h, b, j],
                lambda b, h, i, j: strided[i, b, b] == strided[j, b, b],
                lambda b, h, i, j: square[i, i] < flat[j] - flat[i],
                lambda b, h, i, j: (j - 3 < 9 * flat[h])
                | steps[b, h, i]
                | (40 - i > j),
            )
        ):
            for sizes, block in (((37, 37), 16), ((37, 37), (16, 8)), ((32, 45), 16)):
                block = block if isinstance(block, tuple) else (block, block)
                self.assertTrue(self.check(mask_mod, (2, 2, *sizes), device, block, n))
            with mock.patch(PANEL, 6):
                self.assertTrue(
                    self.check(mask_mod, (2, 1, 37, 37), device, (16, 16), n)
                )

    @onlyCPU
    def test_a_lookup_past_the_end_raises(self, device):
        ids = torch.zeros(2, 40, dtype=torch.long, device=device)
        with kernels(device), self.assertRaisesRegex(IndexError, "out of bounds"):
            create_block_mask(documents(ids), 2, 1, 48, 48, device, 16)

    def test_one_pair_makes_a_large_block_partial(self, device):
        for q, kv in ((0, 0), (15, 128), (16, 127), (69, 299), (70, 300)):
            # No bound decides these blocks.
            pair = lambda b, h, i, j, q=q, kv=kv: ((i << 10) ^ j) == (q << 10) + kv
            for mask_mod in (pair, lambda b, h, i, j, pair=pair: ~pair(b, h, i, j)):
                self.assertTrue(
                    self.check(mask_mod, (1, 1, 140, 600), device, (70, 300))
                )

    def test_rows_that_take_several_steps(self, device):
        with contextlib.ExitStack() as stack:
            if torch.device(device).type == "cuda":
                length = 2500
            else:  # The interpreter is slow.
                length, step = 21, triton.language.constexpr(8)
                stack.enter_context(
                    mock.patch.multiple(
                        f"{KERNELS}.kernels", COLUMNS=step, _LIST_STEP=step
                    )
                )
            mask_mod = lambda b, h, i, j: (i * 5 ^ j) % 23 < j // 9
            self.assertTrue(self.check(mask_mod, (1, 1, 5, 2 * length), device, (2, 2)))
            band = lambda b, h, i, j: (j - i - 2 * length + 20).abs() < 3
            arguments = band, 1, 1, 5, 2 * length, device, 2
            expected = tables(create_block_mask(*arguments, compact=True))
            with kernels(device) as launched:
                actual = tables(create_block_mask(*arguments, compact=True))
            self.assertIn("list_blocks", launched)
            self.assertEqual(actual, expected)

    def test_panels_and_compact_tables(self, device):
        ids = torch.arange(90, device=device) // torch.tensor(
            [[27], [50]], device=device
        )
        arguments = documents(ids), 2, 2, 90, 70, device, 16
        for compact in (False, True):
            expected = tables(create_block_mask(*arguments, compact=compact))
            for panel in (12, 30):
                with kernels(device) as launched, mock.patch(PANEL, panel):
                    actual = create_block_mask(*arguments, compact=compact)
                self.assertGreater(launched.count("classify_blocks"), 1)
                self.assertEqual(tables(actual), expected)

    def test_overflow_wraps_as_it_does_pair_by_pair(self, device):
        lowest = torch.tensor(-(2**63), device=device)
        for n, mask_mod in enumerate(
            (
                lambda b, h, i, j: i.int() * 2**25 + j.int() * 2**25 > 0,
                lambda b, h, i, j: (i - j) * 2**58 > 0,
                lambda b, h, i, j: (i << 57) + (j << 57) > 0,
                lambda b, h, i, j: (i * 4 - j).to(torch.int8).abs() >= 0,
                lambda b, h, i, j: i.to(torch.uint8) - j.to(torch.uint8) < 100,
                lambda b, h, i, j: (i * 4 + j).to(torch.int16) ** 2 > 0,
                lambda b, h, i, j: torch.where(i == j, lowest, -1).abs() > 0,
                lambda b, h, i, j: -torch.where(i == j, lowest, -1) > 0,
            )
        ):
            self.assertTrue(self.check(mask_mod, (1, 1, 64, 64), device, (16, 16), n))

    def test_a_condition_of_bytes(self, device):
        def mask_mod(b, h, i, j):
            one = (i * 0 + 1).to(torch.int8)
            return torch.where((i * j * 20).to(torch.uint8), one, -one) > 0

        self.assertTrue(self.check(mask_mod, (1, 1, 64, 64), device, (16, 16)))

    def test_a_long_function_is_left_to_operators(self, device):
        segments = [
            lambda b, h, i, j, n=n: (i // 2 > n) == (j // 3 < n) for n in range(9)
        ]
        self.assertFalse(
            self.check(or_masks(*segments), (1, 1, 32, 32), device, (16, 16))
        )

    def test_random_expressions(self, device):
        expressions, classified = Expressions(device), 0
        draws = DRAWS // 5  # Each one compiles, or is interpreted.
        for seed in range(draws):
            rng = random.Random(seed)
            block = rng.choice([(1, 1), (2, 3), (4, 4), (8, 4), (16, 32), (24, 24)])
            sizes = (rng.randint(1, 2), 1, *(rng.randint(1, 4 * n) for n in block))
            source = expressions.mask(rng, sizes, device)
            mask_mod, message = expressions.function(source), f"seed {seed}: {source}"
            classified += self.check(mask_mod, sizes, device, block, message)
        self.assertGreater(classified, draws // 4)

    def test_operators_take_over_where_triton_cannot_run(self, device):
        arguments = causal, 1, 1, 64, 64, device, (16, 16)
        error = RuntimeError("Failed to find C compiler")
        for setting, launches in (("0", []), ("1", [error]), ("1", [None, error])):
            run = mock.Mock(side_effect=launches)
            with (
                launching(run, fails=bool(launches)),
                mock.patch.dict(os.environ, TORCH_FLEX_ATTENTION_MASK_KERNELS=setting),
            ):
                for _ in range(2):
                    actual = tables(create_block_mask(*arguments))
                    self.assertEqual(actual, tables(exhaustive(*arguments)))
            self.assertEqual(run.call_count, len(launches))

    def test_operators_take_over_where_the_kernels_cannot_be_imported(self, device):
        arguments = causal, 1, 1, 64, 64, device, (16, 16)
        expected = tables(exhaustive(*arguments))
        # Whatever the build imports must outlast the change to sys.modules.
        self.assertEqual(tables(create_block_mask(*arguments)), expected)
        with (
            launching(mock.Mock(), fails=True),
            mock.patch.dict(sys.modules, {f"{KERNELS}.classify": None}),
        ):
            self.assertEqual(tables(create_block_mask(*arguments)), expected)

    def test_tensors_whose_values_are_not_at_their_address(self, device):
        from torch.distributed._functional_collectives import AsyncCollectiveTensor

        for wrap in (AsyncCollectiveTensor, torch._neg_view):
            n = wrap(torch.tensor(20, device=device))
            ids = wrap(torch.arange(64, device=device) // 20)
            for mask_mod in (
                lambda b, h, i, j, n=n: (i + n >= j) | (j < n),
                lambda b, h, i, j, ids=ids: ids[i] >= ids[j],
            ):
                arguments = mask_mod, 1, 1, 64, 64, device, (16, 16)
                with kernels(device):
                    actual = tables(create_block_mask(*arguments))
                self.assertEqual(actual, tables(exhaustive(*arguments)))

    def test_a_binary_is_reused_only_for_the_same_dtypes(self, device):
        with kernels(device):
            for dtype, start in ((torch.int64, 0), (torch.int16, 1), (torch.int64, 1)):
                ids = (torch.arange(81, device=device) // 23).to(dtype)[None, start:]
                arguments = documents(ids), 1, 1, 80 - start, 80, device, (16, 16)
                actual = tables(create_block_mask(*arguments))
                self.assertEqual(actual, tables(exhaustive(*arguments)))
            binaries = sys.modules[f"{KERNELS}.launch"]._binaries
            self.assertEqual(
                [key[0].__name__ for key in binaries],
                ["classify_blocks", "list_blocks", "classify_blocks"],
            )

    def test_indices_of_a_later_panel(self, device):
        mask_mod = lambda b, h, i, j: i + 20 * b - 9 * h >= j
        with mock.patch(PANEL, 4):
            self.assertTrue(self.check(mask_mod, (2, 2, 40, 50), device, (16, 16)))

    @onlyCUDA
    def test_the_kernels_are_the_default(self, device):
        mask_mod = documents(torch.arange(16384, device=device)[None] // 3000)
        arguments = mask_mod, 1, 1, 16384, 16384, device, (128, 128)
        with ForbidWaits():
            actual = tables(create_block_mask(*arguments))
        self.assertEqual(actual, tables(exhaustive(*arguments)))

    @onlyCPU
    def test_lengths_and_numbers_share_one_binary_for_an_h100(self, device):
        from triton.compiler import ASTSource, make_backend
        from triton.runtime.jit import create_function_from_signature

        target, binaries = GPUTarget("cuda", 90, 32), {}
        backend = make_backend(target)

        def compile_only(kernel, *args, **kwargs):
            bind = create_function_from_signature(
                kernel.signature, kernel.params, backend
            )
            key = kernel.cache_key, str(bind(*args)[1])
            if key not in binaries:
                _, *inputs = kernel._pack_args(backend, {}, *bind(*args))
                binaries[key] = triton.compile(ASTSource(kernel, *inputs), target)

        def every_operation(ids, n):
            def mask_mod(b, h, i, j):
                x = ((i - j).abs() * n // n % n).int().clamp(1, 9)
                x = torch.where(ids[b, i] == ids[b, j], x, ~(x & 3 | x ^ 5))
                return x.bool() & (i >= j)

            return mask_mod

        for batch, length, n, block in ((1, 512, 1, 128), (3, 77, 2**40, 16)):
            ids = torch.arange(length + 1).repeat(batch, 1)[:, 1:] // 30
            with launching(compile_only):
                create_block_mask(
                    every_operation(ids, n), batch, 1, length, length, device, block
                )
        self.assertEqual(
            [x.name for x in binaries.values()], ["classify_blocks", "list_blocks"]
        )

    @onlyCUDA
    def test_a_cuda_graph_follows_new_documents(self, device):
        ids = torch.arange(32768, device=device)[None] // 3000
        build = lambda: create_block_mask(documents(ids), 1, 1, 32768, 32768, device)
        graph = torch.cuda.CUDAGraph()
        with kernels(device):
            with torch.cuda.graph(graph):
                captured = build()
            with contextlib.ExitStack() as stack:
                stack.callback(torch.cuda.set_sync_debug_mode, "default")
                torch.cuda.set_sync_debug_mode("error")
                build()
        ids.copy_(torch.arange(32768, device=device) // 777)
        graph.replay()
        self.assertEqual(tables(captured), tables(build()))


instantiate_device_type_tests(TestMaskKernels, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
