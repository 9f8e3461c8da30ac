# Owner(s): ["module: flex attention"]

import copy

import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.nn.attention.experimental._paged_attention import PagedAttention
from torch.nn.attention.flex_attention import (
    create_block_mask,
    flex_attention,
    noop_mask,
)
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    allow_cpu_gradients,
    assert_near,
    assert_near_with_grads,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.common_utils import parametrize
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


PAGE, LENGTH, SLOTS = 128, 384, 3


class Cache:
    """Every slot is full, and its pages lie between those of the others."""

    def __init__(self, device, n_pages=10):
        self.device = device
        self.pages = PagedAttention(n_pages, PAGE, SLOTS, device)
        for length in range(PAGE, LENGTH + 1, PAGE):
            for slot in range(SLOTS):
                self.pages.reserve(self.tensor(slot), self.tensor(length))
        self.q, self.k, self.v = make_qkv(
            device, SLOTS, 2, 1, kv_length=LENGTH, requires_grad=False
        )
        self.stored = [self.k.new_zeros(1, 2, n_pages * PAGE, 16) for _ in "kv"]
        positions = torch.arange(LENGTH, device=device).expand(SLOTS, -1)
        self.pages.assign(self.tensor(0, 1, 2), positions, self.k, self.v, *self.stored)

    def tensor(self, *values):
        return torch.tensor(values, device=self.device)

    def logical(self, mask_mod=noop_mask, batch=SLOTS):
        return create_block_mask(
            mask_mod, batch, None, 1, LENGTH, self.device, BLOCK_SIZE=(1, PAGE)
        )


class TestPagedCache(TestCase):
    def test_kv_len_holds_in_full_blocks(self, device):
        c = Cache(device)
        kv_len = c.tensor(130, 0, 256)
        mask = c.pages.convert_logical_block_mask(c.logical(), kv_len=kv_len)
        attend = torch.compile(flex_attention)
        for _ in range(2):
            expected = dense_attention(c.q, c.k, c.v, lambda b, h, i, j: j < kv_len[b])
            assert_near(attend(c.q, *c.stored, block_mask=mask), expected)
            kv_len.add_(127)

    @parametrize("score_mod_gets_slots", [True, False])
    @parametrize("logical_batch", [2, None])
    def test_slots_in_any_order(self, device, score_mod_gets_slots, logical_batch):
        c = Cache(device)
        slots, kv_len = c.tensor(2, 0), c.tensor(300, 140)

        def decay(score, b, h, i, j):
            return score + j * (b + 1) / 100

        logical = c.logical(lambda b, h, i, j: j > 10, logical_batch)
        options = {"batch_idx": slots} if score_mod_gets_slots else {}
        score_mod = c.pages.get_score_mod(decay, **options)
        mask = c.pages.convert_logical_block_mask(logical, slots, kv_len)
        expected = dense_attention(
            *(c.q[:2], c.k[slots], c.v[slots]),
            lambda b, h, i, j: (j > 10) & (j < kv_len[b]),
            decay,
        )
        if not score_mod_gets_slots:
            slots.zero_()  # The mask has its own copy.
        for attend in (flex_attention, torch.compile(flex_attention, backend="eager")):
            assert_near(attend(c.q[:2], *c.stored, score_mod, mask), expected)

    def test_converting_while_compiling(self, device):
        c = Cache(device)
        logical = c.logical()

        @torch.compile(backend="aot_eager", fullgraph=True)
        def attend(slots, kv_len):
            mask = c.pages.convert_logical_block_mask(logical, slots, kv_len)
            return flex_attention(c.q, *c.stored, c.pages.get_score_mod(None), mask)

        slots, kv_len = c.tensor(1, 2, 0), c.tensor(5, 300, 129)
        expected = dense_attention(
            c.q, c.k[slots], c.v[slots], lambda b, h, i, j: j < kv_len[b]
        )
        assert_near(attend(slots, kv_len), expected)

    def test_other_ways_to_name_slots(self, device):
        c = Cache(device)
        for slots in (
            [1, 2],
            slice(1, 3),
            c.tensor(False, True, True),
            torch.tensor([-2, 2]),
        ):
            mask = c.pages.convert_logical_block_mask(c.logical(batch=2), slots)
            out = flex_attention(c.q[:2], *c.stored, block_mask=mask)
            assert_near(out, dense_attention(c.q[:2], c.k[1:], c.v[1:]))

    def test_a_score_mod_alone_hides_other_and_erased_pages(self, device):
        c = Cache(device)
        c.pages.erase(c.tensor(1))
        c.pages.convert_logical_block_mask(c.logical(), c.tensor(2, 0, 1))
        stored = (x.expand(SLOTS, -1, -1, -1) for x in c.stored)
        out = flex_attention(c.q, *stored, c.pages.get_score_mod(None))
        assert_near(out, dense_attention(c.q, c.k, c.v, lambda b, h, i, j: b != 1))

    def test_blocks_with_no_page_are_left_out(self, device):
        c = Cache(device)
        c.pages.erase(c.tensor(1))
        c.pages.reserve(c.tensor(1), c.tensor(5))
        mask = c.pages.convert_logical_block_mask(c.logical())
        self.assertEqual(mask.full_kv_num_blocks.flatten().tolist(), [3, 1, 3])
        self.assertEqual(
            mask.to_dense()[:, 0, 0] != 0, c.pages.physical_to_logical >= 0
        )

    @allow_cpu_gradients()
    def test_gradients(self, device):
        c = Cache(device)
        mask = c.pages.convert_logical_block_mask(c.logical())
        out = flex_attention(c.q.requires_grad_(), *c.stored, block_mask=mask)
        assert_near_with_grads(out, dense_attention(c.q, c.k, c.v), [c.q])

    def test_a_mask_costs_the_same_in_a_large_cache_and_never_waits(self, device):
        class Elements(TorchDispatchMode):
            count = 0

            def __torch_dispatch__(mode, func, types, args=(), kwargs=None):
                self.assertNotIn(torch.Tag.data_dependent_output, func.tags)
                self.assertNotIn(func.__name__.split(".")[0], ("nonzero", "unique"))
                result = func(*args, **(kwargs or {}))
                mode.count += sum(
                    x.numel() for x in tree_leaves(result) if x is not None
                )
                return result

        counts = []
        for n_pages in (10, 1000):
            c = Cache(device, n_pages)
            args = c.logical(), c.tensor(2, 0, 1), c.tensor(1, 200, 300)
            with Elements() as elements:
                c.pages.convert_logical_block_mask(*args)
            counts.append(elements.count)
        self.assertEqual(*counts)


class TestRefusals(TestCase):
    """On the CPU, since a failed assertion ends a CUDA context."""

    def test_nothing_changes(self):
        c = Cache("cpu")
        pages, one = c.pages, c.k[:1, :, :1]

        def assign(slot, position):
            pages.assign(c.tensor(slot), c.tensor([position]), one, one, *c.stored)

        before = copy.deepcopy((vars(pages), c.stored))
        for reason, call in [
            ("only 1 empty pages", lambda: pages.reserve(c.tensor(0), c.tensor(700))),
            ("has 3 slots", lambda: pages.reserve(c.tensor(3), c.tensor(1))),
            ("has 3 slots", lambda: pages.erase(c.tensor(0, 3))),
            ("a slot that the cache does not have", lambda: assign(3, 0)),
            ("Call reserve first", lambda: assign(0, LENGTH)),
            ("Call reserve first", lambda: assign(0, -1)),
            ("Call reserve first", lambda: assign(0, 10**6)),
            (
                "a slot that the cache does not have",
                lambda: pages.convert_logical_block_mask(
                    c.logical(), c.tensor(0, 1, 3)
                ),
            ),
        ]:
            with self.assertRaisesRegex(Exception, reason):
                call()
            self.assertEqual((vars(pages), c.stored), before)

    def test_a_slot_that_is_erased_twice_frees_its_pages_once(self):
        c = Cache("cpu")
        c.pages.erase(c.tensor(1, 1))
        self.assertEqual(sorted(c.pages.empty_pages), [1, 4, 7, 9])


instantiate_device_type_tests(TestPagedCache, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
