# Owner(s): ["oncall: distributed"]

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.experimental._attention import (
    _context_parallel_shard,
    _HeadTailLoadBalancer,
    _PerDocumentHeadTailLoadBalancer,
    context_parallel_unshard,
)
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_fake_world import fake_world
from torch.testing._internal.common_ranks import run_on_ranks
from torch.testing._internal.common_utils import run_tests, TestCase


def causal(b, h, i, j):
    return i >= j


def visible(mask):
    """The pairs that both the lists and mask_mod allow."""
    blocks = mask.to_dense().repeat_interleave(128, 2).repeat_interleave(128, 3)
    return blocks.bool() & create_mask(mask.mask_mod, *mask.shape, device=blocks.device)


def round_trip(device):
    mesh, balancer = init_device_mesh(device, (2,)), _HeadTailLoadBalancer(8, 2, device)
    for shape, dim in [((8, 8), 0), ((8,), 0), ((8, 8, 8), -1), ((8, 8, 8), 1)]:
        whole = torch.randn(shape, device=device)
        shards = _context_parallel_shard(mesh, [whole], [dim], balancer)
        (restored,) = context_parallel_unshard(mesh, shards, [dim], balancer)
        torch.testing.assert_close(restored, whole, rtol=0, atol=0)


class TestContextParallelBuffers(TestCase):
    def setUp(self):
        super().setUp()
        self.enterContext(fake_world(2, rank=1))

    def shard(self, device, buffer, dim=2, balancer=None):
        mesh = init_device_mesh(torch.device(device).type, (2,))
        return _context_parallel_shard(mesh, [buffer], [dim], balancer)[0]

    def test_balancer_must_fit(self, device):
        balancer = _HeadTailLoadBalancer(8, 2, device)
        with self.assertRaisesRegex(ValueError, "orders 8 tokens.*has 16"):
            self.shard(device, torch.arange(16, device=device), 0, balancer)
        mask = create_block_mask(causal, 3, None, 256, 256, device)
        with self.assertRaisesRegex(ValueError, "orders 8 tokens.*has 256"):
            self.shard(device, mask, 2, balancer)
        balancer = _PerDocumentHeadTailLoadBalancer([[256], [256]], 2, device)
        with self.assertRaisesRegex(ValueError, "orders 2 rows.*has 3"):
            self.shard(device, mask, 2, balancer)

    def test_broadcast_mask_follows_each_row_of_the_balancer(self, device):
        balancer = _PerDocumentHeadTailLoadBalancer([[512], [256, 256]], 2, device)
        mask = create_block_mask(causal, None, None, 512, 512, device)
        order = balancer._generate_indices()
        local = self.shard(device, mask, 2, balancer)
        self.assertEqual(visible(local)[:, 0], order[:, 256:, None] >= order[:, None])

    def test_lists_are_kept(self, device):
        indices = torch.randint(4, (2, 1, 4, 4), dtype=torch.int32, device=device)
        counts = indices.new_ones(2, 1, 4)
        balancer = _HeadTailLoadBalancer(512, 2, device)
        (order,) = balancer._generate_indices()
        for mask_mod in (None, causal):
            mask = BlockMask.from_kv_blocks(counts, indices, mask_mod=mask_mod)
            local = self.shard(device, mask, 2, balancer)
            self.assertEqual(
                visible(local), visible(mask)[:, :, order[256:]][..., order]
            )

    def test_unshard_undoes_shard(self, device):
        run_on_ranks(2, device, round_trip)


instantiate_device_type_tests(
    TestContextParallelBuffers, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
