# Owner(s): ["module: flex attention"]

"""torch.load(weights_only=True) refuses an edited mask, or returns one that is harmless."""

import functools
import io
import json
import os
import random
import resource
import signal

import torch
import torch.utils._pytree as pytree
from torch.nn.attention.flex_attention import create_block_mask, create_mask
from torch.testing._internal.common_utils import run_tests, TEST_WITH_SLOW, TestCase


LENGTH = 16
IDS = torch.arange(LENGTH) // 5
OFFSET = torch.tensor([2])
QUERY, KEY, TABLE = (("register", k) for k in (2, 3, 4))


def busy(b, h, i, j):
    near = torch.where(IDS[i] > 0, (i - j).abs() / 2, 1.5) < IDS.sum()
    return ((i >> 1) + OFFSET[0] >= j.clamp(1, 9)) & near & (IDS[i] == IDS[j])


def in_rows(b, h, i, j, shape):
    return i // shape[1] == torch.div(j, IDS.size(0), rounding_mode="trunc")


def build(mask_mod=busy):
    return create_block_mask(mask_mod, None, None, LENGTH, LENGTH, "cpu", 4)


def pairs(mask):
    return create_mask(mask.mask_mod, 1, 1, LENGTH, LENGTH, "cpu")


class Reduced:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def load(value, weights_only=True):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)


def edited(*steps, **attributes):
    """A causal mask that also takes ``steps``. The first of them writes register 6."""
    rebuild, (version, stored, _, subclass) = build().__reduce_ex__(2)
    steps = (("aten.ge.Tensor", (QUERY, KEY), ()), *steps)
    mask_mod = ((4, steps, ("register", 5)), [IDS])
    return Reduced(rebuild, (version, stored | attributes, mask_mod, subclass))


def step(name, *args):
    return f"aten.{name}", args, ()


def mutated(draw, value, operations):
    """Changes one part of nested tuples, lists and dicts."""
    if isinstance(value, dict) and draw.random() < 0.97:
        name = draw.choice(list(value))
        return value | {name: mutated(draw, value[name], operations)}
    if isinstance(value, (tuple, list)) and value and draw.random() < 0.9:
        k = draw.randrange(len(value))
        parts = [*value[:k], mutated(draw, value[k], operations), *value[k + 1 :]]
        return type(value)(parts)
    if isinstance(value, str) and value.startswith("aten."):
        return draw.choice(operations)
    number = draw.choice([-(2**63), -1, 0, 1, 2, 5, 9, 2**20, 2**31, 2**40, 2**70])
    if isinstance(value, torch.Tensor) and draw.random() < 0.8:
        wrong = torch.full_like(value, max(min(number, 2**31 - 1), -5))
        wide = value.flatten()[0].expand(2**20, 2**20)
        return draw.choice([wrong, wide, value[None], value.float(), value[..., :0]])
    return draw.choice(
        [number, number, ("list", number, number), ("register", number)]
        + [None, "load", (), ("float", "nan"), ("torch", "float64"), (value, value)]
    )


def fuzz(seeds):
    """Returns how many files were opened and used."""
    rebuild, (version, attributes, (program, inputs), _) = build().__reduce_ex__(2)
    names = (
        "ones arange repeat expand cat index div pow view topk roll from_file".split()
    )
    operations = [
        f"aten.{name}.{overload}"
        for name in names
        for overload in getattr(torch.ops.aten, name).overloads()
    ]
    used = 0
    for seed in seeds:
        draw = random.Random(seed)
        parts = [attributes, program[1], program[1], program, inputs]
        k = draw.randrange(len(parts))
        parts[k] = mutated(draw, parts[k], operations)
        changed = (4, parts[k], program[2]) if k in (1, 2) else parts[3]
        try:
            mask = load(
                Reduced(rebuild, (version, parts[0], (changed, parts[4]), None))
            )
        except ValueError:
            continue
        mask.to_dense()
        try:
            pairs(mask)
        except (RuntimeError, IndexError) as error:
            if "allocate" in str(error):
                raise
            continue  # as for any function that looks up out of range, or divides by zero
        used += 1
    return used


class TestUntrustedMasks(TestCase):
    def assert_refused(self, value, cause):
        with self.assertRaisesRegex(ValueError, f"{cause}.*weights_only=False"):
            load(value)

    def test_ordinary_masks_open(self):
        self.assertEqual(pairs(load(build())), pairs(build()))
        self.assertEqual(pairs(load(edited()))[0, 0], torch.ones(16, 16).tril() > 0)

    def test_a_checkpoint_may_also_hold_what_the_mask_reads(self):
        shape = torch.Size([4, 8])
        mask = build(functools.partial(in_rows, shape=shape))
        self.assertEqual(pairs(load([shape, mask])[1]), pairs(mask))

    def test_only_pure_operators_are_accepted(self):
        for impure in (
            step("chr.default", 120),
            step("manual_seed.default", 1),
            step("rand.default", ("list", 1)),
            step("as_strided.default", TABLE, ("list", 1), ("list", 1), 2**40),
            step("_unsafe_index.Tensor", TABLE, ("list", QUERY)),
            step("add.out", QUERY, KEY),
        ):
            self.assert_refused(edited(impure), "listed as pure")
        self.assert_refused(edited(step("add_.Tensor", TABLE, 1)), "overwrites")

    def test_a_trusted_file_may_use_any_operator(self):
        mask = build(lambda b, h, i, j: torch.special.i0(i / 8) > j)
        self.assert_refused(mask, "aten.i0.default")
        self.assertEqual(pairs(load(mask, weights_only=False)), pairs(mask))

    def test_size_and_allocations_are_limited(self):
        self.assert_refused(edited(step("ones.default", ("list", 2**33))), "allocates")
        per_pair = step("repeat.default", ("register", 5), ("list", 4096))
        self.assert_refused(edited(per_pair), "for each pair")
        self.assert_refused(edited(*[step("neg.default", KEY)] * 1024), "1024 steps")
        nested = 1
        for _ in range(60):
            nested = ("list", nested, nested)
        self.assert_refused(edited(step("ones.default", nested)), "nests lists")

    def test_tables_and_attributes_are_checked(self):
        mask = build()
        for cause, attributes in [
            ("outside", {"kv_indices": mask.kv_indices + 4}),
            ("outside", {"q_indices": mask.q_indices - 4}),
            ("counts entries", {"kv_num_blocks": mask.kv_num_blocks + 5}),
            ("do not fit", {"kv_indices": mask.kv_indices.float()}),
            ("BLOCK_SIZE", {"BLOCK_SIZE": (0, 4)}),
            ("too short", {"seq_lengths": (16, 2**30)}),
            ("does not back", {"extra": IDS[0].expand(2**40)}),
            ("own", {"to_dense": 1}),
            ("own", {"__class__": 1}),
        ]:
            self.assert_refused(edited(**attributes), cause)

    def test_a_tree_spec_gets_the_same_check(self):
        dumped = pytree.treespec_dumps(pytree.tree_structure(build()))
        self.assertTrue(pytree.treespec_loads(dumped) == pytree.tree_structure(build()))
        for old, new in (("aten.abs.", "aten.from_file."), ("BLOCK_SIZE", "to_dense")):
            self.assertIn(old, dumped)
            with self.assertRaisesRegex(ValueError, "cannot be opened safely"):
                pytree.treespec_loads(dumped.replace(old, new))

    def test_fuzzed_files_under_a_cap_on_time_and_memory(self):
        seeds = range(5000 if TEST_WITH_SLOW else 300)
        fuzz(seeds[:1])  # Imports do not count.
        with open("/proc/self/statm") as file:
            limit = int(file.read().split()[0]) * resource.getpagesize() + 2**29
        reader, writer = os.pipe()
        if not (child := os.fork()):
            try:
                torch.set_num_threads(1)
                resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
                signal.signal(signal.SIGVTALRM, signal.SIG_DFL)
                signal.setitimer(signal.ITIMER_VIRTUAL, 20 + len(seeds) / 10)
                os.write(writer, json.dumps(fuzz(seeds)).encode())
            except BaseException as error:
                os.write(writer, json.dumps(repr(error)[:1000]).encode())
            finally:
                os._exit(0)
        os.close(writer)
        with open(reader) as pipe:
            answer = pipe.read()
        self.assertEqual(os.waitpid(child, 0)[1], 0, "it crashed or ran out of time")
        used = json.loads(answer)
        self.assertIsInstance(used, int)
        self.assertTrue(0 < used < len(seeds) / 2)


if __name__ == "__main__":
    run_tests()
