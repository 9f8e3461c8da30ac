# Owner(s): ["module: flex attention"]


import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import (
    BlockMask,
    create_block_mask,
    flex_attention,
)
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    allow_cpu_gradients,
    assert_near,
    assert_near_with_grads,
    dense_attention,
    document_ids,
    make_qkv,
)
from torch.testing._internal.common_utils import parametrize


def explicit_mask(device):
    """Its full block lies above the diagonal, where mask_mod would hide everything."""

    def lists(*tables):
        return [torch.tensor([[x]], dtype=torch.int32, device=device) for x in tables]

    def meaning(b, h, i, j):
        return ((i // 16 == j // 16) & (i >= j) & (i < 32)) | ((i < 16) & (j >= 32))

    block_mask = BlockMask.from_kv_blocks(
        *lists([1, 1, 0], [[0, 7], [1, -3], [2, 0]], [1, 0, 0], [[2], [0], [0]]),
        BLOCK_SIZE=16,
        mask_mod=lambda b, h, i, j: i >= j,
        seq_lengths=(40, 40),
    )
    return block_mask, meaning


@allow_cpu_gradients()
class TestEagerBlockLists(TestCase):
    @parametrize("backend,dynamic", [(None, False), ("aot_eager", True)])
    def test_out_and_gradients(self, device, backend, dynamic):
        qkv, (block_mask, meaning) = make_qkv(device, length=40), explicit_mask(device)
        attend = (
            torch.compile(flex_attention, backend=backend, dynamic=dynamic)
            if backend
            else flex_attention
        )
        assert_near_with_grads(
            attend(*qkv, block_mask=block_mask), dense_attention(*qkv, meaning), qkv
        )

    def test_lists_without_batch_and_head_dimensions(self, device):
        qkv = make_qkv(device, length=256, requires_grad=False)
        indices = torch.tensor([[1], [0]], dtype=torch.int32, device=device)
        block_mask = BlockMask.from_kv_blocks(
            torch.ones_like(indices[:, 0]), indices, seq_lengths=(256, 256)
        )
        expected = dense_attention(*qkv, lambda b, h, i, j: i // 128 != j // 128)
        assert_near(flex_attention(*qkv, block_mask=block_mask), expected)

    def test_mask_without_a_batch_size_stays_right(self, device):
        ids = document_ids(device, 128, 30)

        def same_document(b, h, i, j):
            return ids[b, i] == ids[b, j]

        qkv = make_qkv(device)
        block_mask = create_block_mask(same_document, None, None, 256, 256, device)
        with self.assertWarnsRegex(UserWarning, "mask_mod reads b"):
            out = flex_attention(*qkv, block_mask=block_mask)
        assert_near_with_grads(out, dense_attention(*qkv, same_document), qkv)


instantiate_device_type_tests(TestEagerBlockLists, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
