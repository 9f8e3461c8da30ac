# Owner(s): ["module: fx"]

import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_traced_graphs import calls, trace, with_gradients
from torch.testing._internal.common_utils import run_tests, TestCase
from torch.utils.checkpoint import checkpoint


aten = torch.ops.aten


def marks(gm, *ops):
    return [node.meta.get("autograd_backward", False) for node in calls(gm, *ops)]


class TestBackwardMarks(TestCase):
    def test_backward_and_recomputation_are_marked(self, device):
        block = lambda x: checkpoint(lambda x: x.sin().sin(), x, use_reentrant=False)
        x = torch.ones(2, device=device, requires_grad=True)
        gm = trace(with_gradients(block), x)
        self.assertEqual(marks(gm, aten.cos), [True, True])
        self.assertEqual(marks(gm, aten.sin)[:3], [False, False, True])

    def test_trace_inside_a_backward_is_not_marked(self, device):
        graphs = []
        x = torch.ones(2, device=device, requires_grad=True)
        x.register_hook(lambda grad: graphs.append(make_fx(lambda g: g.sin())(grad)))
        x.sum().backward()
        self.assertEqual(marks(graphs[0], aten.sin), [False])


class TestEffects(TestCase):
    def test_each_microbatch_has_its_own_phases(self):
        from torch.fx.passes._effects import phases

        step = with_gradients(torch.sin)
        gm = trace(lambda x: (step(x), step(x)), torch.ones(2, requires_grad=True))
        phase_of = phases(gm.graph)
        self.assertEqual(
            [phase_of[node] for node in calls(gm, aten.sin, aten.cos)], [0, 1, 2, 3]
        )

    def test_node_that_a_pass_adds_to_the_backward_belongs_to_it(self):
        from torch.fx.passes._effects import phases

        gm = trace(with_gradients(torch.sin), torch.ones(2, requires_grad=True))
        (cos,) = calls(gm, aten.cos)
        with gm.graph.inserting_after(cos):
            added = gm.graph.call_function(aten.clone.default, (cos,))
        phase_of = phases(gm.graph)
        self.assertEqual((phase_of[added], max(phase_of.values())), (1, 1))

    def test_what_a_node_cannot_pass(self):
        from torch.fx.passes._effects import Effects

        def passes(middle, mode):
            def function(x, y):
                middle(x, y)
                return x.sin() + torch.rand(2)

            gm = make_fx(function, tracing_mode=mode)(torch.ones(2), torch.ones(2, 2))
            last = calls(gm, aten.add)[-1]
            stop = calls(gm, aten.sin)[0].prev
            return stop not in Effects(gm.graph).moving_with(last, stop)

        for mode in ("fake", "real"):
            for name, middle, expected in [
                ("read", lambda x, y: x.cos(), True),
                ("write elsewhere", lambda x, y: y.mul_(2), True),
                ("write to a copy", lambda x, y: x.clone().mul_(2), True),
                ("write", lambda x, y: x.mul_(2), False),
                ("write to a view", lambda x, y: x.split(1)[0].mul_(2), False),
                ("out=", lambda x, y: torch.neg(y[0], out=x[:]), False),
                ("foreach", lambda x, y: torch._foreach_mul_([y, x[:]], 2), False),
                ("random", lambda x, y: torch.randn(2), False),
            ]:
                self.assertEqual(passes(middle, mode), expected, f"{name}, {mode}")

    def test_batch_norm_writes_its_statistics(self):
        from torch.fx.passes._effects import Effects

        function = lambda x, mean, var: F.batch_norm(x, mean, var, training=True)
        gm = trace(function, torch.ones(2, 2), torch.ones(2), torch.ones(2))
        effects = Effects(gm.graph)
        x, mean, _ = gm.graph.find_nodes(op="placeholder")
        writes = frozenset().union(*map(effects.writes, gm.graph.nodes))
        self.assertTrue(effects.storages(mean) <= writes)
        self.assertFalse(effects.storages(x) & writes)


instantiate_device_type_tests(TestBackwardMarks, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
