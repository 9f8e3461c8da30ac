# Owner(s): ["module: flex attention"]

import copy
import itertools
import math
import random
from unittest import mock

import torch
from torch._dynamo.testing import CompileCounter
from torch._inductor.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import (
    BlockMask,
    create_block_mask,
    flex_attention,
)
from torch.testing._internal.common_device_type import (
    instantiate_device_type_tests,
    onlyCPU,
)
from torch.testing._internal.common_flex_attention import (
    allow_cpu_gradients,
    assert_near,
    assert_near_with_grads,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.common_flex_triton import kernels_of


LISTS = ("kv", "full_kv", "q", "full_q")


def documents(ids):
    return lambda b, h, i, j: (ids[b, i] == ids[b, j]) & (i >= j)


def packed(device, *sizes, length=768):
    """A row of documents for each size."""
    return (
        torch.arange(length, device=device)
        // torch.tensor(sizes, device=device)[:, None]
    )


def widths(mask):
    return [getattr(mask, f"{name}_indices").size(-1) for name in LISTS]


class TestCompactBlockMask(TestCase):
    def assertIsCut(self, compact, wide):
        self.assertEqual(compact.shape, wide.shape)
        for name in LISTS:
            counts = getattr(wide, f"{name}_num_blocks")
            indices = getattr(wide, f"{name}_indices")[..., : max(1, counts.max())]
            self.assertEqual(getattr(compact, f"{name}_num_blocks"), counts)
            self.assertEqual(getattr(compact, f"{name}_indices"), indices)

    def test_is_off_by_default(self, device):
        mask = create_block_mask(documents(packed(device, 100)), 1, 1, 768, 768, device)
        self.assertEqual(widths(mask), [6] * 4)

    def test_tables_are_cut_after_the_longest_row(self, device):
        from torch.nn.attention._mask_builder import panels, tables

        limits = ((1 << 26, 1 << 20), (1 << 26, 0), (100, 0))
        mask_mods = (
            documents(packed(device, 100, 330)),
            lambda b, h, i, j: (i - j).abs() < 90 * (h + 1),
            lambda b, h, i, j: j < 40,
            lambda b, h, i, j: i >= j,
            lambda b, h, i, j: i < 0,
        )
        for mask_mod, lengths, (panel, sort) in itertools.product(
            mask_mods, ((768, 768), (500, 700), (1, 100)), limits
        ):
            args = (mask_mod, 2, 2, *lengths, device, (32, 64))
            wide = create_block_mask(*args)
            with (
                mock.patch.object(panels, "_PANEL_BLOCKS", panel),
                mock.patch.dict(tables._MAX_BLOCKS_TO_SORT, cpu=sort, cuda=sort),
            ):
                compact = create_block_mask(*args, compact=True)
            self.assertIsCut(compact, wide)

    def test_size_is_linear_in_the_length(self, device):
        length = 1 << (16 if device == "cpu" else 20)
        mask_mod = documents(packed(device, 1000, length=length))
        mask = create_block_mask(mask_mod, 1, 1, length, length, device, compact=True)
        # A document touches up to 9 blocks and holds up to 7, one on the diagonal.
        self.assertEqual(widths(mask), [9, 6, 9, 6])

    @onlyCPU
    def test_sparse_masks_are_built_in_bands(self, device):
        from torch.nn.attention._mask_builder import panels, tables

        ids = packed(device, 25, 70, length=700)
        mask_mods = (
            documents(ids),
            lambda b, h, i, j: (i + j - 640).abs() < 20 * (h + 1),
            lambda b, h, i, j: (j < 9) | (i == j + 300),
            lambda b, h, i, j: (i // 90 == j // 90) & ((i ^ j) % 7 < 6),
        )
        for seed, mask_mod in enumerate(3 * mask_mods):
            rng = random.Random(seed)
            lengths = rng.sample(range(550, 700), 2)
            args = (mask_mod, 2, 2, *lengths, device, rng.choice([(4, 4), (3, 8)]))
            fill = tables.Table.fill
            with (
                mock.patch.multiple(
                    panels,
                    _LEAST_GROUP=2,
                    _GROUPS_IN_BAND=rng.choice([3, 4]),
                    _PANEL_BLOCKS=rng.choice([1 << 26, 500]),
                ),
                mock.patch.object(tables.Table, "fill", autospec=True) as spy,
            ):
                spy.side_effect = fill
                compact = create_block_mask(*args, compact=True)
            self.assertIsCut(compact, create_block_mask(*args))
            self.assertTrue(any(call.args[3] for call in spy.call_args_list), seed)

    @onlyCPU
    def test_work_is_linear_in_the_length(self, device):
        from torch.nn.attention._mask_builder.classify import ByBounding

        def classified_blocks(length):
            mask_mod = documents(packed(device, 1000, length=length))
            call = ByBounding.__call__
            with mock.patch.object(ByBounding, "__call__", autospec=True) as spy:
                spy.side_effect = call
                create_block_mask(mask_mod, 1, 1, length, length, device, compact=True)
            boxes = (call.args[1] for call in spy.call_args_list)
            return sum(math.prod(x.stop - x.start for x in box) for box in boxes)

        self.assertLess(classified_blocks(1 << 19), 4.5 * classified_blocks(1 << 17))

    def test_methods(self, device):
        args = (documents(packed(device, 270, 300)), 2, 2, 700, 768, device)
        wide, compact = create_block_mask(*args), create_block_mask(*args, compact=True)
        self.assertLess(max(widths(compact)), 6)
        for method in (
            lambda mask: mask,
            lambda mask: mask[1],
            lambda mask: mask[:, 1, 2:],
            lambda mask: mask[:, :, torch.tensor([4, 1], device=device)],
            lambda mask: mask._adjust(400, 520),
            lambda mask: mask.to("cpu"),
            lambda mask: BlockMask._unflatten(*mask._flatten()),
            lambda mask: BlockMask.from_kv_blocks(
                *mask.as_tuple()[2:6], seq_lengths=mask.seq_lengths
            ),
            copy.deepcopy,
        ):
            actual, expected = method(compact), method(wide)
            self.assertEqual(actual.to_dense(), expected.to_dense())
            self.assertEqual(actual.q_num_blocks, expected.q_num_blocks)
            self.assertEqual(actual.full_q_num_blocks, expected.full_q_num_blocks)
            self.assertEqual(actual.numel(), expected.numel())
            self.assertEqual(str(actual), str(expected))
            self.assertIn(f"sparsity={expected.sparsity():.2f}%", repr(actual))

    @allow_cpu_gradients()
    def test_eager_attention(self, device):
        mask_mod = documents(packed(device, 100, 150, length=256))
        mask = create_block_mask(mask_mod, 2, None, 256, 256, device, 32, compact=True)
        qkv = make_qkv(device)
        out = flex_attention(*qkv, block_mask=mask)
        assert_near_with_grads(out, dense_attention(*qkv, mask_mod), qkv)

    def test_triton_forward_and_backward(self, device):
        attend = torch.compile(flex_attention)
        qkv = make_qkv(device, batch=1, heads=1, length=640, dtype=torch.half)
        # Later masks have other widths, which makes those dynamic.
        for size in (400,) if device == "cpu" else (400, 512, 550):
            mask_mod = documents(packed(device, size))
            mask = create_block_mask(mask_mod, 1, None, 640, 640, device, compact=True)
            self.assertNotEqual(*widths(mask)[:2])
            with kernels_of(device):
                out = attend(*qkv, block_mask=mask)
                assert_near_with_grads(out, dense_attention(*qkv, mask_mod), qkv)

    def test_triton_decoding(self, device):
        mask_mod = lambda b, h, i, j: (j >= 200) & (j <= i + 700)
        mask = create_block_mask(mask_mod, None, None, 2, 1024, device, compact=True)
        qkv = make_qkv(
            device,
            batch=1,
            length=2,
            kv_length=1024,
            dtype=torch.half,
            requires_grad=False,
        )
        with kernels_of(device):
            out = torch.compile(flex_attention)(*qkv, block_mask=mask)
        assert_near(out, dense_attention(*qkv, mask_mod))

    def test_changing_widths_stay_under_the_recompile_limit(self, device):
        counter = CompileCounter()
        attend = torch.compile(flex_attention, backend=counter, fullgraph=True)
        qkv = make_qkv(device, batch=1, heads=1, length=128, requires_grad=False)
        generator = torch.Generator().manual_seed(0)
        seen = set()
        for _ in range(40):
            rate = 0.2 * torch.rand((), generator=generator) ** 2
            ids = (torch.rand(1, 128, generator=generator) < rate).cumsum(1).to(device)
            mask = create_block_mask(
                documents(ids), 1, 1, 128, 128, device, 8, compact=True
            )
            seen.add(tuple(widths(mask)))
            attend(*qkv, block_mask=mask)
        self.assertGreater(len(seen), 12)
        self.assertLessEqual(counter.frame_count, 5)

    def test_tables_keep_their_width_when_traced(self, device):
        def build():
            mask_mod = lambda b, h, i, j: i == j
            return create_block_mask(mask_mod, 1, 1, 384, 384, device, compact=True)

        traced = torch.compile(build, backend="eager", fullgraph=True)()
        self.assertEqual(widths(build()), [1] * 4)
        self.assertEqual(widths(traced), [3] * 4)
        self.assertEqual(traced.to_dense(), build().to_dense())


instantiate_device_type_tests(TestCompactBlockMask, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
