# Owner(s): ["oncall: distributed"]

from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch._inductor.fx_passes.overlap_manual_scheduling import manual_overlap_bucketing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.simple_fsdp import data_parallel, reshard_after_forward
from torch.fx._graph_pickler import GraphPickler
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.experimental.traced_module import TracedModule
from torch.fx.experimental.traced_step import trace_step
from torch.fx.passes.regional_inductor import regional_inductor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_fake_world import fake_world
from torch.testing._internal.common_flex_attention import (
    assert_near,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.common_ranks import run_on_ranks
from torch.testing._internal.common_simple_fsdp import (
    all_gradients,
    check_all_modes,
    sharded_experts,
)
from torch.testing._internal.common_traced_graphs import (
    calls,
    peak_bytes,
    region,
    regions_without_codegen,
    run,
    trace,
    with_gradients,
)
from torch.testing._internal.common_utils import (
    run_tests,
    TestCase,
)


c10d = torch.ops._c10d_functional
ATTENTION = (
    torch.ops.higher_order.flex_attention,
    torch.ops.higher_order.flex_attention_backward,
)


def causal(b, h, i, j):
    return i >= j


def reshard_and_bucket(gm):
    plan = [["first", "up"], ["down", "last", "head", "scale"]]
    manual_overlap_bucketing(reshard_after_forward(gm), plan)


class TestReshardingAndBucketing(TestCase):
    def setUp(self):
        super().setUp()
        self.enterContext(fake_world(4))

    def test_peak_memory_still_falls(self):
        model, x = sharded_experts(12), torch.randn(16, 32, requires_grad=True)
        inputs = [p.to_local() for p in model.parameters()] + [x]
        gm = trace_step(all_gradients, model, x).graph_module
        kept = peak_bytes(gm, *inputs)
        manual_overlap_bucketing(reshard_after_forward(gm), [str(i) for i in range(12)])
        weight = 4 * inputs[0].nbytes
        self.assertLess(peak_bytes(gm, *inputs), kept - 6 * weight)

    def test_bucketed_graph_is_refused(self):
        x = torch.randn(16, 32, requires_grad=True)
        gm = trace_step(all_gradients, sharded_experts(2), x).graph_module
        with self.assertRaisesRegex(ValueError, "before bucketing"):
            reshard_after_forward(manual_overlap_bucketing(gm, [["0", "1"]]))


class TestTracedPasses(TestCase):
    def test_bucketed_gradients_match_the_unsharded_model(self, device):
        run_on_ranks(4, device, check_all_modes, reshard_and_bucket)

    def test_bucketed_and_compiled_attention_can_be_saved(self, device):
        mask = create_block_mask(causal, None, None, 32, 32, device)
        flex = partial(torch.compile(flex_attention), block_mask=mask)

        def gather(shard):
            name = dist.group.WORLD.group_name
            return c10d.wait_tensor(c10d.all_gather_into_tensor(shard, 2, name))

        def model(attend, q, k, v, slopes, *shards):
            q, k, slopes = q @ gather(shards[0]), k @ gather(shards[1]), slopes * 0.1
            with region():
                return attend(
                    q, k, v, score_mod=lambda s, b, h, i, j: s + slopes[h] * (j - i)
                )

        inputs = (
            *make_qkv(device, batch=1, length=32),
            torch.rand(2, device=device, requires_grad=True),
            *(torch.randn(8, 16, device=device) / 4 for _ in range(2)),
        )
        with fake_world(2):
            gm = trace(with_gradients(partial(model, flex)), *inputs)
            manual_overlap_bucketing(
                gm, ["all"], module_stack_fn=lambda _: [("all", object)]
            )
            saved = GraphPickler.dumps(regional_inductor(gm))
            gm = GraphPickler.loads(saved, FakeTensorMode(shape_env=ShapeEnv()))
            self.assertEqual(calls(gm, *ATTENTION, c10d.all_gather_into_tensor), [])
            dense = partial(dense_attention, mask_mod=causal)
            expected = with_gradients(partial(model, dense))(*inputs)
            for pair in zip(run(gm, *inputs), expected, strict=True):
                assert_near(*pair)

    def test_a_resharded_weight_is_not_saved_around_a_compiled_region(self, device):
        def passes(gm):
            regional_inductor(reshard_after_forward(gm))

        class Annotated(nn.Linear):
            def forward(self, x):
                y = super().forward(x)
                with region():
                    return y.sin()

        shapes = []

        def pack(tensor):
            shapes.append(tensor.shape)
            return tensor

        with fake_world(2), regions_without_codegen() as regions:
            mesh = init_device_mesh(torch.device(device).type, (2,))
            layer = data_parallel(Annotated(4, 6, bias=False, device=device), mesh)
            module = TracedModule(layer, passes)
            x = torch.randn(5, 4, device=device, requires_grad=True)
            module(x)
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
                y = module(x)
            y.sum().backward()
            self.assertEqual(layer.weight.grad.placements, layer.weight.placements)
        self.assertEqual(len(regions), 1)
        self.assertEqual(
            sorted(shapes), [(3, 4), (5, 4), (5, 6)]
        )  # The shard, x and y.


instantiate_device_type_tests(TestTracedPasses, globals(), only_for=("cpu", "cuda"))


if __name__ == "__main__":
    run_tests()
