# Owner(s): ["module: flex attention"]


import gc

import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import flex_attention
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    assert_near_with_grads,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.common_flex_triton import kernels_of
from torch.testing._internal.common_utils import parametrize


WRAP = 2**31


def spread_rows(values):
    """A copy whose last quarter of rows lies past WRAP. On the CPU, only its own pages take memory.

    WRAP more elements precede it, so that a wrapped offset gives a wrong result and no crash.
    """
    rows, width = values.shape
    stride = WRAP // (rows * 3 // 4) // 16 * 16 + 16
    store = values.new_empty(WRAP + rows * stride)
    return store[WRAP:].view(rows, stride)[:, :width].copy_(values)


class TestLargeOffsets(TestCase):
    def tearDown(self):
        super().tearDown()
        gc.collect()
        torch.cuda.empty_cache()

    @parametrize("q_length", [128, 3])
    def test_captured_table(self, device, q_length):
        qkv = make_qkv(device, 1, 1, q_length, kv_length=128, dtype=torch.half)
        table = spread_rows(
            torch.randint(0, 4, (128, 128), dtype=torch.int8, device=device)
        )

        def biased(score, b, h, i, j):
            return score + table[j, i]

        with kernels_of(device):
            out = torch.compile(flex_attention)(*qkv, biased)
            assert_near_with_grads(out, dense_attention(*qkv, score_mod=biased), qkv)

    @parametrize("q_length,dynamic", [(128, False), (128, True), (3, False)])
    def test_queries_keys_and_values(self, device, q_length, dynamic):
        rows = spread_rows(torch.randn(128, 48, dtype=torch.half, device=device))
        q, k, v = rows[None, None].split(16, -1)
        if q_length == 3:  # as the heads of a group
            q = q.unflatten(2, (8, 16))[:, 0, :, :3]
        qkv = [x.detach().requires_grad_() for x in (q, k, v)]
        with kernels_of(device):
            out = torch.compile(flex_attention, dynamic=dynamic)(*qkv, enable_gqa=True)
            assert_near_with_grads(out, dense_attention(*qkv), qkv)


instantiate_device_type_tests(TestLargeOffsets, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
