"""This joins more patches than one export may hold, so it is no patch's test."""

from functools import partial

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import experimental
from torch.fx.experimental.traced_step import trace_step
from torch.fx.passes.regional_inductor import regional_inductor
from torch.nn.attention.flex_attention import flex_attention
from torch.testing._internal.common_context_parallel import spans_mask
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    assert_near,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.common_flex_hopper import HOPPER, run_and_count_kernels
from torch.testing._internal.common_ranks import run_on_ranks
from torch.testing._internal.common_utils import TestCase
from torch.utils.checkpoint import checkpoint


LENGTH = 1900
PACKINGS = [[(0, 70), (90, 1220), (1300, 1310), (1400, 1890)], [(0, 1900)]]


def check_checkpointed_and_traced(device):
    mesh = init_device_mesh(device, (2, 2))
    inputs = make_qkv(device, 1, 4, LENGTH, 64, dtype=torch.bfloat16)
    cotangent = torch.randn_like(inputs[0])

    def attend(q, k, v, mask):
        with torch.fx.traceback.annotate({"compile_with_inductor": {}}):
            return flex_attention(q, k, v, block_mask=mask, kernel_options=HOPPER)

    def step(shards, cotangent, mask, attend=attend):
        out = checkpoint(attend, *shards, mask, use_reentrant=False)
        return out, *torch.autograd.grad(out, shards, cotangent)

    compiled, traced = torch.compile(attend, fullgraph=True), None
    for spans in PACKINGS:
        mask = spans_mask(device, spans, LENGTH)
        out = dense_attention(*inputs, mask.mask_mod)
        expected = out, *torch.autograd.grad(out, inputs, cotangent.double())
        plan = experimental.ContextParallelPlan(mask, mesh)
        shards = [plan.shard(x.detach(), 2).requires_grad_() for x in inputs]
        arguments = shards, plan.shard(cotangent, 2), plan.block_mask
        if traced is None:
            traced = trace_step(step, *arguments)
            regional_inductor(traced.graph_module)
            step(*arguments, compiled)
        for run in (partial(step, *arguments, compiled), partial(traced, *arguments)):
            with torch.compiler.set_stance("fail_on_recompile"):
                actual, kernels = run_and_count_kernels(run)
            TestCase().assertEqual(kernels, 3)  # The forward runs twice.
            for ours, theirs in zip(actual, expected, strict=True):
                assert_near(plan.unshard(ours, 2), theirs)


class TestTracedPlanOnHopper(TestCase):
    def test_checkpointed_and_traced_across_machines(self, device):
        run_on_ranks(4, device, check_checkpointed_and_traced)


instantiate_device_type_tests(TestTracedPlanOnHopper, globals(), only_for=("cuda",))
