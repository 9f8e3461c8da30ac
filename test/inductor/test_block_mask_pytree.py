# Owner(s): ["module: flex attention"]

import collections
import copy
import types
from contextlib import ExitStack

import torch
import torch.utils._pytree as pytree
from torch._dynamo.functional_export import dynamo_graph_capture_for_export
from torch._dynamo.test_case import run_tests, TestCase
from torch._dynamo.testing import CompileCounterWithBackend
from torch._functorch.aot_autograd import (
    aot_compile_joint_with_descriptors,
    aot_export_joint_with_descriptors,
)
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import (
    BlockMask,
    create_block_mask,
    create_mask,
    flex_attention,
)
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    allow_cpu_gradients,
    assert_near,
    assert_near_with_grads,
    dense_attention,
    document_ids,
    make_qkv,
)
from torch.testing._internal.common_mask_mods import (
    by_bound_method,
    by_closure,
    by_global,
    by_module_buffer,
    by_nested_masks,
    document_mask,
    WAYS_TO_CAPTURE,
)
from torch.testing._internal.common_ranks import run_on_ranks
from torch.testing._internal.common_utils import parametrize


def mask_for(mask_mod, length=8):
    return create_block_mask(mask_mod, 2, None, length, length, "cpu")


def table_of(mask):
    return create_mask(mask.mask_mod, 2, 1, *mask.seq_lengths, mask.kv_indices.device)


class Attention(torch.nn.Module):
    def forward(self, q, k, v, block_mask):
        return flex_attention(q, k, v, block_mask=block_mask)


def register_as_trainers_do(device):
    pytree.register_pytree_node(
        BlockMask,
        BlockMask._flatten,
        BlockMask._unflatten,
        flatten_with_keys_fn=BlockMask._flatten_with_keys,
        serialized_type_name="torch.nn.attention.flex_attention.BlockMask",
    )
    ids = document_ids("cpu", 3, 5, length=8)
    mask = mask_for(lambda b, h, i, j, ids=ids: ids[b, i] == ids[b, j])
    assert any(leaf is ids for leaf in pytree.tree_leaves(mask))


def register_another_way(device):
    pytree.register_pytree_node(
        BlockMask, lambda mask: ([], mask), lambda _, mask: mask
    )
    assert pytree.tree_leaves(mask_for(lambda b, h, i, j: i >= j)) == []


class TestBlockMaskLeaves(TestCase):
    def setUp(self):
        super().setUp()
        self.first = document_ids("cpu", 3, 5, length=8)
        self.second = document_ids("cpu", 1, 7, length=8)

    def test_a_mask_is_not_a_leaf(self):
        leaves = pytree.tree_leaves(mask_for(by_closure(self.first)))
        self.assertTrue(all(isinstance(leaf, torch.Tensor) for leaf in leaves))
        self.assertIs(leaves[-1], self.first)

    def test_every_way_to_capture_takes_other_tensors(self):
        expected = table_of(mask_for(by_closure(self.second)))
        for hold in WAYS_TO_CAPTURE:
            with self.subTest(hold.__name__):
                first = mask_for(hold(self.first))
                spec = pytree.tree_structure(first)
                leaves, other_spec = pytree.tree_flatten(mask_for(hold(self.second)))
                self.assertTrue(spec == other_spec and hash(spec) == hash(other_spec))
                self.assertEqual(
                    len(leaves), 10
                )  # eight tables, the extent and the ids
                rebuilt = pytree.tree_unflatten(leaves, copy.deepcopy(spec))
                self.assertEqual(table_of(rebuilt), expected)
                self.assertTrue(pytree.tree_structure(rebuilt) == spec)
                self.assertNotEqual(table_of(first), expected)

    def test_masks_that_compute_different_things_have_different_specs(self):
        class Window:
            def __init__(self, width):
                self.width = width

            def __call__(self, b, h, i, j):
                return i - j < getattr(self, "wid" + "th".lower())

        def in_class(width):
            config = type("Config", (), {"width": width})
            return lambda b, h, i, j: i - j < config.width

        def in_module(width):
            config = types.ModuleType("config")
            config.width = width
            return lambda b, h, i, j: i - j < config.width

        def in_mapping(width):
            config = collections.OrderedDict(width=width)
            return lambda b, h, i, j: i - j < config["width"]

        makers = [
            lambda width: lambda b, h, i, j: i - j < width,
            lambda width: lambda b, h, i, j, width=width: i - j < width,
            lambda width: eval("lambda b, h, i, j: i - j < WIDTH", {"WIDTH": width}),
            Window,
            in_class,
            in_module,
            in_mapping,
        ]
        for make in makers:
            specs = [
                pytree.tree_structure(mask_for(make(w))) for w in (1, 2, 1.0, True)
            ]
            self.assertFalse(any(spec == specs[0] for spec in specs[1:]), make)

    def test_one_tensor_captured_twice_is_not_two_tensors(self):
        def mask(left, right):
            return mask_for(lambda b, h, i, j: left[b, i] == right[b, j])

        aliased = pytree.tree_structure(mask(self.first, self.first))
        self.assertFalse(
            aliased == pytree.tree_structure(mask(self.first, self.second))
        )

    def test_recursive_function(self):
        ids = self.first

        def mask_mod(b, h, i, j, depth=2):
            return mask_mod(b, h, j, i, depth - 1) if depth else ids[b, i] <= ids[b, j]

        mask = mask_for(mask_mod)
        negated = pytree.tree_map(lambda t: -t if t is ids else t, mask)
        self.assertEqual(table_of(negated), table_of(mask).mT)

    def test_round_trip_keeps_the_function_and_added_attributes(self):
        mask = mask_for(by_closure(self.first))
        mask.name, mask.positions = "packed", torch.arange(8)
        same = pytree.tree_map(lambda t: t, mask)
        self.assertIs(same.mask_mod, mask.mask_mod)
        doubled = pytree.tree_map(lambda t: 2 * t, mask)
        self.assertEqual(
            (doubled.name, doubled.positions), ("packed", 2 * mask.positions)
        )

    def test_leaves_need_not_be_tensors(self):
        leaves, spec = pytree.tree_flatten(mask_for(by_closure(self.first)))
        names = [str(i) for i in range(len(leaves))]
        self.assertEqual(pytree.tree_leaves(pytree.tree_unflatten(names, spec)), names)

    def test_private_methods_still_round_trip(self):
        mask = mask_for(by_closure(self.first))
        rebuilt = BlockMask._unflatten(*mask._flatten())
        self.assertEqual(rebuilt.as_tuple()[:-1], mask.as_tuple()[:-1])
        self.assertEqual(table_of(rebuilt), table_of(mask))

    def test_flattening_changes_nothing(self):
        mask = mask_for(by_closure(self.first))
        before = dict(vars(mask))
        pytree.tree_flatten(mask)
        self.assertEqual(vars(mask).keys(), before.keys())
        self.assertEqual(torch.func.grad(lambda x, _: x * x)(torch.ones(()), mask), 2)

    def test_every_key_path_resolves(self):
        tree = {"mask": mask_for(by_closure(self.first))}
        for path, leaf in pytree.tree_leaves_with_path(tree):
            self.assertIs(pytree.key_get(tree, path), leaf)

    def test_a_cast_does_not_round_the_captures(self):
        times = 1000 + torch.arange(8.0)
        mask = mask_for(lambda b, h, i, j: times[i] >= times[j])

        def cast_table(mask):
            cast = lambda t: t.bfloat16() if t.is_floating_point() else t
            return table_of(pytree.tree_map(cast, mask))

        for function in (cast_table, make_fx(cast_table)(mask)):
            self.assertEqual(function(mask), table_of(mask))

    def test_an_opaque_mask_equals_only_itself(self):
        def opaque(ids):
            queue = collections.deque([ids])
            return mask_for(lambda b, h, i, j: queue[0][b, i] == queue[0][b, j])

        first, second = opaque(self.first), opaque(self.second)
        spec = pytree.tree_structure(first)
        self.assertTrue(spec == pytree.tree_structure(first))
        self.assertFalse(spec == pytree.tree_structure(second))
        self.assertIs(pytree.tree_map(torch.clone, first).mask_mod, first.mask_mod)
        first.mask_mod = second.mask_mod
        self.assertFalse(spec == pytree.tree_structure(first))

    def test_another_mask_s_leaves_are_no_cast(self):
        def ordered(times):
            return mask_for(lambda b, h, i, j: times[i] >= times[j])

        first, second = ordered(torch.arange(8) // 3), ordered(torch.arange(8) / 8)
        taken = pytree.tree_map(lambda _, leaf: leaf, first, second)
        self.assertEqual(table_of(taken), table_of(second))

    def test_strict_export_can_return_a_mask(self):
        class Builder(torch.nn.Module):
            def forward(self, ids):
                return mask_for(by_closure(ids + 1))

        program = torch.export.export(Builder(), (self.first,), strict=True)
        mask, expected = program.module()(self.second), Builder()(self.second)
        self.assertEqual(mask.as_tuple()[:-1], expected.as_tuple()[:-1])
        self.assertEqual(table_of(mask), table_of(expected))

    def test_users_can_still_register_it(self):
        run_on_ranks(1, "cpu", register_as_trainers_do)
        run_on_ranks(1, "cpu", register_another_way)


@allow_cpu_gradients()
class TestBlockMaskTracing(TestCase):
    def assert_follows_a_new_mask(self, device, trace, hold=by_closure):
        qkv = make_qkv(device)
        first, second = document_ids(device, 100, 128), document_ids(device, 128, 30)
        attend = trace(qkv, document_mask(first, hold))
        out = attend(*qkv, document_mask(second, hold))
        assert_near_with_grads(out, dense_attention(*qkv, by_closure(second)), qkv)

    @parametrize("strict", [False, True])
    def test_export(self, device, strict):
        def trace(qkv, mask):
            return torch.export.export(
                Attention(), (*qkv, mask), strict=strict
            ).module()

        for hold in (by_nested_masks, by_bound_method, by_global):
            self.assert_follows_a_new_mask(device, trace, hold)

    @parametrize("tracing_mode", ["real", "fake", "symbolic"])
    def test_make_fx(self, device, tracing_mode):
        def trace(qkv, mask):
            attend = lambda q, k, v, mask: flex_attention(q, k, v, block_mask=mask)
            return make_fx(attend, tracing_mode=tracing_mode)(*qkv, mask)

        self.assert_follows_a_new_mask(device, trace)

    def test_joint_export(self, device):
        def trace(qkv, mask):
            with ExitStack() as stack:
                joint = aot_export_joint_with_descriptors(
                    stack, Attention(), (*qkv, mask)
                )
                return aot_compile_joint_with_descriptors(joint)

        self.assert_follows_a_new_mask(device, trace)

    def test_dynamo_graph_capture(self, device):
        def trace(qkv, mask):
            return dynamo_graph_capture_for_export(Attention())(*qkv, mask)

        self.assert_follows_a_new_mask(device, trace)

    @parametrize("strict", [False, True])
    def test_export_with_dynamic_lengths(self, device, strict):
        def example(length):
            ids = document_ids(device, 100, 200, length=length)
            mask_mod = lambda b, h, i, j: (ids[b, i] == ids[b, j]) | (
                j < ids.size(1) // 4
            )
            mask = create_block_mask(mask_mod, 2, None, length, length, device)
            return (*make_qkv(device, length=length, requires_grad=False), mask)

        shapes = torch.export.AdditionalInputs()
        shapes.add(example(520))
        program = torch.export.export(
            Attention(), example(300), dynamic_shapes=shapes, strict=strict
        )
        *qkv, mask = example(700)
        assert_near(program.module()(*qkv, mask), dense_attention(*qkv, mask.mask_mod))

    def test_traced_graphs_refuse_another_function(self, device):
        qkv = make_qkv(device)
        traced, other = (
            create_block_mask(mask_mod, None, None, 256, 256, device)
            for mask_mod in (lambda b, h, i, j: i >= j, lambda b, h, i, j: i <= j)
        )
        for module in (
            torch.export.export(Attention(), (*qkv, traced)).module(),
            make_fx(lambda *args: Attention()(*args))(*qkv, traced),
        ):
            with self.assertRaisesRegex((ValueError, RuntimeError), "mask_mod"):
                module(*qkv, other)

    def test_tree_map_inside_compile(self, device):
        def swap_rows(mask):
            return pytree.tree_map(lambda t: t.flip(0), mask)

        def attend(q, k, v, mask):
            swapped = swap_rows(mask)
            return flex_attention(q, k, v, block_mask=swapped), swapped

        qkv = make_qkv(device, requires_grad=False)
        for hold in (by_nested_masks, by_module_buffer):
            torch._dynamo.reset()
            counter = CompileCounterWithBackend("eager")
            compiled = torch.compile(attend, backend=counter, fullgraph=True)
            for cuts in ((100, 128), (7, 200)):
                ids = document_ids(device, *cuts)
                out, swapped = compiled(*qkv, document_mask(ids, hold))
                expected = dense_attention(*qkv, by_closure(ids.flip(0)))
                assert_near(out, expected)
                assert_near(flex_attention(*qkv, block_mask=swapped), expected)
            self.assertEqual(counter.frame_count, 1)

    def test_mask_built_inside_compile_passes_through_pytree_calls(self, device):
        @torch.compile(backend="eager", fullgraph=True, dynamic=True)
        def attend(q, k, v, ids):
            length = ids.size(1)
            mask = create_block_mask(
                by_closure(ids + 1), 2, None, length, length, ids.device
            )
            mask = pytree.tree_map(torch.clone, pytree.tree_map(lambda t: t, mask))
            return flex_attention(q, k, v, block_mask=mask)

        qkv, ids = make_qkv(device, requires_grad=False), document_ids(device, 100, 128)
        assert_near(attend(*qkv, ids), dense_attention(*qkv, by_closure(ids)))

    def test_rebuilt_masks_do_not_recompile(self, device):
        qkv = make_qkv(device, requires_grad=False)
        for hold in WAYS_TO_CAPTURE:
            torch._dynamo.reset()
            counter = CompileCounterWithBackend("eager")
            attend = torch.compile(Attention(), backend=counter, fullgraph=True)
            for cuts in ((100, 128), (7, 200)):
                ids = document_ids(device, *cuts)
                mask = pytree.tree_map(torch.clone, document_mask(ids, hold))
                assert_near(attend(*qkv, mask), dense_attention(*qkv, by_closure(ids)))
            self.assertEqual(counter.frame_count, 1, hold.__name__)


instantiate_device_type_tests(TestBlockMaskTracing, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
