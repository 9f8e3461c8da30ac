# Owner(s): ["module: fx"]

from functools import partial
from unittest import mock

import torch
from torch._functorch._aot_autograd.utils import copy_fwd_metadata_to_bw_nodes
from torch._guards import tracing, TracingContext
from torch.fx.passes.regional_inductor import regional_inductor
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
    region,
    regions_without_codegen,
    run,
    trace,
    with_gradients,
)
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    TestCase,
)
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts


FORWARD = torch.ops.higher_order.flex_attention
BACKWARD = torch.ops.higher_order.flex_attention_backward
LENGTH = 32


def causal(b, h, q, kv):
    return q >= kv


def flex(device, mask_mod=causal, **kwargs):
    mask = create_block_mask(mask_mod, None, None, LENGTH, LENGTH, device=device)
    return partial(flex_attention, block_mask=mask, **kwargs)


def annotated(function, **configs):
    def wrapper(*args, **kwargs):
        with region(**configs):
            return function(*args, **kwargs)

    return wrapper


def assert_all_near(actual, expected):
    for pair in zip(actual, expected, strict=True):
        assert_near(*pair)


dense = partial(dense_attention, mask_mod=causal)


@allow_cpu_gradients()
class TestFlexRegions(TestCase):
    def setUp(self):
        super().setUp()
        self.inputs = make_qkv("cpu", batch=1, length=LENGTH)

    def _compile(self, gm, reference):
        """Returns the compiled regions, and checks the step against dense attention."""
        mode = calls(gm, FORWARD)[0].args[0].meta["val"].fake_mode
        with regions_without_codegen() as regions, tracing(TracingContext(mode)):
            gm = regional_inductor(gm)
        self.assertEqual(len(calls(gm, FORWARD)), len(calls(gm, BACKWARD)))
        assert_all_near(run(gm, *self.inputs), with_gradients(reference)(*self.inputs))
        return regions

    def _counts(self, regions):
        return [
            sum(len(calls(r.gm, op)) for r in regions) for op in (FORWARD, BACKWARD)
        ]

    def test_backward_gets_the_annotation_of_its_own_forward(self):
        def model(first, second, third, q, k, v):
            q = first(q, k, v)
            one_head = second(q, k, v).sum(1, keepdim=True)
            return third(one_head, one_head.sin(), one_head.cos())

        attend = flex("cpu")
        layers = [annotated(attend, max_fusion_size=size) for size in (3, 5)]
        gm = trace(with_gradients(partial(model, *layers, attend)), *self.inputs)
        for node in calls(gm, BACKWARD):
            node.meta["seq_nr"] = calls(gm, FORWARD)[-1].meta["seq_nr"]
        regions = self._compile(gm, partial(model, dense, dense, dense))
        self.assertEqual([r.max_fusion_size for r in regions], [3, 5, 5, 3])
        left = calls(gm, FORWARD, BACKWARD)
        self.assertEqual([node.args[0].meta["val"].size(1) for node in left], [1, 1])

    def test_marking_the_forward_node_alone_is_enough(self):
        def through_views(tensor):
            return tensor.unsqueeze(0).detach().unbind()[0]

        def forward(*inputs):
            with torch.autograd.graph.saved_tensors_hooks(through_views, torch.clone):
                return attend(*inputs)

        attend = flex("cpu")
        gm = trace(with_gradients(forward), *self.inputs)
        calls(gm, FORWARD)[0].meta["custom"] = {"compile_with_inductor": {}}
        self.assertEqual(self._counts(self._compile(gm, dense)), [1, 1])
        self.assertEqual(list(gm.children()), [])

    def test_joint_graph_of_aot_autograd_is_paired_too(self):
        gm = trace(with_gradients(annotated(flex("cpu"))), *self.inputs)
        (backward,) = calls(gm, BACKWARD)
        backward.meta["seq_nr"] = -2
        copy_fwd_metadata_to_bw_nodes(gm)
        subgraphs = [n for n in backward.all_input_nodes if "graph" in str(n.target)]
        self.assertEqual(len(subgraphs), 3)
        for node in (backward, *backward.users, *subgraphs):
            self.assertIn("compile_with_inductor", node.meta["custom"])

    @parametrize("policy", ["none", "recompute", "save"])
    def test_identical_layers_compile_attention_once_each_way(self, policy):
        def layer(attend, q, k, v):
            return attend(q.tanh(), k, v).sin()

        def model(layer, q, k, v):
            for _ in range(3):
                q = layer(q, k, v)
            return q

        block = partial(layer, annotated(flex("cpu")))
        if policy != "none":
            saved = [FORWARD] if policy == "save" else []
            contexts = partial(create_selective_checkpoint_contexts, saved)
            block = partial(checkpoint, block, use_reentrant=False, context_fn=contexts)
        gm = trace(with_gradients(partial(model, block)), *self.inputs)
        regions = self._compile(gm, partial(model, partial(layer, dense)))
        self.assertEqual(calls(gm, FORWARD, BACKWARD), [])
        self.assertEqual((len(regions), self._counts(regions)), (2, [1, 1]))

    def test_annotation_around_a_checkpoint_reaches_the_backward(self):
        forward = annotated(partial(checkpoint, flex("cpu"), use_reentrant=False))
        gm = trace(with_gradients(forward), *self.inputs)
        self._compile(gm, dense)
        self.assertEqual(calls(gm, FORWARD, BACKWARD), [])

    def test_only_an_unannotated_call_warns_that_it_is_unfused(self):
        attend = flex("cpu")
        with mock.patch("torch.nn.attention.flex_attention._warn_once") as warn:
            trace(annotated(attend), *self.inputs)
            warn.assert_not_called()
            trace(attend, *self.inputs)
            warn.assert_called_once()

    def test_layers_with_different_masks_do_not_share_code(self):
        def window(size):
            return lambda b, h, q, kv: (q - kv).abs() < size

        def model(layers, q, k, v):
            for layer in layers:
                q = layer(q, k, v).sin()
            return q

        masks = window(4), window(8)
        layers = [annotated(flex("cpu", mask)) for mask in masks]
        gm = trace(with_gradients(partial(model, layers)), *self.inputs)
        references = [partial(dense_attention, mask_mod=mask) for mask in masks]
        regions = self._compile(gm, partial(model, references))
        self.assertEqual(self._counts(regions), [2, 2])


class TestGeneratedFlexRegions(TestCase):
    def test_learned_bias_matches_dense(self, device):
        def model(attend, q, k, v, slopes):
            slopes = slopes * 0.1
            return attend(
                q, k, v, score_mod=lambda s, b, h, i, j: s + slopes[h] * (j - i)
            )

        slopes = torch.rand(2, device=device, requires_grad=True)
        inputs = *make_qkv(device, batch=1, length=LENGTH), slopes
        step = with_gradients(partial(model, annotated(flex(device))))
        gm = regional_inductor(trace(step, *inputs))
        self.assertEqual(calls(gm, FORWARD, BACKWARD), [])
        assert_all_near(
            run(gm, *inputs), with_gradients(partial(model, dense))(*inputs)
        )


instantiate_parametrized_tests(TestFlexRegions)
instantiate_device_type_tests(TestGeneratedFlexRegions, globals(), only_for=("cuda",))

if __name__ == "__main__":
    run_tests()
