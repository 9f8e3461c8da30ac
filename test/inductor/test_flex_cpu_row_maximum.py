# Owner(s): ["module: flex attention"]


import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing._internal.common_flex_attention import (
    assert_near,
    dense_attention,
    make_qkv,
)


class TestRowMaximum(TestCase):
    def test_nan_and_very_negative_scores(self):
        qkv = make_qkv("cpu", batch=1, length=1, kv_length=512, requires_grad=False)
        shift = torch.tensor([-200.0, torch.nan])

        def score_mod(score, b, h, i, j):
            return torch.where(j < 100, score + shift[h], -torch.inf)

        block_mask = create_block_mask(lambda b, h, i, j: j >= 0, 1, 1, 1, 512, "cpu")
        out = torch.compile(flex_attention)(*qkv, score_mod, block_mask)
        assert_near(out[:, 0], dense_attention(*qkv, score_mod=score_mod)[:, 0])
        self.assertTrue(out[:, 1].isnan().all())


if __name__ == "__main__":
    run_tests()
