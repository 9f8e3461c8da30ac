# Owner(s): ["module: flex attention"]


import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    assert_near,
    assert_near_with_grads,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.common_flex_triton import kernels_of
from torch.testing._internal.common_utils import parametrize


BLOCK = 128


def lists_of(dense, layout):
    counts = dense.sum(-1, dtype=torch.int32)
    indices = dense.int().argsort(descending=True, stable=True).int()
    if layout == "compact":
        return counts, indices[..., : counts.max()].contiguous()
    # As a slice of more heads, with the rows outermost in memory.
    counts = torch.cat([counts, 0 * counts], 1).mT.contiguous().mT
    indices = torch.cat([indices, 0 * indices], 1).mT.contiguous().mT
    return counts[:, : dense.size(1)], indices[:, : dense.size(1)].long()


def masks(device, q_length, layout, any_full=True):
    """A BlockMask of one partial block a row and up to two full ones, and its meaning."""
    torch.manual_seed(0)
    rank = torch.rand(2, 2, -(-q_length // BLOCK), 4).argsort().to(device)
    partial = rank == 0
    full = (
        rank > torch.randint(1, 4, (*rank.shape[:3], 1)).to(device)
        if any_full
        else rank < 0
    )

    def even(b, h, i, j):
        return (i + j) % 2 == 0

    def meaning(b, h, i, j):
        block = b, h, i // BLOCK, j // BLOCK
        return full[block] | (partial[block] & even(b, h, i, j))

    block_mask = BlockMask(
        (q_length, 4 * BLOCK),
        *lists_of(partial, layout),
        *lists_of(full, "compact"),
        *lists_of(partial.mT, layout),
        *lists_of(full.mT, "compact"),
        (BLOCK, BLOCK),
        even,
    )
    return block_mask, meaning


class TestBlockListLayouts(TestCase):
    @parametrize(
        "q_length,layout,any_full",
        [(3, "strided", True), (3, "compact", False), (256, "strided", True)],
    )
    def test_triton(self, device, q_length, layout, any_full):
        block_mask, meaning = masks(device, q_length, layout, any_full)
        training = q_length > BLOCK
        qkv = make_qkv(
            device,
            length=q_length,
            kv_length=512,
            dtype=torch.half,
            requires_grad=training,
        )
        with kernels_of(device):
            out = torch.compile(flex_attention)(*qkv, block_mask=block_mask)
            if training:
                assert_near_with_grads(out, dense_attention(*qkv, meaning), qkv)
            else:
                assert_near(out, dense_attention(*qkv, meaning))


class TestCppTemplate(TestCase):
    def test_strided_partial_and_compact_full_lists(self):
        block_mask, meaning = masks("cpu", 256, "strided")
        qkv = make_qkv("cpu", length=256, kv_length=512, requires_grad=False)
        out = torch.compile(flex_attention)(*qkv, block_mask=block_mask)
        assert_near(out, dense_attention(*qkv, meaning))

    def test_one_query_with_a_narrow_list_and_no_full_list(self):
        q, k, v = make_qkv("cpu", batch=1, length=1, kv_length=512, requires_grad=False)
        for count in (1, 0):
            block_mask = BlockMask.from_kv_blocks(
                torch.tensor([[[count]]]).int(),
                torch.tensor([[[[2]]]]).int(),
                seq_lengths=(1, 512),
            )
            out = torch.compile(flex_attention)(q, k, v, block_mask=block_mask)
            assert_near(
                out, count * dense_attention(q, k[:, :, 256:384], v[:, :, 256:384])
            )


instantiate_device_type_tests(TestBlockListLayouts, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
