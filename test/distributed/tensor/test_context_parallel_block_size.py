# Owner(s): ["oncall: distributed"]

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.experimental._attention import _context_parallel_shard
from torch.nn.attention.flex_attention import create_block_mask, create_mask
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_fake_world import fake_world
from torch.testing._internal.common_utils import parametrize, run_tests, TestCase


def window(b, h, i, j):
    return (i >= j) & (i - j < 100)


class TestShardBlockSize(TestCase):
    def second_half(self, device, length, block_size):
        mask = create_block_mask(window, None, None, length, length, device, block_size)
        with fake_world(2, rank=1), torch.compiler.set_stance("force_eager"):
            mesh = init_device_mesh(torch.device(device).type, (2,))
            (shard,) = _context_parallel_shard(mesh, [mask], [2])
        self.assertEqual(
            create_mask(shard.mask_mod, 1, 1, length // 2, length, device),
            create_mask(window, 1, 1, length, length, device)[:, :, length // 2 :],
        )
        return mask, shard

    @parametrize("length,q_size,kv_size", [(1024, 256, 128), (192, 32, 64)])
    def test_shard_keeps_the_block_size(self, device, length, q_size, kv_size):
        mask, shard = self.second_half(device, length, (q_size, kv_size))
        self.assertEqual(shard.BLOCK_SIZE, (q_size, kv_size))
        self.assertEqual(shard.to_dense(), mask.to_dense().chunk(2, dim=2)[1])

    def test_shard_of_half_a_block_gets_the_default(self, device):
        if torch.__version__ >= "2.16":  # which has never taken such a mask
            with self.assertRaisesRegex(NotImplementedError, "Q_BLOCK_SIZE 256"):
                self.second_half(device, 256, (256, 256))
            return
        _, shard = self.second_half(device, 256, (256, 256))
        self.assertEqual(shard.BLOCK_SIZE, (128, 128))


instantiate_device_type_tests(TestShardBlockSize, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
