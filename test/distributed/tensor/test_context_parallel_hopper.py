# Owner(s): ["oncall: distributed"]

import re

import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import experimental
from torch.nn.attention.flex_attention import flex_attention
from torch.testing._internal.common_context_parallel import spans_mask
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_fake_world import fake_world
from torch.testing._internal.common_flex_attention import (
    assert_near,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.common_flex_hopper import (
    HOPPER,
    hopper_kernels,
    run_and_count_kernels,
)
from torch.testing._internal.common_ranks import run_on_ranks
from torch.testing._internal.common_utils import (
    DeterministicGuard,
    parametrize,
    run_tests,
    slowTest,
    subtest,
    TestCase,
)


LENGTH = 1900
# The documents, and the plan's options.
PACKINGS = [
    ([(0, 70), (90, 1220), (1300, 1310), (1400, 1890)], {"exchange": "all_to_all"}),
    ([(0, 1900)], {"exchange": "all_gather"}),
    ([(0, 900)], {"balance": False}),  # The last rank holds only padding.
    ([(0, 128), (128, 200)], {}),
]


def penalty(score, b, h, i, j):
    return score - 0.002 * (h + 1) * (i - j).abs()


def check_on_ranks(device, dtype, head_dim, score_mod, gpus=1):
    case = TestCase()
    mesh = init_device_mesh(device, (dist.get_world_size() // gpus, gpus))
    options = {"kv_heads": 2, "value_dim": min(head_dim, 128), "dtype": dtype}
    inputs = make_qkv(device, 2, 4, LENGTH, head_dim, **options)
    cotangent = torch.randn(2, 4, LENGTH, options["value_dim"], device=device).to(dtype)
    counter = CompileCounterWithBackend("inductor")
    attend = torch.compile(flex_attention, backend=counter, fullgraph=True)

    def make_plan(spans, options):
        mask = spans_mask(device, spans, LENGTH)
        out = dense_attention(*inputs, mask.mask_mod, score_mod)
        expected = out, *torch.autograd.grad(out, inputs, cotangent.double())
        return experimental.ContextParallelPlan(mask, mesh, **options), expected

    def step(plan):
        shards = [plan.shard(x.detach(), 2, fill=1).requires_grad_() for x in inputs]
        out = attend(
            *shards, score_mod, plan.block_mask, enable_gqa=True, kernel_options=HOPPER
        )
        return out, *torch.autograd.grad(out, shards, plan.shard(cotangent, 2, fill=1))

    def check(plan, expected):
        actual = step(plan)
        is_padding = plan.shard(expected[0][0, 0, :, 0] == 0, 0, fill=True)
        for name, ours, theirs in zip(("out", "dQ", "dK", "dV"), actual, expected):
            assert_near(plan.unshard(ours, 2), theirs, name)
            case.assertEqual(ours[:, :, is_padding].count_nonzero(), 0, name)
        return actual

    plans = [make_plan(*packing) for packing in PACKINGS]
    case.assertEqual(run_and_count_kernels(lambda: step(plans[0][0]))[1], 2)
    frames = []
    for plan in plans:
        check(*plan)
        frames.append(counter.frame_count)
    case.assertEqual(len(set(frames)), 1)

    with DeterministicGuard(True):
        case.assertEqual(run_and_count_kernels(lambda: step(plans[0][0]))[1], 2)
        for plan in plans:
            case.assertEqual(check(*plan), check(*plan), rtol=0, atol=0)


class TestWithoutGpu(TestCase):
    def test_forward_takes_the_hopper_kernel(self):
        mask = spans_mask("cpu", [(0, 100), (100, 500)], 500)
        inputs = make_qkv("cpu", 2, 2, 256, 64, dtype=torch.half, requires_grad=False)
        with fake_world(2), hopper_kernels() as kernels:
            plan = experimental.ContextParallelPlan(mask, init_device_mesh("cpu", (2,)))
            torch.compile(flex_attention)(*inputs, penalty, plan.block_mask)
        self.assertEqual(len(kernels), 1)

    def test_inductor_leaves_a_return_under_way_beside_each_backward(self):
        mask = spans_mask("cpu", [(0, 100), (100, 1024)], 1024)
        inputs = make_qkv("cpu", 1, 6, 256, 64, kv_heads=3, dtype=torch.half)
        with fake_world(4), hopper_kernels():
            mesh = init_device_mesh("cpu", (4,))
            plan = experimental.ContextParallelPlan(mask, mesh, head_groups=3)
            attend = torch.compile(flex_attention)
            _, (*_, code) = run_and_get_code(
                lambda: attend(*inputs, None, plan.block_mask, enable_gqa=True)
                .sum()
                .backward()
            )
        steps = re.findall(r"= torch.ops.cplib.(\w+)_return|triton_tem\w+\.run", code)
        order = " ".join(step or "attend" for step in steps)
        self.assertEqual(
            re.sub("(attend )+", "attend ", order),
            "attend start attend start finish attend start finish finish",
        )


class TestContextParallelHopper(TestCase):
    @parametrize(
        "world_size, dtype, head_dim, score_mod",
        [
            (2, torch.bfloat16, 192, None),
            subtest((3, torch.float16, 64, penalty), decorators=[slowTest]),
            subtest((4, torch.bfloat16, 128, None), decorators=[slowTest]),
        ],
        name_fn=lambda world_size, *_: f"{world_size}_ranks",
    )
    def test_matches_dense_attention(
        self, device, world_size, dtype, head_dim, score_mod
    ):
        run_on_ranks(world_size, device, check_on_ranks, dtype, head_dim, score_mod)

    def test_across_machines(self, device):
        run_on_ranks(4, device, check_on_ranks, torch.bfloat16, 128, penalty, 2)


instantiate_device_type_tests(TestContextParallelHopper, globals(), only_for=("cuda",))

if __name__ == "__main__":
    run_tests()
