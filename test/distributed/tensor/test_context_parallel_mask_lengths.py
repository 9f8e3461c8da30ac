# Owner(s): ["oncall: distributed"]


import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.experimental._attention import (
    _context_parallel_shard,
)
from torch.nn.attention.flex_attention import create_block_mask
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_fake_world import fake_world
from torch.testing._internal.common_utils import run_tests, TestCase


class TestMaskLengths(TestCase):
    def test_many_lengths(self, device):
        # With room for one graph, a compiled builder fails on the second length.
        with fake_world(2, rank=1), torch._dynamo.config.patch(recompile_limit=1):
            mesh = init_device_mesh(torch.device(device).type, (2,))
            for length in range(256, 11 * 256, 256):
                mask = create_block_mask(
                    lambda b, h, i, j: i >= j, None, None, length, length, device
                )
                (local,) = _context_parallel_shard(mesh, [mask], [2])
                self.assertEqual(
                    local.to_dense(), mask.to_dense()[:, :, length // 256 :]
                )


instantiate_device_type_tests(TestMaskLengths, globals(), only_for=("cpu", "cuda"))


if __name__ == "__main__":
    run_tests()
