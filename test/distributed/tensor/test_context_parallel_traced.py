# Owner(s): ["oncall: distributed"]

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.simple_fsdp import data_parallel
from torch.fx.experimental.traced_step import trace_step
from torch.testing._internal.common_context_parallel import (
    assert_mean_near,
    checkpointed_step,
    Layer,
    make_batch,
    PACKINGS,
)
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import allow_cpu_gradients
from torch.testing._internal.common_ranks import run_on_ranks
from torch.testing._internal.common_utils import run_tests, TestCase


@allow_cpu_gradients()
def train_through_one_graph(device, shape, options):
    mesh, model = init_device_mesh(device, shape), Layer().to(device)
    batches = [make_batch(model, mesh, cuts, **options) for cuts in PACKINGS]
    sharded = data_parallel(model, init_device_mesh(device, (mesh.size(),)))
    traced = trace_step(checkpointed_step, sharded, *batches[0][:2])
    for x, mask, expected in batches:
        assert_mean_near(traced(sharded, x, mask), expected, mesh)


class TestContextParallelTraced(TestCase):
    def test_one_graph_serves_every_packing(self, device):
        run_on_ranks(2, device, train_through_one_graph, (2,), {"head_groups": 2})

    def test_one_graph_across_machines(self, device):
        run_on_ranks(4, device, train_through_one_graph, (2, 2), {"refetch": True})


instantiate_device_type_tests(
    TestContextParallelTraced, globals(), only_for=("cpu", "cuda")
)


if __name__ == "__main__":
    run_tests()
