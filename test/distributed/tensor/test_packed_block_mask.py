# Owner(s): ["oncall: distributed"]

import torch
import torch.utils._pytree as pytree
from torch.distributed.tensor import experimental
from torch.nn.attention.flex_attention import create_mask
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import run_tests, TestCase


def packed(device, *offsets, **options):
    offsets = [torch.tensor(x, device=device) for x in offsets]
    return experimental.create_packed_block_mask(*offsets, **options)


class TestPackedBlockMask(TestCase):
    def test_is_public(self, device):
        self.assertIn("create_packed_block_mask", experimental.__all__)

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
