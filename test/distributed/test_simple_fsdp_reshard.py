# Owner(s): ["oncall: distributed"]

import torch
import torch.distributed as dist
from torch.distributed.simple_fsdp import reshard_after_forward
from torch.fx.experimental.traced_step import trace_step
from torch.testing._internal.common_fake_world import fake_world
from torch.testing._internal.common_simple_fsdp import all_gradients, sharded_experts
from torch.testing._internal.common_traced_graphs import (
    calls,
    peak_bytes,
    run,
    trace,
    with_gradients,
)
from torch.testing._internal.common_utils import run_tests, TestCase


aten = torch.ops.aten
c10d = torch.ops._c10d_functional
GATHERS = c10d.all_gather_into_tensor, c10d.all_gather_into_tensor_out


def gather(shard):
    name = dist.group.WORLD.group_name
    return c10d.wait_tensor(c10d.all_gather_into_tensor(shard, 4, name))


def is_backward(node):
    return node.meta.get("autograd_backward", False)


def gathered_values_kept(gm):
    """Forward results that the backward reads, and that lie in a gathered tensor."""
    storage = lambda node: node.meta["val"].untyped_storage()._cdata
    gathered = {storage(n) for n in calls(gm, c10d.wait_tensor) if not is_backward(n)}
    return [
        node
        for node in gm.graph.nodes
        if not is_backward(node)
        and any(map(is_backward, node.users))
        and storage(node) in gathered
    ]


class TestReshardAfterForward(TestCase):
    def run(self, *args, **kwargs):
        with fake_world(4):
            return super().run(*args, **kwargs)

    def test_views_are_recomputed_and_their_consumers_are_not(self):
        model = sharded_experts(2, param_dtype=torch.bfloat16)
        x = torch.randn(16, 32, dtype=torch.bfloat16, requires_grad=True)
        traced = trace_step(all_gradients, model, x)
        gm = traced.graph_module
        self.assertEqual(len(gathered_values_kept(gm)), 4)
        for _ in range(2):  # The second time changes nothing.
            reshard_after_forward(gm)
            self.assertEqual(gathered_values_kept(gm), [])
            self.assertEqual(list(map(is_backward, calls(gm, *GATHERS))), [0, 0, 1, 1])
            matmuls = list(map(is_backward, calls(gm, aten._grouped_mm)))
            self.assertEqual(matmuls, [False] * 4 + [True] * 8)
        self.assertEqual(traced(model, x)[0], all_gradients(model, x)[0])

    def test_peak_memory_falls(self):
        model, x = sharded_experts(12), torch.randn(16, 32, requires_grad=True)
        inputs = [p.to_local() for p in model.parameters()] + [x]
        gm = trace_step(all_gradients, model, x).graph_module
        kept = peak_bytes(gm, *inputs)
        resharded = peak_bytes(reshard_after_forward(gm), *inputs)
        weight = 4 * inputs[0].nbytes
        self.assertLess(resharded, kept - 8 * weight)

    def test_each_microbatch_gathers_for_itself(self):
        microbatch = with_gradients(lambda x, shard: x @ gather(shard))
        inputs = torch.randn(2, 4, requires_grad=True), torch.randn(1, 4)
        gm = trace(lambda *xs: (microbatch(*xs), microbatch(*xs)), *inputs)
        reshard_after_forward(gm)
        self.assertEqual(list(map(is_backward, calls(gm, *GATHERS))), [0, 1, 0, 1])

    def test_what_cannot_be_gathered_again_is_kept(self):
        def shard_changes(x, shard):
            out = x @ gather(shard)
            shard[0].mul_(2)
            return out

        for forward in (
            shard_changes,
            lambda x, shard: x @ gather(shard).t().mul_(2),
            lambda x, shard: x @ gather(shard.sin()),
        ):
            x, shard = torch.randn(2, 4, requires_grad=True), torch.randn(1, 4)
            gm = reshard_after_forward(trace(with_gradients(forward), x, shard))
            self.assertEqual(len(calls(gm, *GATHERS)), 1)
            self.assertEqual(
                run(gm, x, shard.clone()), with_gradients(forward)(x, shard)
            )

    def test_update_after_the_backward_is_no_obstacle(self):
        def train(x, shard):
            _, grad = with_gradients(lambda x: x @ gather(shard))(x)
            return shard.sub_(grad[:1])

        gm = trace(train, torch.randn(2, 4, requires_grad=True), torch.randn(1, 4))
        self.assertEqual(len(calls(reshard_after_forward(gm), *GATHERS)), 2)

    def test_graph_without_a_backward_is_reported(self):
        with self.assertWarnsRegex(UserWarning, "no backward"):
            reshard_after_forward(trace(gather, torch.ones(1)))


if __name__ == "__main__":
    run_tests()
