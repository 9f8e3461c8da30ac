# Owner(s): ["oncall: distributed"]

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import distribute_tensor, DTensor, Replicate, Shard
from torch.nn.attention.flex_attention import flex_attention
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import assert_near, make_qkv
from torch.testing._internal.common_ranks import run_on_ranks
from torch.testing._internal.common_utils import run_tests, TestCase


def results(attend, q, k, v, sinks):
    torch.manual_seed(1)
    out = attend(q, k, v, sinks=sinks, dropout_p=0.3)
    gradients = torch.autograd.grad(out.square().sum(), (q, k, v, sinks))
    return [x.full_tensor() if isinstance(x, DTensor) else x for x in (out, *gradients)]


def check_on_ranks(device):
    mesh = init_device_mesh(device, (2,))
    compiled = torch.compile(flex_attention, backend="aot_eager", fullgraph=True)
    for attend, batch, placement, of_sinks in [
        (flex_attention, 2, Shard(1), Shard(0)),
        (compiled, 3, Shard(0), Replicate()),
        (flex_attention, 1, Shard(0), None),  # a rank with nothing to do
    ]:
        qkv = make_qkv(device, batch, 4, 40)
        sinks = torch.randn(4, device=device, requires_grad=True)
        expected = results(flex_attention, *qkv, sinks)
        shards = [distribute_tensor(x, mesh, [placement]) for x in qkv]
        if of_sinks is not None:
            sinks = distribute_tensor(sinks, mesh, [of_sinks])
        for pair in zip(results(attend, *shards, sinks), expected):
            assert_near(*pair)


class TestOnShards(TestCase):
    def test_dtensors_match_the_unsharded_call(self, device):
        run_on_ranks(2, device, check_on_ranks)


instantiate_device_type_tests(TestOnShards, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
