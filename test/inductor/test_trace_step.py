# Owner(s): ["module: fx"]

import copy

import torch
from torch import nn
from torch.fx.experimental.traced_step import trace_step
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import run_tests, TestCase
from torch.testing._internal.two_tensor import TwoTensor


def make_model(device):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    return model.to(device)


def step(model, batch, scale=1.0):
    loss = model(batch["x"]).square().mean() * scale
    return loss, torch.autograd.grad(loss, list(model.parameters()))


class TestTraceStep(TestCase):
    def test_parameters_and_buffers_are_read_and_updated_on_every_call(self, device):
        model = make_model(device)
        reference = copy.deepcopy(model)
        traced = trace_step(step, model, {"x": torch.ones(8, 4, device=device)})
        self.assertEqual(model.state_dict(), reference.state_dict())
        for _ in range(3):
            batch = {"x": torch.randn(8, 4, device=device)}
            self.assertEqual(traced(model, batch), step(reference, batch))
            self.assertEqual(model.state_dict(), reference.state_dict())
            for module in (model, reference):
                module[0].bias = nn.Parameter(module[0].bias + 1)

    def test_subclasses_are_taken_apart_and_rebuilt(self, device):
        def pair():
            return TwoTensor(*(torch.randn(3, device=device) for _ in range(2)))

        traced = trace_step(lambda x: {"y": x.sin(), "n": 3}, pair())
        x = pair()
        result = traced(x)
        self.assertEqual(
            (result["y"].a, result["y"].b, result["n"]), (x.a.sin(), x.b.sin(), 3)
        )

    def test_size_that_depends_on_data_is_returned(self, device):
        traced = trace_step(lambda x: x.nonzero().size(0), torch.ones(3, device=device))
        self.assertEqual(traced(torch.tensor([1.0, 0.0, 1.0], device=device)), 2)

    def test_arguments_unlike_the_traced_ones_are_refused(self, device):
        model, x = make_model(device), torch.randn(4, 4, device=device)
        traced = trace_step(step, model, {"x": x}, 2.0)
        untied = copy.deepcopy(model)
        untied[2].weight = nn.Parameter(x.clone())
        for message, args in [
            (r"args\[1\]\['x'\]", (model, {"x": x[:2]}, 2.0)),
            (r"args\[1\]\['x'\]", (model, {"x": x.t()}, 2.0)),
            (r"args\[1\]\['x'\]", (model, {"x": x.double()}, 2.0)),
            (r"args\[2\]", (model, {"x": x}, 3.0)),
            ("structure", (model, {"y": x}, 2.0)),
            ("training", (copy.deepcopy(model).eval(), {"x": x}, 2.0)),
            (r"2\.weight", (untied, {"x": x}, 2.0)),
        ]:
            with self.assertRaisesRegex(ValueError, message):
                traced(*args)

    def test_one_tensor_traced_twice_must_stay_one(self, device):
        x, y = torch.randn(3, device=device), torch.randn(3, device=device)
        traced = trace_step(torch.sub, x, x)
        self.assertEqual(traced(y, y), y - y)
        with self.assertRaisesRegex(ValueError, r"args\[1\]"):
            traced(x, y)

    def test_effects_that_a_graph_cannot_hold_are_refused(self, device):
        def rebinding(model, x):
            model[1].running_mean = x[0]

        model, x = make_model(device), torch.randn(4, 4, device=device)
        with self.assertRaisesRegex(RuntimeError, "torch.autograd.grad"):
            trace_step(lambda model, x: model(x).sum().backward(), model, x)
        with self.assertRaisesRegex(RuntimeError, "new tensor to 1.running_mean"):
            trace_step(rebinding, model, x)
        self.assertEqual(model[1].running_mean, torch.zeros(4))


instantiate_device_type_tests(TestTraceStep, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
