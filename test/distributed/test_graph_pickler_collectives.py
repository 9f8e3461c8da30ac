# Owner(s): ["oncall: distributed"]

import torch
import torch.distributed as dist
from torch._inductor.codecache import BypassFxGraphCache
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx._graph_pickler import GraphPickler, Options
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_fake_world import fake_world
from torch.testing._internal.common_traced_graphs import (
    run,
    trace,
)
from torch.testing._internal.common_utils import run_tests, TestCase


c10d = torch.ops._c10d_functional


def gather(shard):
    name = dist.group.WORLD.group_name
    return c10d.wait_tensor(c10d.all_gather_into_tensor(shard, 2, name))


def model(x, *shards):
    for shard in shards:
        x = (x @ gather(shard).t()).sin()
    return x


def reloaded(gm):
    mode = FakeTensorMode(shape_env=ShapeEnv())
    return GraphPickler.loads(GraphPickler.dumps(gm), mode)


class TestGraphPicklerCollectives(TestCase):
    def _inputs(self, device):
        return [torch.randn(rows, 4, device=device) for rows in (4, 2, 2)]

    def test_collectives_pass_the_default_filter(self, device):
        with fake_world(2):
            inputs = self._inputs(device)
            self.assertEqual(
                run(reloaded(trace(model, *inputs)), *inputs), model(*inputs)
            )

    def test_filter_for_compile_workers_refuses_collectives(self, device):
        from torch.fx._graph_pickler import _ops_filter_local

        with fake_world(2):
            gm = trace(model, *self._inputs(device))
        with self.assertRaisesRegex(BypassFxGraphCache, "all_gather_into_tensor"):
            GraphPickler.dumps(gm, Options(ops_filter=_ops_filter_local))


instantiate_device_type_tests(
    TestGraphPicklerCollectives, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
