# Owner(s): ["module: flex attention"]

import itertools

import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing._internal.common_flex_attention import (
    assert_near,
    dense_attention,
    make_qkv,
)


def causal(b, h, i, j):
    return i >= j


def run(attend, batch, q_length, kv_length):
    qkv = make_qkv("cpu", batch, 1, q_length, kv_length=kv_length, requires_grad=False)
    block_mask = create_block_mask(causal, batch, None, q_length, kv_length, "cpu", 16)
    assert_near(attend(*qkv, block_mask=block_mask), dense_attention(*qkv, causal))


class TestRecompileLimit(TestCase):
    def test_mixed_batches_and_lengths(self):
        attend = torch.compile(flex_attention, fullgraph=True, backend="eager")
        for sizes in itertools.product((1, 2), (1, 9, 40), (10, 50)):
            run(attend, *sizes)

    @torch._dynamo.config.patch(recompile_limit=2)
    def test_limit_still_holds_for_one_pattern(self):
        attend = torch.compile(
            flex_attention, fullgraph=True, backend="eager", dynamic=False
        )
        for length in (5, 20, 21):
            run(attend, 1, length, length)
        with self.assertRaises(torch._dynamo.exc.FailOnRecompileLimitHit):
            run(attend, 1, 22, 22)


if __name__ == "__main__":
    run_tests()
