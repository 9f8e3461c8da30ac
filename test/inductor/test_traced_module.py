# Owner(s): ["module: fx"]

import copy
import weakref

import torch
from torch import nn
from torch.fx.experimental.traced_module import TracedModule
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_traced_graphs import (
    calls,
)
from torch.testing._internal.common_utils import run_tests, TestCase
from torch.testing._internal.two_tensor import TwoTensor


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4)
        self.unused = nn.Parameter(torch.ones(1))

    def forward(self, x, *, scale):
        y = self.norm(self.linear(x)).tanh() * scale
        return {"y": y.mT, "largest": y.argmax(), "plain": y.detach() + 1, "width": 4}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


class TestTracedModule(TestCase):
    def test_calls_in_flight_match_eager_and_share_one_trace(self, device):
        eager, graphs = Block().to(device), []
        module = TracedModule(copy.deepcopy(eager), graphs.append)
        batches = torch.randn(3, 2, 5, 4, device=device)

        def run(model):
            inputs = batches.clone().requires_grad_()
            results = [model(x, scale=scale) for x, scale in inputs]
            flags = [r["plain"].requires_grad for r in results]
            for result in results:
                result["y"].sin().sum().backward(retain_graph=True)
            gradients = [p.grad for p in model.parameters()]
            return results, flags, inputs.grad, gradients, list(model.buffers())

        self.assertEqual(run(module), run(eager))
        self.assertEqual(len(graphs), 1)

    def test_shapes_and_modes_get_their_own_traces(self, device):
        eager, graphs = nn.Linear(4, 4).to(device), []
        module = TracedModule(eager, graphs.append)
        autocast = torch.autocast(torch.device(device).type, torch.bfloat16)
        modes = [torch.enable_grad(), torch.no_grad(), autocast, torch.enable_grad()]
        for rows, mode in zip((3, 3, 3, 5) * 2, modes * 2):
            x = torch.randn(rows, 4, device=device)
            with mode:
                actual, expected = module(x), eager(x)
            self.assertEqual(actual, expected)
            self.assertEqual(actual.requires_grad, expected.requires_grad)
            if expected.requires_grad:
                self.assertEqual(
                    torch.autograd.grad(actual.sum(), eager.weight),
                    torch.autograd.grad(expected.sum(), eager.weight),
                )
        self.assertEqual(len(graphs), 4)

    def test_passes_change_both_directions(self, device):
        aten = torch.ops.aten

        def swap(gm):
            for node in calls(gm, aten.sin, aten.cos):
                is_sin = node.target is aten.sin.default
                node.target = aten.cos.default if is_sin else aten.sin.default

        x = torch.randn(3, device=device, requires_grad=True)
        y = TracedModule(Function(torch.sin), swap)(x)
        self.assertEqual((y, *torch.autograd.grad(y.sum(), x)), (x.cos(), x.sin()))

    def test_inputs_that_alias_are_counted_once(self, device):
        eager = Function(lambda a, b, c: a * b * c)
        x = torch.randn(3, 3, device=device, requires_grad=True)
        actual, expected = (
            torch.autograd.grad(model(x, x.mT, x).sum(), x)
            for model in (TracedModule(eager), eager)
        )
        self.assertEqual(actual, expected)

    def test_sizes_that_depend_on_data_reach_the_backward(self, device):
        eager = Function(lambda x, keep: x[keep.nonzero()[:, 0]].square())
        module = TracedModule(eager)
        x = torch.randn(4, device=device, requires_grad=True)
        for keep in torch.tensor([[1, 0, 0, 1], [1, 1, 0, 1]], device=device):
            actual, expected = (
                torch.autograd.grad(model(x, keep).sum(), x)
                for model in (module, eager)
            )
            self.assertEqual(actual, expected)

    def test_the_backward_frees_what_was_saved(self, device):
        x, saved = torch.randn(3, device=device, requires_grad=True), []
        module = TracedModule(Function(lambda x: (x + 1).sin()))
        module(x)

        def pack(tensor):
            saved.append(weakref.ref(tensor))
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            y = module(x)
        self.assertEqual([ref() for ref in saved], [x + 1])
        y.sum().backward()
        self.assertEqual([ref() for ref in saved], [None])

    def test_what_would_be_wrong_is_refused(self, device):
        x = torch.randn(3, device=device, requires_grad=True)
        with self.assertRaisesRegex(RuntimeError, "in-place"):
            TracedModule(Function(lambda x: x.mul_(2).sin()))(x + 1)
        with self.assertRaisesRegex(TypeError, "not a TwoTensor"):
            TracedModule(Function(lambda x: TwoTensor(x, x + 1)))(x.detach())

        def remove_cut(gm):
            for node in calls(gm, torch.ops.traced_module.output_gradients):
                node.target = list

        with self.assertRaisesRegex(RuntimeError, "Leave that node"):
            TracedModule(Function(torch.sin), remove_cut)(x)

        y = TracedModule(Function(torch.sin))(x)
        with torch.no_grad():
            x += 1
        with self.assertRaisesRegex(RuntimeError, "modified by an inplace operation"):
            y.sum().backward()


instantiate_device_type_tests(TestTracedModule, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
