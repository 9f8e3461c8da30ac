# Owner(s): ["module: fx"]

import contextlib
import random

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._guards import tracing, TracingContext
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.fx.passes.regional_inductor import regional_inductor
from torch.fx.traceback import annotate, preserve_node_meta
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_traced_graphs import (
    calls,
    region,
    regions_without_codegen,
    run,
    trace,
    with_gradients,
)
from torch.testing._internal.common_utils import run_tests, TestCase
from torch.utils.checkpoint import checkpoint


aten = torch.ops.aten


def region_calls(gm):
    return [node for node in gm.graph.nodes if hasattr(node.target, "__wrapped__")]


def random_program(seed):
    """Pure, viewing, writing and random operators, some of them in regions."""
    operations = [
        lambda a, b: a.sin() + b,
        lambda a, b: a.clone(),
        lambda a, b: a.t(),
        lambda a, b: a.clone().t_(),
        lambda a, b: a.sort()[0],
        lambda a, b: a.add_(b.cos()),
        lambda a, b: a.unbind()[0].mul_(2).expand(2, 2).clone(),
        lambda a, b: torch.rand(2, 2),
    ]

    def program(x, y):
        rng = random.Random(seed)
        values = [x, y]
        for _ in range(14):
            size = rng.choice([None, None, 3, 3, 3, 5])
            with region(max_fusion_size=size) if size else contextlib.nullcontext():
                values.append(rng.choice(operations)(*rng.choices(values, k=2)))
        return rng.sample(values, 6)

    return program


class TestRegions(TestCase):
    def setUp(self):
        super().setUp()
        stack = contextlib.ExitStack()
        self.regions = stack.enter_context(regions_without_codegen())
        self.addCleanup(stack.close)

    def _check(self, function, *inputs):
        gm = regional_inductor(trace(function, *inputs))
        self.assertEqual(run(gm, *inputs), function(*inputs))
        return gm

    def test_identical_regions_are_compiled_once(self):
        def function(x, w):
            for _ in range(4):
                with region():
                    x = x.sin() * 2
                x = x @ w
            return x

        inputs = torch.randn(4, 4), torch.randn(4, 4)
        gm = trace(function, *inputs)
        with tracing(TracingContext(calls(gm, aten.sin)[0].meta["val"].fake_mode)):
            gm = regional_inductor(gm)
        self.assertEqual((len(self.regions), len(region_calls(gm))), (1, 4))
        self.assertEqual(run(gm, *inputs), function(*inputs))

    def test_regions_that_differ_at_all_are_compiled_apart(self):
        variants = [
            (lambda x: x, lambda x: x * 1, {}),
            (lambda x: x, lambda x: x * 1.0, {}),
            (lambda x: x, lambda x: x * 0.0, {}),
            (lambda x: x, lambda x: x * -0.0, {}),
            (lambda x: x, lambda x: x + 1, {}),
            (lambda x: x, lambda x: x * 1, {"max_fusion_size": 3}),
            (lambda x: x.t(), lambda x: x * 1, {}),
            (lambda x: x[:2], lambda x: x * 1, {}),
            (lambda x: x.int(), lambda x: x * 1, {}),
            (lambda x: x[0], lambda x: x.as_strided([2], [1], 4) * 1, {}),
            (lambda x: x[1], lambda x: x.as_strided([2], [1], 4) * 1, {}),
        ]

        def function(x):
            results = []
            for prepare, body, configs in variants * 2:
                y = prepare(x)
                with region(**configs):
                    y = body(y)
                results.append(y.neg())
            return results

        self._check(function, torch.arange(16).view(4, 4))
        self.assertEqual(len(self.regions), len(variants))

    def test_random_programs_keep_their_meaning(self):
        for seed in range(40):
            program = random_program(seed)
            actual, expected = torch.randn(1, 2, 2, 2).repeat(2, 1, 1, 1)
            actual, expected = [[x.clone() for x in xs] for xs in (actual, expected)]
            gm = regional_inductor(trace(program, *actual))
            torch.manual_seed(seed)
            results = run(gm, *actual)
            torch.manual_seed(seed)
            self.assertEqual(
                (results, actual), (program(*expected), expected), f"{seed=}"
            )

    def test_neighbors_keep_their_own_configs_and_ids(self):
        def function(x):
            with region(max_fusion_size=3):
                x = x.sin()
            with region(max_fusion_size=5):
                x = x.cos()
            for name, op in (("a", torch.tanh), ("b", torch.exp)):
                with annotate({"compile_with_inductor": {"inductor_region": name}}):
                    x = op(x)
            return x

        self._check(function, torch.randn(4))
        default = torch._inductor.config.max_fusion_size
        self.assertEqual(
            [r.max_fusion_size for r in self.regions], [3, 5, default, default]
        )

    def test_an_unrelated_operator_does_not_split_a_region(self):
        def function(x, y):
            with region():
                x = x.sin()
            y = y.cos()
            with region():
                return x + y

        self.assertEqual(
            len(region_calls(self._check(function, *torch.randn(2, 4)))), 1
        )

    def test_recomputation_stays_in_the_backward(self):
        def block(x):
            with region():
                return x.tanh().exp()

        step = with_gradients(lambda x: checkpoint(block, x, use_reentrant=False))
        gm = self._check(step, torch.randn(4, requires_grad=True))
        forward, recomputation = region_calls(gm)
        self.assertTrue(forward < calls(gm, aten.sum)[0] < recomputation)

    def test_nested_attribute_is_read_when_the_graph_runs(self):
        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.block = torch.nn.Module()
                self.block.register_buffer("scale", torch.randn(4))

            def forward(self, x):
                return aten.mul.Tensor(x, self.block.scale)

        model, x = Model(), torch.randn(4)
        gm = torch.fx.symbolic_trace(model)
        for node in gm.graph.nodes:
            node.meta["custom"] = {"compile_with_inductor": {}}
        mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
        FakeTensorProp(gm, mode).propagate(x)
        gm = regional_inductor(gm)
        gm.block.scale = model.block.scale = torch.randn(4)
        self.assertEqual(run(gm, x), model(x))
        self.assertEqual(len(self.regions), 1)

    def test_branch_with_a_region_can_still_be_called(self):
        def function(flag, x):
            return torch.cond(flag, lambda x: x.sin(), lambda x: x.cos(), (x,))

        inputs = torch.tensor(True), torch.randn(4)
        gm = trace(function, *inputs)
        calls(gm.true_graph_0, aten.sin)[0].meta["custom"] = {
            "compile_with_inductor": {}
        }
        self.assertEqual(run(regional_inductor(gm), *inputs), inputs[1].sin())
        self.assertEqual(len(self.regions), 1)


class TestGeneratedRegions(TestCase):
    def test_writes_in_and_between_regions(self, device):
        def function(x):
            y = x.clone()
            row = y[0]
            with region():
                before = y.sin()
            y.add_(1)
            with region():
                row.mul_(2)
                after = before + y
            return after, y

        x = torch.randn(2, 8, device=device)
        gm = regional_inductor(trace(function, x))
        self.assertEqual(calls(gm, aten.sin, aten.mul_, aten.add), [])
        self.assertEqual(run(gm, x), function(x))

    def test_any_way_of_tracing_will_do(self, device):
        def function(x, y):
            with region():
                return x * y

        x, y = torch.randn(2, 8, device=device)
        for mode in ("real", "symbolic"):
            with preserve_node_meta():
                gm = make_fx(function, tracing_mode=mode)(x.clone(), y.clone())
            gm = regional_inductor(gm)
            self.assertEqual(calls(gm, aten.mul), [])
            self.assertEqual(run(gm, x, y), x * y)
        backend = aot_autograd(fw_compiler=regional_inductor)
        compiled = torch.compile(function, backend=backend, fullgraph=True)
        self.assertEqual(compiled(x, y), x * y)


instantiate_device_type_tests(TestGeneratedRegions, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
