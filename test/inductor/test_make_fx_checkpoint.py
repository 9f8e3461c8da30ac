# Owner(s): ["module: fx"]

from functools import partial

import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx.traceback import annotate
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    allow_cpu_gradients,
    assert_near,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.common_traced_graphs import (
    calls,
    peak_bytes,
    run,
    trace,
    with_gradients,
)
from torch.testing._internal.common_utils import parametrize, run_tests, TestCase
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts


aten = torch.ops.aten
FLEX = torch.ops.higher_order.flex_attention


def checkpointed(function, saved=None):
    if saved is None:
        return partial(checkpoint, function, use_reentrant=False)
    contexts = partial(create_selective_checkpoint_contexts, saved)
    return partial(checkpoint, function, use_reentrant=False, context_fn=contexts)


def block(x, w):
    return (x @ w).tanh().sin().exp().sigmoid()


def causal(b, h, q, kv):
    return q >= kv


class TestMakeFxCheckpoint(TestCase):
    def _inputs(self, device):
        shapes = (64, 4), (4, 4)
        return [torch.randn(s, device=device, requires_grad=True) for s in shapes]

    def test_a_policy_takes_effect(self, device):
        inputs = self._inputs(device)
        for saved, matmuls in (([aten.mm.default], 3), ([], 4)):
            gm = trace(with_gradients(checkpointed(block, saved)), *inputs)
            self.assertEqual(len(calls(gm, aten.tanh)), 2)
            self.assertEqual(len(calls(gm, aten.mm)), matmuls)
            self.assertEqual(run(gm, *inputs), with_gradients(block)(*inputs))

    def test_peak_memory_falls(self, device):
        def peak(layer):
            def model(x, w):
                for _ in range(8):
                    x = layer(x, w)
                return x

            inputs = self._inputs(device)
            return peak_bytes(trace(with_gradients(model), *inputs), *inputs)

        selective = peak(checkpointed(block, [aten.mm.default]))
        self.assertLess(peak(checkpointed(block)), selective)
        self.assertLess(selective, peak(block))

    @parametrize("save", [False, True])
    @allow_cpu_gradients()
    def test_a_policy_saves_or_recomputes_attention(self, device, save):
        mask = create_block_mask(causal, None, None, 32, 32, device=device)

        def layer(attention, q, k, v):
            return attention(q.tanh(), k, v).sin()

        flex = partial(layer, partial(flex_attention, block_mask=mask))
        dense = partial(layer, partial(dense_attention, mask_mod=causal))
        inputs = make_qkv(device, length=32)
        gm = trace(with_gradients(checkpointed(flex, [FLEX] if save else [])), *inputs)
        self.assertEqual(len(calls(gm, aten.tanh)), 2)
        self.assertEqual(len(calls(gm, FLEX)), 1 if save else 2)
        for pair in zip(run(gm, *inputs), with_gradients(dense)(*inputs), strict=True):
            assert_near(*pair)

    @parametrize("kind", ["full", "selective", "saves_random", "nested", "reentrant"])
    def test_recomputation_sees_the_same_random_numbers(self, device, kind):
        def noisy(x):
            return (
                F.dropout(x * torch.rand_like(x).add_(1), 0.5)
                * x.new_empty(64).normal_()
            )

        forward = {
            "full": checkpointed(noisy),
            "selective": checkpointed(noisy, []),
            "saves_random": checkpointed(noisy, [aten.rand_like.default]),
            "nested": checkpointed(lambda x: checkpointed(noisy, [])(x * x)),
            "reentrant": partial(checkpoint, noisy, use_reentrant=True),
        }[kind]

        def step(x):
            x = x.detach().requires_grad_()
            out = forward(x)
            out.sum().backward()
            return out, x.grad

        x = torch.ones(64, device=device)
        gm = trace(step, x)
        out, grad = run(gm, x)
        self.assertEqual(grad, out * (2 if kind == "nested" else 1))
        self.assertNotEqual(run(gm, x)[0], out)

    def test_numbers_drawn_in_place_are_copied_once(self, device):
        def noisy(x, w):
            return (x @ w) * x.new_empty(64, 4).normal_()

        gm = trace(with_gradients(checkpointed(noisy)), *self._inputs(device))
        self.assertEqual(len(calls(gm, aten.normal_)), 1)
        self.assertEqual(len(calls(gm, aten.clone)), 1)

    @parametrize(
        "saved",
        [None, []],
        name_fn=lambda saved: "full" if saved is None else "selective",
    )
    def test_sizes_may_depend_on_data(self, device, saved):
        def routed(x, keep):
            repeated = x[:1].expand(keep.sum().item(), -1)
            return repeated.sin().sum(0) + x[keep].cos().sum(0)

        x = self._inputs(device)[0]
        gm = trace(with_gradients(checkpointed(routed, saved)), x, x[:, 0] > 0)
        self.assertEqual(len(calls(gm, aten._local_scalar_dense)), 1)
        keep = x[:, 1] > 1
        self.assertEqual(run(gm, x, keep), with_gradients(routed)(x, keep))

    def test_fused_attention_without_dropout_is_recomputed(self, device):
        layer = lambda q, k, v: F.scaled_dot_product_attention(q, k, v).sin()
        gm = trace(with_gradients(checkpointed(layer)), *make_qkv(device, length=32))
        names = [str(node.target) for node in gm.graph.nodes]
        forwards = [n for n in names if "scaled_dot" in n and "backward" not in n]
        self.assertEqual(len(forwards), 2)

    def test_recomputation_keeps_annotations_from_around_the_checkpoint(self, device):
        def forward(x, w):
            with annotate({"stage": 3}):
                return checkpointed(block)(x, w)

        gm = trace(with_gradients(forward), *self._inputs(device))
        annotations = [n.meta.get("custom") for n in calls(gm, aten.tanh, aten.cos)]
        self.assertEqual(annotations, [{"stage": 3}, {"stage": 3}, None])

    def test_torch_compile_still_leaves_the_policy_to_its_partitioner(self, device):
        graphs = []
        backend = aot_autograd(
            fw_compiler=lambda gm, _: graphs.append(gm) or gm,
            partition_fn=min_cut_rematerialization_partition,
        )
        forward = checkpointed(block, [aten.tanh.default])
        compiled = torch.compile(
            lambda x, w: forward(x, w), backend=backend, fullgraph=True
        )
        inputs = self._inputs(device)
        self.assertEqual(
            with_gradients(compiled)(*inputs), with_gradients(block)(*inputs)
        )
        self.assertEqual([len(calls(gm, aten.tanh)) for gm in graphs], [1, 0])
        self.assertEqual([len(calls(gm, aten.sin)) for gm in graphs], [1, 1])


instantiate_device_type_tests(TestMakeFxCheckpoint, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
