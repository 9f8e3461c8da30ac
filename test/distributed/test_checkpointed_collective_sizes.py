# Owner(s): ["oncall: distributed"]

from functools import partial

from functorch.compile import min_cut_rematerialization_partition

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch._C._distributed_c10d import _get_work_registry_size
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_fake_world import fake_world
from torch.testing._internal.common_ranks import run_on_ranks
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
)
from torch.utils.checkpoint import checkpoint


def dispatch(x, received, sent, order, exchange=funcol.all_to_all_single_autograd):
    """The gradient of the indexing needs the number of received rows, but not the rows."""
    return exchange(x.cos(), received.tolist(), sent.tolist(), dist.group.WORLD)[order]


def compile_checkpointed(function, backend):
    return torch.compile(
        lambda *args: checkpoint(function, *args, use_reentrant=False),
        backend=backend,
        fullgraph=True,
    )


@instantiate_parametrized_tests
class TestGraphs(TestCase):
    def collectives_of_backward(self, function):
        graphs = []
        backend = aot_autograd(
            fw_compiler=lambda gm, _: graphs.append(gm.graph) or gm,
            partition_fn=min_cut_rematerialization_partition,
        )
        x, sizes = torch.randn(8, 4, requires_grad=True), torch.tensor([4, 4])
        with fake_world(2):
            compiled = compile_checkpointed(function, backend)
            compiled(x, sizes, sizes.clone(), torch.arange(8)).sum().backward()
        return [
            node.target.overloadpacket.__name__
            for node in graphs[1].nodes
            if getattr(node.target, "namespace", None) == "_c10d_functional"
        ]

    @parametrize("name", ["all_to_all_single", "all_to_all_single_autograd"])
    def test_a_size_needs_no_collective(self, name):
        function = partial(dispatch, exchange=getattr(funcol, name))
        self.assertEqual(
            self.collectives_of_backward(function), ["all_to_all_single", "wait_tensor"]
        )

    def test_values_are_still_recomputed(self):
        def function(*args):
            return dispatch(*args, funcol.all_to_all_single).sin()

        self.assertEqual(
            self.collectives_of_backward(function),
            ["all_to_all_single", "wait_tensor"] * 2,
        )


def check_steps(device):
    rank = dist.get_rank()
    compiled = compile_checkpointed(dispatch, "inductor")
    for counts in torch.tensor([[[3, 5], [2, 6]], [[8, 0], [1, 7]]]):
        rows = torch.randn(2, 8, 4, dtype=torch.double, requires_grad=True)
        parts = [x.cos().split(n.tolist()) for x, n in zip(rows, counts)]
        order = torch.tensor([4, 0, 0, 2])
        expected = [torch.cat(received)[order] for received in zip(*parts)]
        sum(expected).sum().backward()

        x = rows[rank].detach().to(device).requires_grad_()
        sizes = counts[:, rank].clone(), counts[rank].clone()
        out = compiled(x, *sizes, order.to(device))
        out.sum().backward()
        torch.testing.assert_close(out.cpu(), expected[rank])
        torch.testing.assert_close(x.grad.cpu(), rows.grad[rank])
        torch.testing.assert_close(_get_work_registry_size(), 0)


class TestRanks(TestCase):
    def test_steps_are_right_and_leave_no_work(self, device):
        run_on_ranks(2, device, check_steps)


instantiate_device_type_tests(TestRanks, globals(), only_for=("cpu", "cuda"))


if __name__ == "__main__":
    run_tests()
