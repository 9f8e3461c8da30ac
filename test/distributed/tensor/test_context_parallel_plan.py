# Owner(s): ["oncall: distributed"]

import random
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import experimental
from torch.nn.attention._mask_shard import MaskShard, set_shard
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    create_block_mask,
    create_mask,
    flex_attention,
)
from torch.testing._internal.common_context_parallel import (
    make_plan,
    penalty,
    spans_mask,
)
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_fake_world import fake_world
from torch.testing._internal.common_flex_attention import (
    allow_cpu_gradients,
    assert_near,
    dense_attention_with_lse,
    make_qkv,
)
from torch.testing._internal.common_ranks import run_on_ranks
from torch.testing._internal.common_utils import parametrize, run_tests, TestCase


def window(device, size, length=200):
    def mask_mod(b, h, i, j):
        return (i >= j) & (i - j < size)

    return create_block_mask(mask_mod, None, None, length, length, device, 16)


def pairs_by_lists(mask, names):
    """How often the lists of one direction make a kernel attend to each pair."""
    total = 0
    allowed = create_mask(mask.mask_mod, *mask.shape, device=mask.kv_indices.device)
    for prefix, pairs in (("", allowed), ("full_", True)):
        counts = getattr(mask, f"{prefix}{names}_num_blocks")
        if counts is not None:
            indices = getattr(mask, f"{prefix}{names}_indices").long()
            listed = torch.arange(indices.size(-1)).to(counts) < counts[..., None]
            blocks = torch.zeros_like(indices).scatter_add(-1, indices, listed.long())
            blocks = blocks if names == "kv" else blocks.mT
            for dim, size, length in zip((2, 3), mask.BLOCK_SIZE, mask.seq_lengths):
                blocks = blocks.repeat_interleave(size, dim).narrow(dim, 0, length)
            total = total + blocks * pairs
    return total


def drawn_mask(device, draw):
    batch, heads, length = draw.randint(1, 2), draw.randint(1, 2), draw.randint(1, 90)
    lengths = length, draw.choice([length, length, draw.randint(1, 90)])
    sizes = draw.choice([(4, 4), (8, 4), (4, 6)])
    if draw.random() < 0.6:
        ids = (torch.rand(batch, 90, device=device) < 0.05).cumsum(1)

        def mask_mod(b, h, i, j):
            return (ids[b, i] == ids[b, j]) & (i >= j - 9 * h) | (j < 2)

        return create_block_mask(mask_mod, batch, heads, *lengths, device, sizes)
    rows, columns = (-(-n // size) for n, size in zip(lengths, sizes))
    order = torch.rand(batch, heads, rows, columns, device=device).argsort().int()
    counts = torch.randint(columns // 2 + 1, order.shape[:3]).to(order)
    full = (counts, order.flip(-1)) if draw.random() < 0.5 else (None, None)
    return BlockMask.from_kv_blocks(
        counts, order, *full, sizes, lambda b, h, i, j: i >= j, lengths
    )


def attend(plan, inputs, cotangent):
    """out, lse, dQ, dK and dV of this rank. Padding holds ones, which must not matter."""
    shards = [plan.shard(x.detach(), 2, fill=1).requires_grad_() for x in inputs]
    out, aux = flex_attention(
        *shards,
        penalty,
        plan.block_mask,
        enable_gqa=True,
        return_aux=AuxRequest(lse=True),
    )
    grads = torch.autograd.grad(out, shards, plan.shard(cotangent, 2, fill=1))
    return out, aux.lse, *grads


def check_plan(device, mask, plan):
    length, keys = mask.seq_lengths
    inputs = make_qkv(device, 2, 4, length, kv_heads=2, kv_length=keys, value_dim=32)
    out, lse = dense_attention_with_lse(*inputs, mask.mask_mod, penalty)
    cotangent = torch.randn_like(out, dtype=torch.float32)
    expected = out, lse, *torch.autograd.grad(out, inputs, cotangent.double())
    actual = attend(plan, inputs, cotangent)
    for name, ours, theirs in zip(("out", "lse", "dQ", "dK", "dV"), actual, expected):
        assert_near(plan.unshard(ours, 2, keys=name in ("dK", "dV")), theirs, name)
        if name != "lse":
            is_empty = lse[0, 0].isneginf()
            if theirs.size(2) != length:
                is_empty = is_empty.new_zeros(keys)
            is_padding = plan.shard(is_empty, 0, fill=True)
            TestCase().assertEqual(ours[:, :, is_padding].count_nonzero(), 0)

    torch.use_deterministic_algorithms(True, warn_only=True)
    first, second = (attend(plan, inputs, cotangent) for _ in range(2))
    torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def check_bytes(device, plan):
    """Compares the report with what the backend is handed."""
    inputs = make_qkv(device, 1, 4, 200, kv_heads=2, value_dim=32)
    shards = [plan.shard(x, 2) for x in inputs]
    ops = torch.ops._c10d_functional
    sent = received = 0

    def all_to_all(x, *args):
        nonlocal sent, received
        out = ops.all_to_all_single(x, *args)
        sent, received = sent + x.nbytes, received + out.nbytes
        return out

    spy = mock.Mock(all_to_all_single=all_to_all, wait_tensor=ops.wait_tensor)
    with mock.patch(f"{experimental.__name__}._context_parallel._exchange._c10d", spy):
        out = flex_attention(*shards, penalty, plan.block_mask, enable_gqa=True)
        rank, token = dist.get_rank(), 2 * (16 + 32) * 4
        counted = [plan.report.sent[rank] * token, plan.report.received[rank] * token]
        TestCase().assertEqual([sent, received], counted)
        out.sum().backward()
        TestCase().assertEqual([sent, received], [sum(counted)] * 2)


def check_half_precision(device, mask, plan):
    """Its gradients are summed in another way."""
    inputs = make_qkv(device, 2, 4, 200, kv_heads=2, dtype=torch.bfloat16)
    out, _ = dense_attention_with_lse(*inputs, mask.mask_mod, penalty)
    cotangent = torch.randn_like(inputs[0])
    expected = torch.autograd.grad(out, inputs, cotangent.double())
    for ours, theirs in zip(attend(plan, inputs, cotangent)[2:], expected):
        assert_near(plan.unshard(ours, 2), theirs)


def check_disagreements(device):
    odd = dist.get_rank() == 1
    for mask, options, topic in [
        (window(device, 40, 200 + odd), {}, "mask shapes"),
        (window(device, 40 + 50 * odd), {}, "block lists"),
        (window(device, 40 + odd), {}, "different mask_mods"),
        (
            spans_mask(device, [(0, 50 + odd), (50 + odd, 100)], 100),
            {},
            "different mask_mods",
        ),
        (window(device, 40), {"balance": odd}, "different options"),
        (
            window(device, 40)[:, :, :2] if odd else window(device, 40),
            {},
            "a slice" if odd else "another rank",
        ),
    ]:
        with TestCase().assertRaisesRegex(ValueError, topic):
            make_plan(mask, **options)


def check_unread_tensors_may_differ(device):
    batch = {"width": torch.tensor(40, device=device)}
    batch["tokens"] = torch.full((3,), dist.get_rank(), device=device)
    mask_mod = lambda b, h, i, j: (i - j).abs() < batch["width"]
    mask = create_block_mask(mask_mod, None, None, 200, 200, device, 16)
    check_plan(device, mask, make_plan(mask))


def check_roll(device, plan):
    whole, weights = torch.randn(2, 2, 200, 3, device=device)
    positions = torch.arange(200, device=device)
    for shift in (-1, 3, -37, 0, 500):
        wraps = (positions < shift) | (positions >= 200 + shift)
        x = whole.clone().requires_grad_()
        expected = x.roll(shift, 1).masked_fill(wraps[:, None], 7)
        (grad,) = torch.autograd.grad(expected, x, weights)
        shard = plan.shard(whole, 1).requires_grad_()
        rolled = plan.roll(shard, shift, -2, fill=7)
        rolled.backward(plan.shard(weights, 1))
        TestCase().assertEqual(rolled, plan.shard(expected, 1, fill=7))
        TestCase().assertEqual(shard.grad, plan.shard(grad, 1))
    with torch.inference_mode():
        labels = plan.roll(plan.shard(positions, 0), -1, 0, fill=-100)
    TestCase().assertEqual(plan.unshard(labels, 0).tolist(), [*range(1, 200), -100])


@allow_cpu_gradients()
def check_on_ranks(device):
    spans = [(0, 7), (9, 122), (130, 131), (140, 189)]
    documents = spans_mask(device, spans, 200, block_size=16)
    # Without balance, the last rank holds only padding.
    short = spans_mask(device, [(0, 90)], 200, causal=False, block_size=16)
    spans = [(start, start + 16) for start in range(0, 192, 16)]
    apart = spans_mask(device, spans, 200, block_size=16)
    cases = [
        (documents, make_plan(documents, exchange="all_to_all"), "all_to_all"),
        (documents, make_plan(documents, exchange="all_gather"), "all_gather"),
        (short, make_plan(short, balance=False, exchange="all_gather"), "all_gather"),
        (apart, make_plan(apart), "none"),
    ]
    for lengths in ((70, 230), (200, 40)):
        cross = create_block_mask(
            lambda b, h, i, j: (j - 30 <= i) & (i - j < 170),
            None,
            None,
            *lengths,
            device,
            16,
        )
        cases.append((cross, make_plan(cross, exchange="all_to_all"), "all_to_all"))
    cases.append((cross, make_plan(cross, exchange="all_gather"), "all_gather"))
    if dist.get_world_size() > 2:
        plan = make_plan(short, balance=False, max_keys=160)
        cases.append((short, plan, "all_to_all"))
    for mask, plan, collective in cases:
        TestCase().assertEqual(plan.report.collective, collective)
        check_plan(device, mask, plan)
    if dist.get_world_size() == 3:
        check_half_precision(device, *cases[0][:2])
    check_bytes(device, cases[0][1])
    check_disagreements(device)
    check_unread_tensors_may_differ(device)
    check_roll(device, cases[0][1])
    cross = create_block_mask(lambda b, h, i, j: i >= j, 1, 1, 30, 200, device, 16)
    check_roll(device, make_plan(cross))

    plan, x = cases[0][1], torch.randn(3, 200, device=device, requires_grad=True)
    (grad,) = torch.autograd.grad(plan.unshard(plan.shard(x, -1), -1), x, x)
    dist.all_reduce(grad)
    torch.testing.assert_close(grad, x, rtol=0, atol=0)


@allow_cpu_gradients()
class TestContextParallelPlan(TestCase):
    def test_shards_of_drawn_masks_hold_every_pair_once(self, device):
        draw = random.Random(0)
        for _ in range(35):
            mask, ranks = drawn_mask(device, draw), draw.randint(1, 5)
            balance, expected = draw.random() < 0.7, pairs_by_lists(mask, "kv")
            tokens = []
            for rank in range(ranks):
                with fake_world(ranks, rank):
                    local = make_plan(mask, balance=balance).block_mask
                i, j = local._query_positions, local._key_positions
                own = expected[:, :, i] * (i >= 0)[:, None]
                for names in ("kv", "q"):
                    actual = pairs_by_lists(local, names)
                    self.assertEqual(actual, own[..., j] * (j >= 0))
                    self.assertEqual(actual.sum(), own.sum())
                tokens += i[i >= 0].tolist()
            self.assertEqual(
                sorted(tokens) if balance else tokens, [*range(mask.shape[2])]
            )

    def test_work_and_traffic(self, device):
        with fake_world(4):
            report = make_plan(window(device, 17, 256), balance=False).report
            self.assertEqual(report.work, (7, 8, 8, 8))
            self.assertEqual(report.received, (0, 16, 16, 16))
            self.assertEqual(report.sent, (16, 16, 16, 0))
            self.assertRegex(
                str(report), r"all_to_all.*192 tokens\n.*\n +0 +7 +0 +16 +64"
            )
            figure, work, traffic = mock.Mock(), mock.Mock(), mock.Mock()
            figure.subplots.return_value = work, traffic
            report.plot(figure)
            work.bar.assert_called_once_with(range(4), report.work)
            drawn = [call.args[1] for call in traffic.bar.call_args_list]
            self.assertEqual(drawn, [report.received, report.sent])

            report = make_plan(window(device, 512, 512)).report
            self.assertEqual((report.imbalance, report.collective), (1, "all_to_all"))
            everything = spans_mask(device, [(0, 512)], 512, causal=False)
            self.assertEqual(make_plan(everything).report.collective, "all_gather")

            sizes = torch.empty(40).log_normal_(5, 1).long()
            ends = sizes.cumsum(0).tolist()
            mask = spans_mask(device, zip([0, *ends], ends), ends[-1], block_size=16)
            report = make_plan(mask).report
            self.assertLess(report.imbalance, 1.05)
            self.assertLess(sum(report.received), report.all_gather)

    def test_slices_keep_their_place(self, device):
        with fake_world(2, rank=1):
            mask = make_plan(window(device, 40)).block_mask
        whole, part = mask._shard, mask[0, :, 2:4]._shard
        self.assertEqual(part.query_positions, whole.query_positions[32:64])
        self.assertEqual(part.key_positions, whole.key_positions)
        self.assertEqual(part.exchange, whole.exchange._replace(key_length=112))
        cropped = mask._adjust(40, 224)._shard
        self.assertEqual(cropped.query_positions, whole.query_positions[:40])
        self.assertEqual(
            mask._adjust(40, 224)[:, :, 2]._shard.query_positions.numel(), 8
        )
        with self.assertRaisesRegex(ValueError, "plan again"):
            mask._adjust(112, 112)

    def test_slices_keep_the_positions_of_their_rows(self, device):
        mask = create_block_mask(lambda b, h, i, j: i >= j, 2, 1, 32, 48, device, 16)
        keys = torch.rand(2, 48, device=device).argsort().int()
        set_shard(mask, MaskShard(0, 0, keys[:, 16:], keys, rank=1), takes="global")
        part = mask[1, :, 1:]
        self.assertEqual(part._shard, MaskShard(0, 0, keys[1:, 32:], keys[1:], rank=1))
        self.assertEqual(part.score_mod_positions, "global")

    def test_bad_input(self, device):
        mask, refuses = window(device, 40), self.assertRaisesRegex
        with fake_world(2):
            plan = make_plan(mask)
            with refuses(ValueError, "already a shard"):
                make_plan(plan.block_mask)
            cross = make_plan(mask._adjust(100, 200))
            with refuses(ValueError, "is for 100 or 200 tokens"):
                cross.shard(torch.ones(3), 0)
            with refuses(ValueError, "112 tokens a rank, but key"):
                flex_attention(
                    *make_qkv(device, length=64), block_mask=cross.block_mask
                )
            with refuses(ValueError, "keys=False or keys=True"):
                make_plan(mask._adjust(195, 200)).unshard(torch.ones(112), 0)
            with refuses(ValueError, "exchange must be"):
                make_plan(mask, exchange="ring")
            with refuses(ValueError, "head_groups must be"):
                make_plan(mask, head_groups=0)
            with refuses(ValueError, "max_keys is 112"):
                make_plan(mask, max_keys=112)
            with refuses(ValueError, "1-D mesh"):
                mesh = init_device_mesh(torch.device(device).type, (1, 1, 2))
                experimental.ContextParallelPlan(mask, mesh)
            with refuses(ValueError, "is for 200 tokens"):
                plan.shard(torch.ones(3), 0)
            with refuses(ValueError, "shards have 112 tokens"):
                plan.unshard(torch.ones(3), 0)
            with refuses(ValueError, "plan.shard"):
                flex_attention(*make_qkv(device), block_mask=plan.block_mask)
            by_row = create_block_mask(
                lambda b, h, i, j: j <= i + b, 1, 1, 8, 8, device
            )
            with refuses(ValueError, "may read b"):
                local = make_plan(by_row).block_mask
                flex_attention(*make_qkv(device, length=128), block_mask=local)
        with fake_world(2, rank=1), refuses(ValueError, "planned for rank 0"):
            flex_attention(*make_qkv(device, length=112), block_mask=plan.block_mask)

    @parametrize("world_size", [2, 3, 4])
    def test_matches_dense_attention(self, device, world_size):
        run_on_ranks(world_size, device, check_on_ranks)


instantiate_device_type_tests(
    TestContextParallelPlan, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
