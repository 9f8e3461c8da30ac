# Owner(s): ["oncall: distributed"]

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.fx_passes.graph_view import get_subgraph_by_path, make_graph_view
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    checkpoint_wrapper,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.simple_fsdp import data_parallel, reshard_after_forward
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    parallelize_module,
)
from torch.fx.experimental.traced_step import trace_step
from torch.fx.traceback import annotate
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_fake_world import fake_world
from torch.testing._internal.common_ranks import run_on_ranks
from torch.testing._internal.common_simple_fsdp import check_all_modes, step
from torch.testing._internal.common_traced_graphs import calls, trace
from torch.testing._internal.common_utils import run_tests, TestCase


c10d = torch.ops._c10d_functional


def check_replicas_start_alike(device, mesh):
    model = nn.Linear(2, 2, device=device)
    nn.init.constant_(model.weight, dist.get_rank() + 1)
    data_parallel(model, mesh, "replicate")
    torch.testing.assert_close(model.weight.to_local(), torch.ones(2, 2, device=device))


def check_on_ranks(device):
    check_all_modes(device, reshard_after_forward)
    check_replicas_start_alike(device, init_device_mesh(device, (4,)))


class TestDataParallel(TestCase):
    def run(self, *args, **kwargs):
        with fake_world(4):
            self.mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
            return super().run(*args, **kwargs)

    def test_bucket_plans_match_annotated_names(self):
        gm = trace(annotate({"module_fqn": "a.b"})(lambda x: x.sin()), torch.ones(1))
        view = make_graph_view(gm.graph)
        self.assertIsNotNone(view)
        self.assertEqual(get_subgraph_by_path(view, "a"), calls(gm, torch.ops.aten.sin))

    def test_collectives_have_their_dtypes_and_their_parameter_s_name(self):
        model = nn.Sequential(checkpoint_wrapper(nn.Linear(4, 4, bias=False)))
        data_parallel(
            model,
            self.mesh,
            "hybrid_shard",
            param_dtype=torch.bfloat16,
            reduce_dtype=torch.float16,
        )
        x = torch.ones(2, 4, dtype=torch.bfloat16)
        traced = trace_step(step, model, x)
        ops = c10d.all_gather_into_tensor, c10d.reduce_scatter_tensor, c10d.all_reduce
        nodes = calls(traced.graph_module, *ops)
        self.assertEqual(
            [node.meta["val"].dtype for node in nodes],
            [torch.bfloat16, torch.bfloat16, torch.float16, torch.float16],
        )
        self.assertEqual({n.meta["custom"]["module_fqn"] for n in nodes}, {"0.weight"})
        self.assertEqual(traced(model, x)[0].dtype, torch.float32)

    def test_a_parameter_is_its_shards_outside_the_forward(self):
        with torch.device("meta"):
            model = data_parallel(nn.LayerNorm(4), self.mesh["dp"])
        model.to_empty(device="cpu")
        nn.init.constant_(model.weight, 7)
        self.assertEqual(model.weight.placements, (Shard(0),))
        self.assertEqual(model.state_dict()["weight"].to_local(), torch.full([2], 7.0))
        with self.assertRaises(RuntimeError):
            model(torch.ones(3))
        self.assertIs(model.weight, model.get_parameter("weight"))

    def test_earlier_call_keeps_its_settings(self):
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        data_parallel(model[0], self.mesh["dp"], "replicate")
        data_parallel(model, self.mesh["dp"])
        placements = [layer.weight.placements for layer in copy.deepcopy(model)]
        self.assertEqual(placements, [(Replicate(),), (Shard(0),)])

    def test_torch_compile_captures_the_gathers(self):
        graphs = []
        backend = aot_autograd(fw_compiler=lambda gm, _: graphs.append(gm) or gm)
        model = data_parallel(nn.Sequential(nn.Linear(4, 4)), self.mesh["dp"])
        x = torch.randn(2, 4)
        out = torch.compile(model, backend=backend, fullgraph=True)(x)
        self.assertEqual(out, model(x))
        out.sum().backward()
        self.assertIsInstance(model[0].weight.grad, DTensor)
        self.assertEqual(len(calls(graphs[0], c10d.all_gather_into_tensor)), 2)
        self.assertEqual(len(calls(graphs[1], c10d.reduce_scatter_tensor)), 2)

    def test_bad_arguments(self):
        model = nn.Linear(4, 4)
        with self.assertRaisesRegex(ValueError, "mode must be one of"):
            data_parallel(model, self.mesh["dp"], "zero3")
        with self.assertRaisesRegex(ValueError, "needs a 1-D mesh"):
            data_parallel(model, self.mesh)
        with self.assertRaisesRegex(ValueError, "must be positive"):
            data_parallel(model, self.mesh["dp"], gradient_divide_factor=0)
        parallelize_module(
            model, self.mesh["tp"], ColwiseParallel(), src_data_rank=None
        )
        with self.assertRaisesRegex(ValueError, "weight is a DTensor"):
            data_parallel(model, self.mesh["tp"])


class TestDataParallelOnRanks(TestCase):
    def test_gradients_match_the_unsharded_model(self, device):
        run_on_ranks(4, device, check_on_ranks)


instantiate_device_type_tests(
    TestDataParallelOnRanks, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
