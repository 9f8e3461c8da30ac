# Owner(s): ["module: flex attention"]

import warnings

import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import (
    and_masks,
    BlockMask,
    create_block_mask,
    flex_attention,
)
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    assert_near,
    assert_near_with_grads,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.common_flex_triton import kernels_of
from torch.testing._internal.common_utils import parametrize


def padding(lengths, axis):
    return lambda b, h, i, j: j < lengths[(b, h)[axis]]


def one_block_each(blocks, shape, device):
    """Explicit lists, for 3 queries and 256 keys."""
    indices = torch.tensor(blocks, dtype=torch.int32, device=device).view(*shape, 1, 1)
    return BlockMask.from_kv_blocks(
        torch.ones_like(indices[..., 0]), indices, seq_lengths=(3, 256)
    )


def inputs(device, batch=4, heads=4, **options):
    return make_qkv(
        device,
        batch,
        heads,
        3,
        kv_length=256,
        dtype=torch.half,
        requires_grad=False,
        **options,
    )


class TestKernels(TestCase):
    @parametrize("axis,sizes", [(0, (None, None)), (1, (None, 2))])
    def test_mask_mod_reads_what_the_lists_lack(self, device, axis, sizes):
        mask_mod = padding(torch.tensor([128, 200, 256], device=device), axis)
        block_mask = create_block_mask(mask_mod, *sizes, 3, 256, device)
        qkv = [
            x.requires_grad_(axis == 0) for x in inputs(device, *((3, 1), (1, 3))[axis])
        ]
        with (
            kernels_of(device),
            self.assertWarnsRegex(UserWarning, f"mask_mod reads {'bh'[axis]}"),
        ):
            out = torch.compile(flex_attention)(*qkv, block_mask=block_mask)
            if axis == 0:
                assert_near_with_grads(out, dense_attention(*qkv, mask_mod), qkv)
        assert_near(out, dense_attention(*qkv, mask_mod))

    def test_explicit_lists_for_each_key_head(self, device):
        qkv = inputs(device, batch=1, kv_heads=2)
        with kernels_of(device):
            out = torch.compile(flex_attention)(
                *qkv, block_mask=one_block_each([0, 1], (1, 2), device), enable_gqa=True
            )
        assert_near(out, dense_attention(*qkv, lambda b, h, i, j: j // 128 == h // 2))


class TestFit(TestCase):
    def lists_of_call(self, block_mask, *qkv):
        """The numbers of partial blocks that the kernels would be given."""

        def attend(*qkv):
            return flex_attention(*qkv, block_mask=block_mask)

        graph = make_fx(attend)(*qkv).graph
        (call,) = graph.find_nodes(
            op="call_function", target=torch.ops.higher_order.flex_attention
        )
        self.assertNotIn("FROM_MASK_MOD", call.args[6])
        return call.args[4][2].meta["val"]

    def test_lists_are_kept_if_mask_mod_does_not_read_b(self):
        mask_mod = and_masks(lambda b, h, i, j: j.type_as(b) < 5)  # calls b.new_ones
        for batch in (None, 3, 9):
            block_mask = create_block_mask(mask_mod, batch, None, 3, 256, "cpu")
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "block_mask was created")
                counts = self.lists_of_call(block_mask, *inputs("cpu"))
            self.assertEqual(counts.shape, (4 if batch == 9 else 1, 1, 1))

    def test_a_backend_sees_no_new_option_if_the_lists_fit(self):
        seen = []

        def backend(gm, example_inputs):
            target = torch.ops.higher_order.flex_attention
            (call,) = gm.graph.find_nodes(op="call_function", target=target)
            seen.extend(call.args[6])
            return gm

        block_mask = create_block_mask(lambda b, h, i, j: j < 5, 1, 1, 3, 256, "cpu")
        torch.compile(flex_attention, backend=backend)(*inputs("cpu"), None, block_mask)
        self.assertIn("OUTPUT_LOGSUMEXP", seen)
        self.assertNotIn("FROM_MASK_MOD", seen)

    def test_slices_crops_and_copies_remember_their_origin(self):
        mask_mod = padding(torch.tensor([5, 200, 256, 9]), 0)
        created = create_block_mask(mask_mod, 2, None, 3, 256, "cpu")
        sliced = created[0]
        sliced.mask_mod = mask_mod
        for block_mask in (
            sliced,
            created._adjust(3, 256),
        ):
            with self.assertWarnsRegex(UserWarning, "mask_mod reads b"):
                flex_attention(*inputs("cpu"), block_mask=block_mask)

    def test_explicit_lists_for_fewer_batches(self):
        flex_attention(*inputs("cpu"), block_mask=one_block_each([1, 1], (2, 1), "cpu"))
        with self.assertRaisesRegex(RuntimeError, "different lists for fewer batches"):
            flex_attention(
                *inputs("cpu"), block_mask=one_block_each([0, 1], (2, 1), "cpu")
            )

    def test_lengths_beyond_the_lists(self):
        block_mask = create_block_mask(
            lambda b, h, i, j: i >= j, None, None, 3, 128, "cpu"
        )
        block_mask.seq_lengths = (3, 256)
        with self.assertRaisesRegex(ValueError, "too few for seq_lengths"):
            flex_attention(*inputs("cpu"), block_mask=block_mask)


instantiate_device_type_tests(TestKernels, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
