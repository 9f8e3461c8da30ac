# Owner(s): ["oncall: distributed"]

import torch
import torch.utils._pytree as pytree
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import experimental
from torch.nn.attention.flex_attention import create_mask, flex_attention
from torch.testing._internal.common_context_parallel import (
    assert_sum_near,
    make_plan,
)
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    allow_cpu_gradients,
    assert_near,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.common_ranks import run_on_ranks
from torch.testing._internal.common_utils import run_tests, TestCase


def packed(device, *offsets, **options):
    offsets = [torch.tensor(x, device=device) for x in offsets]
    return experimental.create_packed_block_mask(*offsets, **options)


@allow_cpu_gradients()
def attend_under_a_plan(device):
    offsets = [0, 7, 120, 121, 170], [0, 9, 130, 140, 195]
    inputs = make_qkv(device, length=200)
    for compact in (False, True):
        mask = packed(device, *offsets, length=200, BLOCK_SIZE=16, compact=compact)
        plan = make_plan(mask)
        shards = [plan.shard(x, 2) for x in inputs]
        out = plan.unshard(flex_attention(*shards, block_mask=plan.block_mask), 2)
        expected = dense_attention(*inputs, mask.mask_mod)
        assert_near(out, expected)
        grads = torch.autograd.grad(out.square().sum(), inputs)
        assert_sum_near(
            grads,
            torch.autograd.grad(expected.square().sum(), inputs),
            init_device_mesh(device, (2,)),
        )


class TestUnderAPlan(TestCase):
    def test_matches_dense_attention(self):
        run_on_ranks(2, "cpu", attend_under_a_plan)


class TestPackedBlockMask(TestCase):
    def test_pairs(self, device):
        for offsets, spans in [
            ([[0, 5, 5, 40]], [(0, 5), (5, 40)]),
            ([[0, 5, 5, 35, 35], [0, 8, 12, 44, 48]], [(0, 5), (12, 42)]),
        ]:
            expected = torch.zeros(50, 50, dtype=torch.bool, device=device)
            for start, stop in spans:
                expected[start:stop, start:stop] = True
            for causal in (False, True):
                mask = packed(device, *offsets, length=50, causal=causal, BLOCK_SIZE=16)
                pairs = create_mask(mask.mask_mod, *mask.shape, device=device)[0, 0]
                self.assertEqual(pairs, expected.tril() if causal else expected)

    def test_packings_share_shapes(self, device):
        (ours, our_spec), (theirs, their_spec) = (
            pytree.tree_flatten(packed(device, offsets))
            for offsets in ([0, 300], [0, 1, 20, 300])
        )
        self.assertEqual([x.shape for x in ours], [x.shape for x in theirs])
        self.assertTrue(our_spec == their_spec)

    def test_bad_offsets(self, device):
        for offsets, message in [
            ([[3, 5]], "start at 0"),
            ([[0, 5, 4]], "never fall"),
            ([[0, 5], [0, 4]], "leave each sequence room"),
            ([[0, 5], [0, 5, 9]], "as many entries"),
            ([[0, 11]], "at least 11"),
        ]:
            with self.assertRaisesRegex(ValueError, message):
                packed(device, *offsets, length=10)
        with self.assertRaisesRegex(TypeError, "int32 or int64"):
            packed(device, [0.0, 5.0])


instantiate_device_type_tests(TestPackedBlockMask, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
