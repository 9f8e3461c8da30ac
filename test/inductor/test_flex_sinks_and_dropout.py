# Owner(s): ["module: flex attention"]

import contextlib
from functools import partial

import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import (
    AuxRequest,
    create_block_mask,
    flex_attention,
)
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    assert_near,
    assert_near_with_grads,
    dense_attention_with_lse,
    make_qkv,
)
from torch.testing._internal.common_flex_triton import kernels_of
from torch.testing._internal.common_utils import parametrize
from torch.utils.checkpoint import checkpoint


def late_window(b, h, i, j):
    """The first rows see nothing."""
    return (i - 3 >= j) & (i - j < 140)


class TestSinksAndDropout(TestCase):
    def check(self, device, run, context=contextlib.nullcontext, length=150, **extras):
        from torch.testing._internal.common_flex_extras import dense_with_extras

        qkv = make_qkv(device, 2, 2, length, kv_heads=1, dtype=torch.half)
        slope = torch.rand(2, device=device, requires_grad=True)
        mask = create_block_mask(late_window, None, None, length, length, device)

        def score_mod(score, b, h, i, j):
            return score + slope[h] * (j - i) / 50

        def attend(*qkv):
            out, aux = flex_attention(
                *(*qkv, score_mod, mask),
                enable_gqa=True,
                return_aux=AuxRequest(lse=True),
                **extras,
            )
            return out, aux.lse.clamp(min=-10)

        torch.manual_seed(1)
        out, lse = dense_with_extras(*qkv, late_window, score_mod, **extras)
        leaves = [*qkv, slope, *(x for x in extras.values() if torch.is_tensor(x))]
        torch.manual_seed(1)
        with context():
            assert_near_with_grads(run(attend)(*qkv), (out, lse.clamp(min=-10)), leaves)

    def extras(self, device, which="both"):
        sinks = torch.tensor([2.0, -1.0], device=device, requires_grad=True)
        both = {"sinks": sinks, "dropout_p": 0.3}
        return both if which == "both" else {which: both[which]}

    @parametrize("which", ["sinks", "dropout_p", "both"])
    def test_eager(self, device, which):
        self.check(device, lambda f: f, **self.extras(device, which))

    @parametrize("length", [150, 20])
    def test_triton_kernels(self, device, length):
        run = partial(torch.compile, fullgraph=True, dynamic=length > 128)
        self.check(
            device, run, partial(kernels_of, device), length, **self.extras(device)
        )

    @parametrize("compiled", [False, True])
    def test_checkpointed(self, device, compiled):
        from torch.testing._internal.common_flex_extras import dense_with_extras

        qkv, extras = make_qkv(device, 2, 2, 150), self.extras(device)

        def attend(*qkv):
            return checkpoint(flex_attention, *qkv, use_reentrant=False, **extras)

        if compiled:
            attend = torch.compile(attend, backend="aot_eager", fullgraph=True)
        torch.manual_seed(1)
        expected, _ = dense_with_extras(*qkv, None, None, **extras)
        torch.manual_seed(1)
        assert_near_with_grads(attend(*qkv), expected, [*qkv, extras["sinks"]])

    def test_eager_calls_in_a_row(self, device):
        """They share the graphs that an uncompiled call makes."""
        sinks = self.extras(device, "sinks")
        for extras in ({}, sinks, *({"dropout_p": p} for p in (0.1, 0.2, 0.3))):
            self.check(device, lambda f: f, **extras)
        self.check(device, lambda f: f, **sinks, dropout_p=0.3)

    def test_calls_in_one_graph_drop_other_pairs(self, device):
        @torch.compile(backend="aot_eager", fullgraph=True)
        def twice(*qkv):
            return [flex_attention(*qkv, dropout_p=0.5) for _ in range(2)]

        self.assertNotEqual(*twice(*make_qkv(device, 1, 2, 32)))

    def test_compiled_inference(self, device):
        qkv = make_qkv(device, 1, 2, 130, requires_grad=False)
        sinks = torch.tensor([3.0, -torch.inf], device=device, dtype=torch.bfloat16)
        with torch.no_grad():
            out = torch.compile(flex_attention)(*qkv, sinks=sinks)
        plain, lse = dense_attention_with_lse(*qkv)
        assert_near(out, plain * (lse - sinks[:, None]).sigmoid()[..., None])

    def test_exported(self, device):
        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.sinks = torch.nn.Parameter(torch.randn(2, device=device))

            def forward(self, q, k, v):
                return flex_attention(q, k, v, sinks=self.sinks, dropout_p=0.5)

        model, qkv = Model(), make_qkv(device, 1, 2, 32)
        exported = torch.export.export(model, qkv).module()
        results = []
        for run, seed in [(model, 0), (exported, 0), (exported, 1)]:
            torch.manual_seed(seed)
            results.append(run(*qkv))
        self.assertEqual(results[1], results[0])
        self.assertNotEqual(results[2], results[0])

    def test_second_derivative(self, device):
        from torch.testing._internal.common_flex_extras import dense_with_extras

        qkv, extras = make_qkv(device, 1, 2, 16), self.extras(device)
        leaves = [*qkv, extras["sinks"]]

        def penalty_gradients(attend):
            torch.manual_seed(1)
            loss = attend(*qkv, **extras)[0].square().sum()
            first = torch.autograd.grad(loss, leaves, create_graph=True)
            return torch.autograd.grad(sum(x.square().sum() for x in first), leaves)

        for pair in zip(*map(penalty_gradients, (flex_attention, dense_with_extras))):
            assert_near(*pair)

    def test_statistics(self, device):
        """With equal scores and one-hot values, the output is the pattern."""
        length, p = 512, 0.25
        q = torch.zeros(3, 4, length, 16, device=device)
        v = torch.eye(length, device=device).expand(3, 4, -1, -1)
        draws = [flex_attention(q, q, v, dropout_p=p) * length for _ in range(2)]
        kept = torch.stack(draws)
        self.assertEqual(kept.unique(), kept.new_tensor([0, 1 / (1 - p)]))
        z = ((kept != 0).double() - (1 - p)) / (p * (1 - p)) ** 0.5

        def assert_standard(sums):
            """These should be independent, with a mean of 0 and a variance of 1."""
            self.assertLess(sums.mean().abs(), 5 / sums.numel() ** 0.5)
            self.assertLess((sums.square().mean() - 1).abs(), 8 / sums.numel() ** 0.5)

        rows = z[..., ::2, :] * z[..., 1::2, :]
        neighbours = [z.narrow(dim, 0, 1) * z.narrow(dim, 1, 1) for dim in range(3)]
        corners = rows[..., ::2] * rows[..., 1::2]
        mirrored = (z * z.mT)[..., :256, 256:]
        for x in (z, rows, z[..., ::2] * z[..., 1::2], corners, mirrored, *neighbours):
            for dim in (-1, -2):
                assert_standard(x.sum(dim) / x.size(dim) ** 0.5)

    def test_all_or_nothing_is_dropped(self, device):
        qkv = make_qkv(device, 1, 2, 32)
        self.assertEqual(flex_attention(*qkv, dropout_p=1.0).abs().max(), 0)
        state = torch.get_rng_state()
        self.assertEqual(flex_attention(*qkv, dropout_p=0.0), flex_attention(*qkv))
        self.assertEqual(torch.get_rng_state(), state)

    def test_bad_arguments(self, device):
        qkv = make_qkv(device, 1, 2, 32)
        for reason, extras in [
            ("between 0 and 1", {"dropout_p": 1.5}),
            ("each of the 2 query heads", {"sinks": torch.zeros(2, 1, device=device)}),
            ("floating-point", {"sinks": torch.tensor([1, 2], device=device)}),
            ("Move it there", {"sinks": torch.zeros(2, device="meta")}),
        ]:
            with self.assertRaisesRegex((TypeError, ValueError), reason):
                flex_attention(*qkv, **extras)


class TestOnDevice(TestCase):
    def test_a_cuda_graph_draws_anew(self, device):
        qkv = make_qkv(device, 1, 2, 256, dtype=torch.half, requires_grad=False)
        attend = partial(torch.compile(flex_attention), *qkv, dropout_p=0.5)
        attend()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = attend()
        graph.replay()
        first = out.clone()
        graph.replay()
        self.assertNotEqual(out, first)


instantiate_device_type_tests(TestSinksAndDropout, globals(), only_for=("cpu", "cuda"))
instantiate_device_type_tests(TestOnDevice, globals(), only_for=("cuda",))

if __name__ == "__main__":
    run_tests()
