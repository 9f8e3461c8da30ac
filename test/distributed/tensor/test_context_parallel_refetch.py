# Owner(s): ["oncall: distributed"]

import torch
from torch._C._distributed_c10d import _get_work_registry_size
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.testing._internal.common_context_parallel import make_plan, spans_mask
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    allow_cpu_gradients,
    assert_near,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.common_ranks import run_on_ranks
from torch.testing._internal.common_utils import run_tests, TestCase
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts


def shards_of(plan, tensors):
    return [plan.shard(x.detach(), 2).requires_grad_() for x in tensors]


def check_closures(mask, qkv, slopes):
    """The loop rebinds what the first layer's score_mod reads."""

    def layers(attend, q, k, v):
        for slope in slopes:
            q = attend(q, k, v, lambda s, b, h, i, j: s - slope[h] * (i - j).abs())  # noqa: B023
        return q

    dense = lambda q, k, v, mod: dense_attention(q, k, v, mask.mask_mod, mod)
    expected = torch.autograd.grad(layers(dense, *qkv).square().sum(), qkv)
    plan = make_plan(mask, refetch=True)
    shards = shards_of(plan, qkv)
    loss = (
        layers(lambda *x: flex_attention(*x, plan.block_mask), *shards).square().sum()
    )
    for _ in range(2):
        grads = torch.autograd.grad(loss, shards, retain_graph=True)
        for ours, theirs in zip(grads, expected):
            assert_near(plan.unshard(ours, 2), theirs)
    slopes[1].add_(1)
    with TestCase().assertRaisesRegex(RuntimeError, "modified by an inplace"):
        loss.backward()


def check_kept_keys(mask, qkv):
    plan = make_plan(mask, head_groups=2)
    kept = [torch.ops.cplib.finish_fetch.default]
    checkpoint(
        lambda *x: flex_attention(*x, block_mask=plan.block_mask),
        *shards_of(plan, qkv),
        use_reentrant=False,
        context_fn=lambda: create_selective_checkpoint_contexts(kept),
    ).sum().backward()
    TestCase().assertEqual(_get_work_registry_size(), 0)


def check_lists_for_each_key_head(device):
    indices = torch.rand(1, 2, 4, 4, device=device).argsort().int()
    mask = BlockMask.from_kv_blocks(
        indices.new_full((1, 2, 4), 2), indices, BLOCK_SIZE=16
    )
    listed = mask.to_dense()[0].bool()
    qkv = make_qkv(device, 1, 4, 64, kv_heads=2)
    expected = dense_attention(
        *qkv, lambda b, h, i, j: listed[h // 2, i // 16, j // 16]
    )
    plan = make_plan(mask, head_groups=2)
    out = flex_attention(*shards_of(plan, qkv), None, plan.block_mask, enable_gqa=True)
    assert_near(plan.unshard(out, 2), expected)


@allow_cpu_gradients()
def check_on_ranks(device):
    mask = spans_mask(device, [(0, 64)], 64, block_size=16)
    qkv = make_qkv(device, 1, 2, 64)
    check_kept_keys(mask, qkv)
    check_lists_for_each_key_head(device)
    check_closures(mask, qkv, [torch.rand(2, device=device) / n for n in (1, 9)])


class TestFetchingInParts(TestCase):
    def test_on_two_ranks(self, device):
        run_on_ranks(2, device, check_on_ranks)


instantiate_device_type_tests(TestFetchingInParts, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
