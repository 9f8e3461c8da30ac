# Owner(s): ["oncall: distributed"]

import copy

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.common_context_parallel import (
    assert_mean_near,
    assert_sum_near,
    check_compiled,
    checkpointed_step,
    error,
    Layer,
    make_batch,
    PACKINGS,
)
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    allow_cpu_gradients,
)
from torch.testing._internal.common_ranks import run_on_ranks
from torch.testing._internal.common_utils import run_tests, TestCase


@allow_cpu_gradients()
def train_on_two_ranks(device):
    mesh, model = init_device_mesh(device, (2,)), Layer().to(device)
    batches = [make_batch(model, mesh, cuts) for cuts in PACKINGS]
    check_compiled(
        model, mesh, batches, "inductor" if device == "cuda" else "aot_eager"
    )

    x, mask, expected = batches[0]
    assert_sum_near(checkpointed_step(model, x, mask), expected, mesh)

    sharded = fully_shard(copy.deepcopy(model), mesh=mesh)
    error(sharded(x, mask), x).backward()
    assert_mean_near([p.grad for p in sharded.parameters()], expected, mesh)


class TestContextParallelTraining(TestCase):
    def test_compiled_checkpointed_and_with_fsdp(self, device):
        run_on_ranks(2, device, train_on_two_ranks)


instantiate_device_type_tests(
    TestContextParallelTraining, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
