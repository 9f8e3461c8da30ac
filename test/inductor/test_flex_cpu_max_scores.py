# Owner(s): ["module: flex attention"]

import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import (
    AuxRequest,
    create_block_mask,
    flex_attention,
)
from torch.testing._internal.common_flex_attention import (
    assert_near,
    make_qkv,
)


class TestCpuMaxScores(TestCase):
    def test_eager_and_compiled(self):
        q, k, v = make_qkv("cpu", 1, 2, 40, requires_grad=False)
        mask = create_block_mask(lambda b, h, i, j: i > j, None, None, 40, 40, "cpu")
        hidden = torch.ones(40, 40, dtype=torch.bool).triu()
        expected = (
            (q.double() @ k.double().mT / 4).masked_fill(hidden, -torch.inf).amax(-1)
        )
        for attend in (flex_attention, torch.compile(flex_attention)):
            _, aux = attend(q, k, v, None, mask, return_aux=AuxRequest(max_scores=True))
            assert_near(aux.max_scores, expected)


if __name__ == "__main__":
    run_tests()
