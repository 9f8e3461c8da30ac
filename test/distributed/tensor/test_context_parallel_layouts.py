# Owner(s): ["oncall: distributed"]

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.pipelining.microbatch import split_args_kwargs_into_chunks
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    parallelize_module,
    RowwiseParallel,
)
from torch.nn.attention.flex_attention import (
    create_block_mask,
)
from torch.testing._internal.common_context_parallel import (
    assert_sum_near,
    check_compiled,
    error,
    Layer,
    make_batch,
    make_plan,
    PACKINGS,
    step,
)
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_fake_world import fake_world
from torch.testing._internal.common_flex_attention import (
    allow_cpu_gradients,
)
from torch.testing._internal.common_ranks import run_on_ranks
from torch.testing._internal.common_utils import run_tests, TestCase


class TwoLayers(nn.Sequential):
    def forward(self, x, mask):
        return self[1](self[0](x, mask), mask)


@allow_cpu_gradients()
def train_on_four_ranks(device):
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("cp", "other"))
    cp, other = mesh["cp"], mesh["other"]

    model = Layer().to(device)
    batches = [make_batch(model, cp, cuts) for cuts in PACKINGS[:2]]
    styles = {
        "project": ColwiseParallel(use_local_output=False),
        "out": RowwiseParallel(),
    }
    parallelize_module(model, other, styles)
    x, mask, expected = batches[0]
    assert_sum_near(step(model, x, mask), expected, cp)
    check_compiled(model, cp, batches, "aot_eager")

    model, index = TwoLayers(Layer(), Layer()).to(device), other.get_local_rank()
    x, mask, expected = make_batch(model, cp, PACKINGS[0])
    stage = PipelineStage(model[index], index, 2, x.device, group=other.get_group())
    schedule = ScheduleGPipe(stage, 2, error, scale_grads=False)
    if index == 0:
        schedule.step(x, mask=mask)
    else:
        schedule.step(target=x, mask=mask)
    grads = [p.grad for p in model[index].parameters()]
    assert_sum_near(grads, expected[2 * index : 2 * index + 2], cp)


class TestContextParallelLayouts(TestCase):
    def test_microbatches_need_the_keys_of_each_row(self, device):
        by_row = create_block_mask(lambda b, h, i, j: j <= i + b, 1, 1, 8, 8, device)
        with fake_world(2), self.assertRaisesRegex(ValueError, "may read b"):
            local = make_plan(by_row).block_mask
            split_args_kwargs_into_chunks((torch.ones(2), local), None, 2)

    def test_with_tensor_and_pipeline_parallelism(self, device):
        run_on_ranks(4, device, train_on_four_ranks)


instantiate_device_type_tests(
    TestContextParallelLayouts, globals(), only_for=("cpu", "cuda")
)


if __name__ == "__main__":
    run_tests()
