# Owner(s): ["oncall: distributed"]

import random

import torch
import torch.distributed as dist
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.fx_passes.overlap_manual_scheduling import manual_overlap_bucketing
from torch.fx.traceback import annotate
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_fake_world import fake_world
from torch.testing._internal.common_ranks import run_on_ranks
from torch.testing._internal.common_traced_graphs import (
    calls,
    run,
    trace,
    with_gradients,
)
from torch.testing._internal.common_utils import run_tests, TestCase
from torch.utils.checkpoint import checkpoint


aten = torch.ops.aten
c10d = torch.ops._c10d_functional
GATHERS = c10d.all_gather_into_tensor, c10d.all_gather_into_tensor_out


def gather(shard, group=None):
    name = (group or dist.group.WORLD).group_name
    return c10d.wait_tensor(c10d.all_gather_into_tensor(shard, 2, name))


def scatter(full):
    name = dist.group.WORLD.group_name
    return c10d.wait_tensor(c10d.reduce_scatter_tensor(full, "sum", 2, name))


def reduce(tensor):
    return c10d.wait_tensor(c10d.all_reduce(tensor, "sum", dist.group.WORLD.group_name))


def module(name):
    return annotate({"module": name})


def module_stack(node):
    name = node.meta.get("custom", {}).get("module")
    return [(name, torch.nn.Module)] if name else []


def bucketed(function, inputs, plan):
    """Also checks that results and inputs end up as without bucketing."""
    gm = trace(function, *inputs)
    gm = manual_overlap_bucketing(gm, plan, module_stack_fn=module_stack)
    actual, expected = (
        [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
        for _ in range(2)
    )
    torch.testing.assert_close(
        (run(gm, *actual), actual), (function(*expected), expected)
    )
    return gm


def outline(gm):
    """A letter for each gather, reduce-scatter, all-reduce, wait and matmul."""
    letters = dict.fromkeys(GATHERS, "G") | {
        c10d.reduce_scatter_tensor: "S",
        c10d.all_reduce: "R",
        c10d.wait_tensor: "w",
        aten.mm: "m",
    }
    return "".join(letters[node.target.overloadpacket] for node in calls(gm, *letters))


def layer(name, x, a, b):
    with module(name):
        return ((x @ gather(a)).tanh() @ gather(b)).tanh()


def model(x, *shards, call=lambda f, *args: f(*args)):
    for i in range(len(shards) // 2):
        x = call(layer, f"layers.{i}", x, *shards[2 * i : 2 * i + 2])
    return x


def shards(count):
    return [torch.randn(2, 4) for _ in range(count)]


class TestModuleBucketing(TestCase):
    def run(self, *args, **kwargs):
        with fake_world(2):
            return super().run(*args, **kwargs)

    def test_forward_and_backward_are_bucketed_and_prefetched_apart(self):
        call = lambda *args: checkpoint(*args, use_reentrant=False)
        step = with_gradients(lambda *inputs: model(*inputs, call=call))
        inputs = [torch.randn(4, 4, requires_grad=True), *shards(6)]
        gm = bucketed(step, inputs, ["layers.0", "layers.1", "layers.2"])
        self.assertEqual(outline(gm), "GGwmmGwmmwmm" + "GGwmmmmGwmmmmwmmmm")

    def test_backward_graph_of_torch_compile_is_one_direction(self):
        outlines = []

        def compiler(gm, _):
            plan = ["layers.0", "layers.1"]
            manual_overlap_bucketing(gm, plan, module_stack_fn=module_stack)
            outlines.append(outline(gm).replace("m", ""))
            return gm

        backend = aot_autograd(
            fw_compiler=compiler, partition_fn=min_cut_rematerialization_partition
        )
        call = lambda *args: checkpoint(*args, use_reentrant=False)
        forward = torch.compile(
            lambda *inputs: model(*inputs, call=call), backend=backend, fullgraph=True
        )
        inputs = [torch.randn(4, 4, requires_grad=True), *shards(4)]
        self.assertEqual(
            with_gradients(forward)(*inputs), with_gradients(model)(*inputs)
        )
        self.assertEqual(outlines, ["GGww", "GGww"])

    def test_plans_may_nest_and_have_empty_entries(self):
        inputs = [torch.randn(4, 4), *shards(4)]
        for plan, count in [
            ([["layers.0", ["layers.1"]]], 1),
            (["layers"], 1),
            ([["layers.0", []], [], ("layers.1", "layers.1")], 2),
            (["layers.1"], 3),
            ([], 4),
        ]:
            self.assertEqual(len(calls(bucketed(model, inputs, plan), *GATHERS)), count)

    def test_bad_plans_are_reported(self):
        inputs = [torch.randn(4, 4), *shards(4)]
        with self.assertWarnsRegex(UserWarning, r"\['lyaers.1'\] match no node"):
            bucketed(model, inputs, [["layers.0", "lyaers.1"]])
        with self.assertRaisesRegex(ValueError, "'layers' and 'layers.1' overlap"):
            bucketed(model, inputs, ["layers", "layers.1"])
        for plan in ("layers", [0], [["layers.0", None]]):
            with self.assertRaisesRegex(TypeError, "bucket plan"):
                bucketed(model, inputs, plan)

    def test_what_is_never_merged(self):
        other = dist.new_group([0, 1])
        for name, function, count in [
            ("nothing", lambda a, b: (gather(a), gather(b * 2)), 1),
            ("groups", lambda a, b: (gather(a), gather(b, other)), 2),
            ("dtypes", lambda a, b: (gather(a), gather(b.double())), 2),
            ("dependency", lambda a, b: (gather(gather(a).sin()), gather(b)), 2),
            ("write", lambda a, b: (gather(a), a.add_(1), gather(b)), 2),
            ("write to view", lambda a, b: (gather(a), b[0].add_(1), gather(b)), 2),
            ("activation", lambda a, b: (gather(a), gather(a * b)), 2),
        ]:
            gm = bucketed(module("layer")(function), shards(2), ["layer"])
            self.assertEqual(len(calls(gm, *GATHERS)), count, name)

    def test_cast_is_not_delayed_past_a_write(self):
        def function(a, b):
            early, late = a.double(), b.double()
            a.add_(1)
            with module("layer"):
                return gather(early), gather(late)

        bucketed(function, shards(2), ["layer"])

    def test_prefetch_stays_behind_an_update_of_the_shard(self):
        def function(x, a, b, c, d):
            x = layer("layers.0", x, a, b)
            c.sub_(x[:2])
            return layer("layers.1", x, c[:], d)

        bucketed(function, [torch.randn(4, 4), *shards(4)], ["layers.0", "layers.1"])

    def test_shard_of_one_row_is_gathered_contiguous(self):
        function = module("layer")(lambda a, b: (gather(a).view(-1), gather(b)))
        gm = bucketed(function, [torch.randn(1, 4), torch.randn(2, 4)], ["layer"])
        self.assertEqual(len(calls(gm, *GATHERS)), 1)

    def test_overlap_can_be_pinned_for_inductor(self):
        gm = trace(model, torch.randn(4, 4), *shards(6))
        plan = ["layers.0", "layers.1", "layers.2"]
        manual_overlap_bucketing(gm, plan, True, module_stack)
        pinned = [
            node.args[0] for node in calls(gm, torch.ops.higher_order.control_deps)
        ]
        self.assertEqual(pinned, [(node,) for node in calls(gm, *GATHERS)[1:]])


def check_accumulated_gradients(device):
    def function(x, *totals):
        for i in range(3):
            with module(f"layers.{i}"):
                for total in totals[2 * i : 2 * i + 2]:
                    x = (x @ x).tanh()
                    total.add_(reduce(scatter(x * 2)))
        return x

    inputs = [torch.randn(4, 4, device=device), *torch.randn(6, 2, 4, device=device)]
    inputs = [x.clone() for x in inputs]
    gm = bucketed(function, inputs, ["layers.0", "layers.1", "layers.2"])
    TestCase().assertEqual(outline(gm), "mmS" + "mmSwR" + "mmSwRw" + "wRww")


def check_random_programs(device):
    operations = [
        lambda a, b: gather(a)[1:3],
        lambda a, b: gather(a.double())[1:3].float(),
        lambda a, b: scatter(torch.cat([a, b])),
        lambda a, b: reduce(a.t()),
        lambda a, b: a.add_(b.cos()),
        lambda a, b: a[0].mul_(0.5) + b,
        lambda a, b: a.t(),
        lambda a, b: (a @ b).tanh(),
    ]
    merged = 0
    for seed in range(25):

        def program(*inputs, seed=seed):
            rng, values = random.Random(seed), list(inputs)
            for i in range(20):
                operation = rng.choices(operations, [3, 2, 3, 2, 1, 1, 1, 1])[0]
                with module(f"layers.{i // 10}"):
                    a, b = rng.choices(values, k=2)
                    values.append(operation(a.contiguous(), b))
            return values

        inputs = [torch.randn(2, 2, device=device) for _ in range(4)]
        gm = bucketed(program, inputs, ["layers.0", "layers.1"])
        merged += outline(trace(program, *inputs)).count("w") - outline(gm).count("w")
    TestCase().assertGreater(merged, 50)


def check_on_ranks(device):
    torch.manual_seed(dist.get_rank())
    check_accumulated_gradients(device)
    check_random_programs(device)


class TestModuleBucketingOnRanks(TestCase):
    def test_reductions_and_random_programs(self, device):
        run_on_ranks(2, device, check_on_ranks)


instantiate_device_type_tests(
    TestModuleBucketingOnRanks, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
