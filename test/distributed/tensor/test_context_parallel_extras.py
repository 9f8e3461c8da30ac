# Owner(s): ["oncall: distributed"]

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import experimental
from torch.nn.attention.flex_attention import flex_attention
from torch.testing._internal.common_context_parallel import spans_mask
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import assert_near, make_qkv
from torch.testing._internal.common_ranks import run_on_ranks
from torch.testing._internal.common_utils import run_tests, TestCase


def results(attend, qkv, learned, mask):
    sinks, slopes = learned
    score_mod = lambda score, b, h, i, j: score + slopes[h] * (j - i) / 50
    torch.manual_seed(1)
    out = attend(*qkv, score_mod, mask, enable_gqa=True, sinks=sinks, dropout_p=0.3)
    return out, *torch.autograd.grad(out.square().sum(), (*qkv, *learned))


def check_on_ranks(device):
    mask = spans_mask(device, [(0, 70), (70, 120)], 120, block_size=16)
    qkv = make_qkv(device, 2, 6, 120, kv_heads=3)
    learned = [torch.rand(6, device=device, requires_grad=True) for _ in range(2)]
    expected = results(flex_attention, qkv, learned, mask)
    plan = experimental.ContextParallelPlan(mask, init_device_mesh(device, (2, 2)))
    shards = [plan.shard(x.detach(), 2).requires_grad_() for x in qkv]
    compiled = torch.compile(flex_attention, backend="aot_eager", fullgraph=True)
    actual = results(compiled, shards, learned, plan.block_mask)
    for ours, theirs in zip(actual[:4], expected):
        assert_near(plan.unshard(ours, 2), theirs)
    for ours, theirs in zip(actual[4:], expected[4:]):
        dist.all_reduce(ours)
        assert_near(ours, theirs)


class TestAcrossMachines(TestCase):
    def test_matches_the_unsharded_call(self, device):
        run_on_ranks(4, device, check_on_ranks)


instantiate_device_type_tests(TestAcrossMachines, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
