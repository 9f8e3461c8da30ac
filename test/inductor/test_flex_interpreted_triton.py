# Owner(s): ["module: flex attention"]

import torch
from torch._inductor.test_case import run_tests, TestCase
from torch._inductor.utils import run_and_get_code
from torch.nn.attention.flex_attention import flex_attention
from torch.testing._internal.common_flex_attention import (
    assert_near,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.common_flex_triton import interpreted_triton


class TestInterpretedTriton(TestCase):
    def test_runs_the_template_and_leaves_triton_as_it_was(self):
        import triton.language as tl

        before = dict(vars(tl.core)), dict(vars(tl.tensor))
        qkv = make_qkv("cpu", batch=1, length=128, requires_grad=False)
        with interpreted_triton():
            out, (code,) = run_and_get_code(torch.compile(flex_attention), *qkv)
        self.assertIn("def forward_inner", code)
        assert_near(out, dense_attention(*qkv))
        for names, owner in zip(before, (tl.core, tl.tensor)):
            changed = [k for k, v in names.items() if vars(owner)[k] is not v]
            self.assertEqual(changed, [])


if __name__ == "__main__":
    run_tests()
