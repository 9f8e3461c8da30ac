# Owner(s): ["module: flex attention"]

import torch
from torch._inductor.test_case import run_tests, TestCase
from torch._inductor.utils import run_and_get_code
from torch.nn.attention.flex_attention import (
    AuxRequest,
    create_block_mask,
    flex_attention,
)
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    assert_near,
    assert_near_with_grads,
    dense_attention,
    dense_attention_with_lse,
    document_ids,
    make_qkv,
)
from torch.testing._internal.common_utils import parametrize


def compiled(function, backend, **options):
    if backend is None:
        return function
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def earlier_in_document(ids):
    """Leaves the first row of each document fully masked."""
    return lambda b, h, i, j: (i > j) & (ids[b, i] == ids[b, j])


class TestFlexGradients(TestCase):
    @parametrize("backend", [None, "aot_eager", "inductor"])
    def test_out_logsumexp_and_every_gradient(self, device, backend):
        qkv = make_qkv(device, heads=4, kv_heads=2, length=200, value_dim=32)
        slopes = torch.randn(4, device=device, requires_grad=True)
        mask_mod = earlier_in_document(document_ids(device, 70, 128, length=200))
        block_mask = create_block_mask(mask_mod, 2, None, 200, 200, device=device)

        def biased(slopes):
            # An intermediate does not require grad any more once the backward is compiled.
            gentle = slopes / 50
            return lambda s, b, h, i, j: 3 * torch.tanh(s / 3) + gentle[h] * (i - j)

        def attend(q, k, v, slopes):
            out, aux = flex_attention(
                q,
                k,
                v,
                biased(slopes),
                block_mask,
                enable_gqa=True,
                return_aux=AuxRequest(lse=True),
            )
            return out, aux.lse

        assert_near_with_grads(
            compiled(attend, backend)(*qkv, slopes),
            dense_attention_with_lse(*qkv, mask_mod, biased(slopes)),
            (*qkv, slopes),
        )

    def test_dynamic_lengths_of_one_projection_in_bfloat16(self, device):
        def heads(x):
            return x.unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4).unbind()

        def causal(b, h, i, j):
            return i >= j

        def attend(x, block_mask):
            return flex_attention(*heads(x), block_mask=block_mask)

        attend = compiled(attend, "inductor", dynamic=True)
        for stance, length in (("default", 300), ("fail_on_recompile", 450)):
            x = torch.randn(2, length, 96, device=device).bfloat16().requires_grad_()
            block_mask = create_block_mask(causal, None, None, length, length, device)
            with torch.compiler.set_stance(stance):
                out = attend(x, block_mask)
            assert_near_with_grads(out, dense_attention(*heads(x), causal), [x])


class TestFlexLoweringOnCpu(TestCase):
    def test_gradient_for_a_captured_tensor_alone(self):
        qkv = make_qkv("cpu", length=32, dtype=torch.float64, requires_grad=False)
        bias = torch.randn(32, 32, dtype=torch.float64, requires_grad=True)

        def score_mod(score, b, h, i, j):
            return score + bias[i, j]

        out = compiled(flex_attention, "inductor")(*qkv, score_mod)
        assert_near_with_grads(out, dense_attention(*qkv, None, score_mod), [bias])

    def test_casts_in_the_mods(self):
        # In bfloat16, the decomposition of tanh adds casts of its own.
        qkv = make_qkv("cpu", length=32, dtype=torch.bfloat16)

        def score_mod(score, b, h, i, j):
            return 5 * torch.tanh(score / 5) + (i - j).float() / 64

        def mask_mod(b, h, i, j):
            return (i >= j).int() + (j < 4).int() > 0

        block_mask = create_block_mask(mask_mod, None, None, 32, 32, "cpu")
        out = compiled(flex_attention, "inductor")(*qkv, score_mod, block_mask)
        assert_near_with_grads(out, dense_attention(*qkv, mask_mod, score_mod), qkv)

    def test_inference_keeps_the_block_sparse_template(self):
        qkv = make_qkv("cpu")
        with torch.no_grad():
            out, (code,) = run_and_get_code(compiled(flex_attention, "inductor"), *qkv)
        self.assertIn("kv_indices", code)
        assert_near(out, dense_attention(*qkv))


instantiate_device_type_tests(TestFlexGradients, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
