# Owner(s): ["oncall: distributed"]

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.common_fake_world import fake_world
from torch.testing._internal.common_traced_graphs import calls, trace
from torch.testing._internal.common_utils import run_tests, TestCase


class TestMakeFxDTensor(TestCase):
    def test_graph_holds_only_the_local_computation(self):
        with fake_world(4):
            mesh = init_device_mesh("cpu", (4,))
            function = (
                lambda x: DTensor.from_local(x, mesh, [Shard(0)]).sin().to_local()
            )
            gm = trace(function, torch.ones(3))
        nodes = calls(gm, torch.ops.aten.sin, torch.ops.aten.empty_strided)
        self.assertEqual([node.meta["val"].shape for node in nodes], [(3,)])


if __name__ == "__main__":
    run_tests()
