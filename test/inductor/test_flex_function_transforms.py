# Owner(s): ["module: flex attention"]

import torch
from torch._dynamo.testing import AotEagerAndRecordGraphs
from torch._inductor.test_case import run_tests, TestCase
from torch.func import grad, jvp, vmap
from torch.nn.attention.flex_attention import (
    create_block_mask,
    flex_attention,
)
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    assert_near,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.common_flex_triton import kernels_of
from torch.testing._internal.common_utils import parametrize
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode


def window(b, h, i, j):
    return (i > j) & (i - j < 20 + 100 * b)


class Model:
    """``fused`` and ``dense`` are the same function of a query, a key, a value and a bias."""

    def __init__(self, device, length=40, dtype=torch.float):
        self.qkv = make_qkv(
            device, 2, 2, length, kv_heads=1, dtype=dtype, requires_grad=False
        )
        self.bias = torch.randn(2, length, device=device)
        self.mask = create_block_mask(window, 2, None, length, length, device)

    def fused(self, q, k, v, bias):
        def score_mod(score, b, h, i, j):
            return score + bias[b, j]

        return flex_attention(q, k, v, score_mod, self.mask, enable_gqa=True)

    def dense(self, q, k, v, bias):
        return dense_attention(q, k, v, window, lambda s, b, h, i, j: s + bias[b, j])


def gradients(attend, argnums=(0, 1, 2, 3)):
    return grad(lambda *args: attend(*args).float().square().sum(), argnums)


def stacked(x):
    return torch.stack([x, x.flip(-1), 0.5 * x])


TRANSFORMS = {
    "grad": lambda f, *args: gradients(f)(*args),
    "vmap": lambda f, q, k, v, bias: vmap(f, (1, None, 0, None))(
        stacked(q).transpose(0, 1), k, stacked(v), bias
    ),
    "vmap_of_grad": lambda f, q, *rest: vmap(
        gradients(f, (0, 1, 2)), (0, None, None, None)
    )(stacked(q), *rest),
    "each_samples_bias_gradient": lambda f, q, *rest: vmap(
        gradients(f), (0, None, None, None)
    )(stacked(q), *rest),
    "grad_of_vmap": lambda f, q, k, v, bias: gradients(vmap(f, (None, None, None, 0)))(
        q, k, v, stacked(bias)
    ),
    "jvp": lambda f, *args: jvp(f, args, tuple(x.flip(-1) for x in args)),
    "jvp_of_grad": lambda f, *args: jvp(
        gradients(f), args, tuple(x.flip(-1) for x in args)
    ),
}


class TestFunctionTransforms(TestCase):
    def check(self, model, transform, run):
        args = *model.qkv, model.bias
        actual = run(lambda *args: TRANSFORMS[transform](model.fused, *args))(*args)
        expected = TRANSFORMS[transform](model.dense, *args)
        for pair in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
            assert_near(*pair, dtype=args[0].dtype)

    @parametrize("transform", TRANSFORMS)
    def test_eager(self, device, transform):
        self.check(Model(device), transform, lambda f: f)

    @parametrize("transform", list(TRANSFORMS)[:5])
    def test_compiled_graphs_have_the_fused_operator(self, device, transform):
        backend = AotEagerAndRecordGraphs()
        self.check(
            Model(device), transform, torch.compile(backend=backend, fullgraph=True)
        )
        code = backend.fw_graphs[0].code
        self.assertIn("higher_order.flex_attention(", code)
        self.assertEqual("flex_attention_backward(" in code, transform != "vmap")

    def test_autocast_inside_a_compiled_grad(self, device):
        q, k, v = Model(device).qkv

        def loss(q):
            with torch.autocast(torch.device(device).type, torch.bfloat16):
                return flex_attention(q, k, v, enable_gqa=True).float().square().sum()

        actual = torch.compile(grad(loss), backend="aot_eager", fullgraph=True)(q)
        expected = grad(lambda q: dense_attention(q, k, v).square().sum())(q)
        assert_near(actual, expected, dtype=torch.bfloat16)

    def test_in_the_kernels(self, device):
        with kernels_of(device):
            model = Model(device, 130, torch.half)
            self.check(model, "vmap_of_grad", torch.compile(fullgraph=True))

    def test_flops_are_counted(self, device):
        with FlopCounterMode(display=False) as counter:
            flex_attention(*make_qkv(device, 1, 2, 32, value_dim=48)).sum().backward()
        self.assertEqual(counter.get_total_flops(), 3 * 2 * 2 * 32 * 32 * (16 + 48))


instantiate_device_type_tests(
    TestFunctionTransforms, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
