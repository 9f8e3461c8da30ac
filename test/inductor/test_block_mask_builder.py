# Owner(s): ["module: flex attention"]

import contextlib
import functools
import inspect
import itertools
import random
from unittest import mock

import numpy as np

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import (
    _convert_mask_to_block_mask,
    _create_sparse_block_from_block_mask,
    and_masks,
    create_block_mask,
    create_mask,
    noop_mask,
    or_masks,
)
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_mask_expressions import DRAWS, Expressions
from torch.testing._internal.common_utils import run_tests, set_default_dtype, TestCase
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode


BUILDER = "torch.nn.attention._mask_builder"
TABLES = [
    f"{kind}{side}_{part}"
    for side in ("kv", "q")
    for kind in ("", "full_")
    for part in ("num_blocks", "indices")
]


def causal(b, h, i, j):
    return i >= j


def exhaustive(mask_mod, B, H, Q, KV, device, block=(128, 128)):
    dense = create_mask(mask_mod, B, H, Q, KV, device)
    blocks = _convert_mask_to_block_mask(dense, *block, separate_full_blocks=True)
    return _create_sparse_block_from_block_mask(blocks, mask_mod, (Q, KV), *block)


@contextlib.contextmanager
def limits(
    bound=True, chunk=1 << 24, box=1 << 27, panel=1 << 26, group=16, call=1 << 22
):
    """Makes a small mask take the paths of a large one."""
    both = lambda value: {"cpu": value, "cuda": value}
    with (
        mock.patch.dict(
            f"{BUILDER}._MIN_PAIRS_TO_BOUND", both(0 if bound else 1 << 40)
        ),
        mock.patch.dict(f"{BUILDER}.chunks.CHUNK_BYTES", both(chunk)),
        mock.patch(f"{BUILDER}.classify._BOX_BYTES", box),
        mock.patch(f"{BUILDER}.classify._GROUP", group),
        mock.patch(f"{BUILDER}.classify._PAIRS_PER_CALL", call),
        mock.patch.dict(f"{BUILDER}.classify._MIN_PAIRS_TO_SAMPLE", both(0)),
        mock.patch.dict(f"{BUILDER}.tables._MAX_BLOCKS_TO_SORT", both(panel >> 20)),
        mock.patch(f"{BUILDER}.panels._PANEL_BLOCKS", panel),
    ):
        yield


class CountElements(TorchDispatchMode):
    """Counts the elements that operations write."""

    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if isinstance(out, torch.Tensor) and not func.is_view:
            self.total += out.numel()
        return out


def peak_bytes(function, device):
    """The result of the function, and the most memory that it held."""
    if torch.device(device).type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return function(), torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        result = function()
    events = sorted(
        profile.profiler.kineto_results.events(), key=lambda e: e.start_ns()
    )
    changes = (event.nbytes() for event in events if event.name() == "[memory]")
    return result, max(itertools.accumulate(changes))


def common_masks(length, device):
    lengths = torch.tensor([700, 128, 3, 1500, 900]).repeat(length // 3000 + 1)
    offsets = lengths.cumsum(0).to(device)
    ids = torch.repeat_interleave(lengths)[:length].to(device)
    ids = torch.stack((ids, ids.flip(0))).int()
    padded = ids.where(ids < ids.max() - 1, -1)
    unsorted = ids * 7 % 11
    prefix = torch.tensor([100, 1000], device=device)
    near = torch.arange(length, device=device) < 300
    sees = torch.eye(len(lengths), dtype=torch.bool, device=device).roll(1, 0)
    document = lambda i: torch.searchsorted(offsets, i, right=True)
    half = length // 2

    def neighbourhood(b, h, i, j):
        return ((i // 512 - j // 512).abs() <= 1) & ((i % 512 - j % 512).abs() <= 9)

    def block_diffusion(b, h, i, j):
        noisy_i, noisy_j = i < half, j < half
        block_i, block_j = i % half // 32, j % half // 32
        same = (block_i == block_j) & (noisy_i == noisy_j)
        return same | ~noisy_j & torch.where(
            noisy_i, block_i > block_j, block_i >= block_j
        )

    def in_place(b, h, i, j):
        allowed = i - j >= 0
        allowed &= i - j < 300
        return allowed

    return {
        "noop": noop_mask,
        "causal": causal,
        "window": lambda b, h, i, j: (i >= j) & (i - j < 300 * (h + 1)),
        "prefix": or_masks(causal, lambda b, h, i, j: j < prefix[b]),
        "ids": and_masks(causal, lambda b, h, i, j: ids[b, i] == ids[b, j]),
        "unsorted": lambda b, h, i, j: unsorted[b, i] == unsorted[b, j],
        "chained": lambda b, h, i, j: (padded[b][i] == padded[b][j])
        & (padded[b][j] >= 0),
        "offsets": lambda b, h, i, j: document(i) == document(j),
        "counted": lambda b, h, i, j: (i >= offsets).sum() == (j >= offsets).sum(),
        "chunked": lambda b, h, i, j: (i // 1000 == j // 1000) * (i >= j),
        "dilated": lambda b, h, i, j: (torch.abs(i - j) < 900) & ((i - j) % 3 == 0),
        "sinks": lambda b, h, i, j: (j <= i) & ((j < 4) | (j > i - 256)),
        "by distance": lambda b, h, i, j: near[(i - j).abs()],
        "by segment": lambda b, h, i, j: sees[ids[0, i], ids[0, j]],
        "neighbourhood": neighbourhood,
        "block diffusion": block_diffusion,
        "in place": in_place,
    }


class TestBlockMaskBuilder(TestCase):
    def assertSameTables(self, actual, expected, message=""):
        self.assertEqual(actual.shape, expected.shape, message)
        for name in TABLES:
            ours, theirs = getattr(actual, name), getattr(expected, name)
            self.assertTrue(torch.equal(ours, theirs), f"{name} differs: {message}")
            self.assertEqual(
                (ours.dtype, ours.stride()), (theirs.dtype, theirs.stride())
            )

    def check(self, mask_mod, B, H, Q, KV, device, block=(128, 128), message=""):
        actual = create_block_mask(mask_mod, B, H, Q, KV, device, block)
        self.assertIs(actual.mask_mod, mask_mod)
        self.assertEqual(actual.BLOCK_SIZE, block)
        expected = exhaustive(mask_mod, B, H, Q, KV, device, block)
        self.assertSameTables(actual, expected, message)

    def test_work_is_far_below_the_number_of_pairs(self, device):
        length = 4096 if device == "cpu" else 65536
        for name, mask_mod in common_masks(length, device).items():
            with CountElements() as count:
                create_block_mask(mask_mod, 2, 1, length, length, device)
            self.assertLess(count.total, 2 * length**2 / 4, name)

    def test_common_masks(self, device):
        for name, mask_mod in common_masks(1100, device).items():
            expected = exhaustive(mask_mod, 2, 2, 700, 1100, device, (64, 32))
            for setting in ({"bound": False}, {}, {"chunk": 1 << 15, "group": 4}):
                with limits(**setting):
                    actual = create_block_mask(
                        mask_mod, 2, 2, 700, 1100, device, (64, 32)
                    )
                self.assertSameTables(actual, expected, f"{name}, {setting}")

    def test_other_default_dtypes(self, device):
        """An integer meets a float in the default dtype, which rounds it."""
        half = torch.tensor(300.5, device=device, dtype=torch.half)
        mask_mods = (
            lambda b, h, i, j: i - j < 301.0,
            lambda b, h, i, j: i + j == 515.0,
            lambda b, h, i, j: (i - j) * 300 > 1e5,
            lambda b, h, i, j: (i >= j) & ((i - j) / 3 < 90),
            lambda b, h, i, j: (i - j).clamp(max=400.5) <= half,
            lambda b, h, i, j: i - j <= half,
        )
        for dtype in (torch.float16, torch.bfloat16, torch.float64):
            for n, mask_mod in enumerate(mask_mods):
                with set_default_dtype(dtype), limits():
                    self.check(mask_mod, 1, 1, 600, 600, device, (4, 4), f"{dtype} {n}")

    def test_random_expressions(self, device):
        expressions = Expressions(device)
        blocks = [(1, 1), (2, 3), (4, 4), (8, 8), (8, 4), (16, 32), (24, 24), (256, 16)]
        for seed in range(DRAWS):
            rng = random.Random(seed)
            lengths = [
                rng.choice((1, 64, 96, rng.randint(2, 130), 130)) for _ in range(2)
            ]
            sizes = (rng.randint(1, 3), rng.randint(1, 2), *lengths)
            block = rng.choice(blocks)
            source = expressions.mask(rng, sizes, device)
            setting = {
                "bound": rng.random() < 0.85,
                "chunk": rng.choice(
                    (1 << 24, 1 << 16, 1 << 14 if min(block) > 8 else 1 << 24)
                ),
                "box": rng.choice((1 << 27, 1 << 27, 1 << 14)),
                "panel": rng.choice((1 << 26, 1 << 26, 1 << 12)),
                "group": rng.choice((3, 16)),
            }
            with limits(**setting):
                message = f"seed {seed}: {source}"
                self.check(expressions.function(source), *sizes, device, block, message)

    def test_every_limit_cuts_the_work(self, device):
        ids = torch.arange(90, device=device).expand(3, 90) // 7
        mask_mod = lambda b, h, i, j: (ids[b, i] + h >= ids[b, j] + b) & ((i ^ j) != 5)
        settings = (
            {"chunk": 600},
            {"chunk": 1 << 15},
            {"box": 900},
            {"panel": 7},
            {"panel": 70},
        )
        for setting, bound in itertools.product(settings, (True, False)):
            with limits(bound, **setting):
                self.check(mask_mod, 3, 2, 50, 90, device, (16, 20), str(setting))

    def test_overflow_wraps_as_it_does_pair_by_pair(self, device):
        for mask_mod in (
            lambda b, h, i, j: i.int() * 2**25 + j.int() * 2**25 > 0,
            lambda b, h, i, j: (i - j) * 2**58 > 0,
            lambda b, h, i, j: (i - j).to(torch.int8).abs() >= 0,
            lambda b, h, i, j: i.to(torch.uint8) - j.to(torch.uint8) < 100,
            lambda b, h, i, j: (i + j).to(torch.int16) ** 2 > 0,
            lambda b, h, i, j: (i + j).to(torch.uint8) / -1 < 0,
        ):
            with limits():
                self.check(mask_mod, 1, 1, 200, 200, device, (8, 8))

    def test_function_is_called_once(self, device):
        def stateful():
            calls, shift = [], torch.zeros(200, dtype=torch.int64, device=device)

            def mask_mod(b, h, i, j):
                calls.append(None)
                shift.add_(10)
                allowed = i + shift[j] * len(calls) >= j
                shift[:100] = 50
                return allowed & (i - j < shift[i])

            return mask_mod, calls

        expected = exhaustive(stateful()[0], 1, 1, 200, 200, device, (8, 8))
        for context in (contextlib.nullcontext, torch.inference_mode):
            mask_mod, calls = stateful()
            with limits(chunk=1 << 14), context():
                actual = create_block_mask(mask_mod, 1, 1, 200, 200, device, 8)
            self.assertSameTables(actual, expected)
            self.assertEqual(len(calls), 1)

    def test_functions_that_cannot_be_traced(self, device):
        class Shift(torch.autograd.Function):
            generate_vmap_rule = True
            forward = staticmethod(lambda x: x + 30)
            setup_context = staticmethod(lambda ctx, inputs, output: None)

        def through_an_alias(b, h, i, j):
            distance = i - j
            distance.view(1).add_(30)
            return distance >= b

        def unseen(b, h, i, j):
            distance = i - j
            with torch._C.DisableTorchFunction():
                distance.add_(30)
            return distance >= h

        def assigned(b, h, i, j):
            pair = torch.stack((i - j, j - i))
            pair[0] = 5
            return pair.sum() > 0

        shifts = torch.tensor([0, 40], device=device)
        for mask_mod in (
            through_an_alias,
            unseen,
            assigned,
            lambda b, h, i, j: Shift.apply(i) >= j,
            lambda b, h, i, j: torch.vmap(lambda s: (i + s - j).abs() < 9)(
                shifts
            ).any(),
        ):
            with limits(call=5000):
                self.check(mask_mod, 2, 2, 100, 90, device, (8, 16))

    def test_python_control_flow(self, device):
        def mask_mod(b, h, i, j):
            allowed = torch.tensor(False, device=i.device)
            if isinstance(i, torch.Tensor) and i.dim() == 0 and widths.sum() > 0:
                for width in widths.tolist():
                    allowed = allowed | (i // width == j // width)
            return allowed

        for widths in (torch.tensor([30, 50]), torch.tensor([0])):  # noqa: B007
            with limits():
                self.check(mask_mod, 1, 1, 100, 100, device, (8, 8))

    def test_errors_are_those_of_exhaustive_evaluation(self, device):
        for mask_mod, error, message in (
            (
                lambda b, h, i, j: i >= j if i > 5 else i < j,
                RuntimeError,
                "control flow",
            ),
            (lambda b, h, i, j: i.item() >= j, RuntimeError, r"\.item\(\)"),
            (lambda b, h, i, j: torch.rand(()) < i - j, RuntimeError, "random"),
            (lambda b, h, i, j: i - j, AssertionError, "torch.bool"),
            (lambda b, h, i, j: True, ValueError, "must only return Tensors"),
        ):
            with self.assertRaisesRegex(error, message):
                create_block_mask(mask_mod, 1, 1, 1024, 1024, device)

    def test_captured_parameter_and_subclass(self, device):
        reach = torch.nn.Parameter(torch.linspace(0, 300, 600, device=device))
        self.check(lambda b, h, i, j: i - j < reach[i], 1, 1, 600, 600, device)
        shift = TwoTensor(*[torch.tensor(n, device=device) for n in (0, 200)])
        mask_mod = lambda b, h, i, j: i + shift >= j
        from torch.nn.attention._mask_builder import build_tables

        self.assertIsNone(build_tables(mask_mod, (1, 1, 600, 600), (128, 128), device))

    def test_memory_is_bounded(self, device):
        length, limit = (3072, 48 << 20) if device == "cpu" else (65536, 512 << 20)
        features = torch.arange(length, device=device)[:, None].expand(length, 4)
        edges = torch.arange(0, length, 1, device=device)
        for mask_mod, block in (
            (lambda b, h, i, j: (i ^ j) + (i & j) >= 0, 128),
            (lambda b, h, i, j: (i ^ j) >= 0, 1 << 30),
            (lambda b, h, i, j: (features[i] - features[j]).sum() != 4 * length, 128),
            (lambda b, h, i, j: (i >= edges).sum() >= (j >= edges).sum(), 128),
        ):
            build = functools.partial(
                create_block_mask, mask_mod, 1, 1, length, length, device, block
            )
            mask, peak = peak_bytes(build, device)
            self.assertTrue(mask.to_dense()[0, 0, -1].all())
            self.assertLess(peak, limit)

    def test_tracing_and_transforms(self, device):
        def counts(ids):
            mask_mod = lambda b, h, i, j: (ids[i] == ids[j]) & (i >= j)
            return create_block_mask(mask_mod, 1, 1, 640, 640, device).kv_num_blocks

        class Counts(torch.nn.Module):
            def forward(self, ids):
                return counts(ids)

        first, second = (torch.arange(640, device=device) // n for n in (100, 300))
        self.assertNotEqual(counts(first), counts(second))
        for traced in (
            torch.compile(counts, backend="aot_eager", fullgraph=True),
            torch.export.export(Counts(), (first,), strict=False).module(),
            make_fx(counts)(first),
        ):
            for ids in (first, second):
                self.assertEqual(traced(ids), counts(ids))
        self.assertEqual(
            torch.vmap(counts)(torch.stack((first, second)))[1], counts(second)
        )
        with FakeTensorMode() as mode:
            self.assertEqual(counts(mode.from_tensor(first)).shape, (1, 1, 5))
        self.assertTrue(
            create_block_mask(causal, 1, 1, 640, 640, "meta").kv_indices.is_meta
        )

        if first.is_cuda:
            graph, ids = torch.cuda.CUDAGraph(), first.clone()
            with limits(), torch.cuda.graph(graph):
                captured = counts(ids)
            ids.copy_(second)
            graph.replay()
            self.assertEqual(captured, counts(second))


class TestBlockMaskBuilderOnCpu(TestCase):
    def test_table_that_is_too_short(self):
        table = torch.ones(1000, dtype=torch.bool)
        for mask_mod in (lambda b, h, i, j: table[j], lambda b, h, i, j: table[i - j]):
            with self.assertRaisesRegex(IndexError, "out of bounds"):
                create_block_mask(mask_mod, 1, 1, 1024, 1024, "cpu")

    def test_numpy_integers(self):
        window = lambda b, h, i, j: i - j < np.int64(300)
        with CountElements() as count:
            create_block_mask(window, 1, 1, np.int32(4096), np.int64(4096), "cpu")
        self.assertLess(count.total, 4096**2 / 4)

    def test_optional_arguments(self):
        """Some releases can merge the two lists, or derive more tables from them."""
        options = {"separate_full_blocks": False, "compute_dq_write_order": True}
        accepted = inspect.signature(create_block_mask).parameters
        for option in [{}, *({k: v} for k, v in options.items() if k in accepted)]:
            args = (causal, 2, 1, 100, 90, "cpu", 8)
            expected = vars(create_block_mask(*args, **option))  # Too small to trace.
            with limits():
                actual = vars(create_block_mask(*args, **option))
            self.assertEqual(actual, expected)


instantiate_device_type_tests(TestBlockMaskBuilder, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
