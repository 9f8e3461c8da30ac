# Owner(s): ["module: flex attention"]


import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    assert_near,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.common_flex_triton import kernels_of


def last_queries(attention, q, k, v):
    return attention(q[:, :, -3:], k[:, :, 20:], v[:, 1:].repeat(1, 2, 1, 1)[:, :, 20:])


class TestTritonViews(TestCase):
    def test_decoding(self, device):
        qkv = make_qkv(
            device, batch=1, length=60, dtype=torch.half, requires_grad=False
        )
        with kernels_of(device):
            out = torch.compile(last_queries)(flex_attention, *qkv)
        assert_near(out, last_queries(dense_attention, *qkv))

    def test_a_view_as_another_dtype(self, device):
        def attend(q, k, v):
            return flex_attention(q, k.view(q.dtype), v.view(q.dtype))

        q, k, v = make_qkv(device, 1, 1, 130, dtype=torch.half, requires_grad=False)
        with kernels_of(device):
            out = torch.compile(attend)(q, k.view(torch.int16), v.view(torch.int16))
        assert_near(out, dense_attention(q, k, v))


class TestCppViews(TestCase):
    def test_inputs_and_block_lists(self):
        def attend(q, kv, counts, indices):
            block_mask = BlockMask.from_kv_blocks(
                counts[1:], indices[1:], seq_lengths=(3, 256), compute_q_blocks=False
            )
            return flex_attention(q[:, :, -3:], kv[0], kv[1], block_mask=block_mask)

        q, kv = torch.randn(1, 2, 60, 16), torch.randn(2, 1, 2, 256, 16)
        counts = torch.tensor([2, 1]).int().view(2, 1, 1)
        indices = torch.tensor([0, 1, 1, 0]).int().view(2, 1, 1, 2)
        torch._dynamo.mark_dynamic(q, 2)
        out = torch.compile(attend)(q, kv, counts, indices)
        assert_near(out, dense_attention(q[:, :, -3:], *kv[..., 128:, :]))


instantiate_device_type_tests(TestTritonViews, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
