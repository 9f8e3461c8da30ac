# Owner(s): ["module: flex attention"]

import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import (
    flex_attention,
)
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    assert_near_with_grads,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.common_flex_triton import kernels_of


class TestUnbackedLengths(TestCase):
    @torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
    def test_attention_over_the_kept_tokens(self, device):
        def on_kept_tokens(attend, keep, *qkv):
            kept = keep.nonzero()[:, 0]
            torch._check(kept.size(0) > 1)
            return attend(*(x.index_select(2, kept) for x in qkv))

        qkv = make_qkv(device, 1, 2, 200, dtype=torch.half)
        keep = torch.rand(200, device=device) < 0.75
        with kernels_of(device):
            out = torch.compile(on_kept_tokens, fullgraph=True)(
                flex_attention, keep, *qkv
            )
            assert_near_with_grads(
                out, on_kept_tokens(dense_attention, keep, *qkv), qkv
            )


instantiate_device_type_tests(TestUnbackedLengths, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
