# Owner(s): ["module: flex attention"]

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import (
    AuxRequest,
    create_block_mask,
    flex_attention,
)
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    allow_cpu_gradients,
    assert_near,
    dense_attention,
    dense_attention_with_lse,
    make_qkv,
)
from torch.testing._internal.common_utils import parametrize
from torch.utils.checkpoint import checkpoint


LENGTH = 12


def causal(b, h, i, j):
    return i >= j


def inputs(device, **sizes):
    return make_qkv(device, length=LENGTH, dtype=torch.double, **sizes)


def mask_of(mask_mod, device):
    return create_block_mask(mask_mod, None, None, LENGTH, LENGTH, device)


def derivatives(loss, leaves, order):
    """The gradients of the loss, then of their squared norm, and so on."""
    for _ in range(order):
        grads = torch.autograd.grad(loss, leaves, create_graph=True)
        loss = sum(grad.square().sum() for grad in grads)
        yield from grads


@allow_cpu_gradients()
class TestSecondDerivative(TestCase):
    def check(self, out, expected, leaves, order=2):
        pairs = zip(
            derivatives(out.sin().sum(), leaves, order),
            derivatives(expected.sin().sum(), leaves, order),
        )
        for i, pair in enumerate(pairs):
            assert_near(*pair, f"order {i // len(leaves) + 1}, input {i % len(leaves)}")

    @parametrize("through", ["grad", "backward"])
    def test_gradient_penalty_with_a_residual(self, device, through):
        x = inputs(device)[0]

        def penalty(attend):
            loss = (x + attend(x, x, x)).square().sum()
            return torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()

        if through == "grad":
            (x.grad,) = torch.autograd.grad(penalty(flex_attention), x)
        else:
            penalty(flex_attention).backward()
        assert_near(x.grad, *torch.autograd.grad(penalty(dense_attention), x))

    def test_three_orders_with_learned_captures(self, device):
        qkv = inputs(device, heads=4, kv_heads=2)
        shapes = [(4,), (2, LENGTH, LENGTH), (2 * LENGTH,)]
        tables = [qkv[0].new_empty(s).normal_().requires_grad_() for s in shapes]
        cap, bias, relative = tables

        def score_mod(score, b, h, i, j):
            return cap[h] * score.tanh() + bias[b, i, j] * relative[i - j + LENGTH]

        out = flex_attention(*qkv, score_mod, mask_of(causal, device), enable_gqa=True)
        expected = dense_attention(*qkv, causal, score_mod)
        self.check(out, expected, [*qkv, *tables], order=3)

    @parametrize("learned", ["query", "key", "value", "table"])
    def test_one_input_and_shared_keys(self, device, learned):
        query, key, value = (x.detach() for x in inputs(device))
        key, value, table = key[:1], value[:1], query.new_empty(2).normal_()
        leaf = {"query": query, "key": key, "value": value, "table": table}[learned]
        leaf.requires_grad_()

        def score_mod(score, b, h, i, j):
            return score * table[h]

        sizes = query.size(0), None, query.size(2), key.size(2)
        mask = create_block_mask(causal, *sizes, device)
        out = flex_attention(query, key, value, score_mod, mask)
        self.check(out, dense_attention(query, key, value, causal, score_mod), [leaf])

    @parametrize("hidden_by", ["mask_mod", "score_mod"])
    def test_logsumexp_and_rows_that_see_nothing(self, device, hidden_by):
        qkv = inputs(device)

        def earlier(b, h, i, j):
            return i > j

        def scaled(score, b, h, i, j):
            return score * (i - j).double().abs().sqrt()

        def score_mod(score, b, h, i, j):
            if hidden_by == "mask_mod":  # NaN where it is hidden
                return score * (i - j).double().sqrt()
            return scaled(score, b, h, i, j) + torch.where(i > j, 0, -torch.inf)

        mask = mask_of(earlier, device) if hidden_by == "mask_mod" else None
        out, aux = flex_attention(
            *qkv, score_mod, mask, return_aux=AuxRequest(lse=True)
        )
        expected, lse = dense_attention_with_lse(*qkv, earlier, scaled)
        self.check(
            out + aux.lse.sigmoid()[..., None], expected + lse.sigmoid()[..., None], qkv
        )

    def test_under_checkpoint(self, device):
        qkv = inputs(device)
        out = checkpoint(flex_attention, *qkv, use_reentrant=False)
        self.check(out, dense_attention(*qkv), qkv)

    def test_first_derivative_does_not_depend_on_create_graph(self, device):
        qkv = make_qkv(device, length=LENGTH, dtype=torch.bfloat16)
        loss = flex_attention(*qkv).square().sum()
        grads = torch.autograd.grad(loss, qkv, create_graph=True)
        self.assertEqual(grads, torch.autograd.grad(loss, qkv), atol=0, rtol=0)

    def test_compiled_call_refuses(self, device):
        qkv = inputs(device)
        out = torch.compile(flex_attention, backend="aot_eager")(*qkv)
        with self.assertRaisesRegex(RuntimeError, "double backward|create_graph"):
            list(derivatives((qkv[0] + out).sin().sum(), qkv, 2))


instantiate_device_type_tests(TestSecondDerivative, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
