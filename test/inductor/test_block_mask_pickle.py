# Owner(s): ["module: flex attention"]

import copy
import copyreg
import io
import pickle
import random
import subprocess
import sys
import tempfile

import torch
import torch.utils._pytree as pytree
from torch._dynamo.test_case import run_tests, TestCase
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention.flex_attention import (
    and_masks,
    BlockMask,
    create_block_mask,
    create_mask,
    flex_attention,
    noop_mask,
    or_masks,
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
    by_closure,
    by_partial,
    document_mask,
    WAYS_TO_CAPTURE,
)
from torch.testing._internal.common_utils import TEST_WITH_SLOW
from torch.utils.data import DataLoader


def saved_and_loaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **{"weights_only": True, **options})


def table_of(mask):
    return create_mask(mask.mask_mod, 2, 2, *mask.seq_lengths, mask.kv_indices.device)


def collate(rows):
    return document_mask(torch.stack(rows))


def needs_numpy(b, h, i, j):
    return i >= j + int(LIMIT.numpy()[0])


LIMIT = torch.ones(1)


class Reduced:
    """Pickles as the given call."""

    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


class TestBlockMaskPickle(TestCase):
    def setUp(self):
        super().setUp()
        self.ids = document_ids("cpu", 3, 5, length=8)
        self.mask = document_mask(self.ids)

    def test_every_way_to_capture_round_trips(self):
        for hold in WAYS_TO_CAPTURE:
            mask = document_mask(self.ids, hold)
            for loaded in (saved_and_loaded(mask), pickle.loads(pickle.dumps(mask))):
                self.assertEqual(loaded.as_tuple()[:-1], mask.as_tuple()[:-1])
                self.assertEqual(table_of(loaded), table_of(mask), msg=hold.__name__)

    def test_map_location(self):
        self.assertTrue(
            table_of(saved_and_loaded(self.mask, map_location="meta")).is_meta
        )

    def test_loading_needs_no_import(self):
        with tempfile.NamedTemporaryFile() as file:
            torch.save(self.mask, file.name)
            script = "import sys, torch; print(torch.load(sys.argv[1]).shape)"
            printed = subprocess.check_output([sys.executable, "-c", script, file.name])
        self.assertEqual(printed.decode().strip(), "(2, 1, 8, 8)")

    def test_functions_that_pickle_can_carry_stay_as_they_are(self):
        mask = document_mask(self.ids, by_partial)
        self.assertIs(
            pickle.loads(pickle.dumps(mask)).mask_mod.func, mask.mask_mod.func
        )
        self.assertIs(copy.copy(self.mask).mask_mod, self.mask.mask_mod)
        for mask_mod in (noop_mask, self.mask[0].mask_mod):
            self.mask.mask_mod = mask_mod
            self.assertIs(saved_and_loaded(self.mask).mask_mod, mask_mod)

    def test_function_that_cannot_be_traced(self):
        self.mask.mask_mod = needs_numpy
        self.assertIs(
            saved_and_loaded(self.mask, weights_only=False).mask_mod, needs_numpy
        )
        self.mask.mask_mod = lambda b, h, i, j: needs_numpy(b, h, i, j)
        with self.assertRaisesRegex(
            pickle.PicklingError, "not plain tensor operations"
        ):
            saved_and_loaded(self.mask)

    def test_pickle_of_the_plain_attributes_still_loads(self):
        state = dict(vars(document_mask(self.ids, by_partial)))
        old = Reduced(copyreg._reconstructor, (BlockMask, object, None), state)
        self.assertEqual(table_of(pickle.loads(pickle.dumps(old))), table_of(self.mask))

    def format_1(self, steps, version=1):
        rebuild, (_, attributes, *_) = self.mask.__reduce_ex__(2)
        program = (4, steps, ("register", 4 + len(steps)))
        return Reduced(rebuild, (version, attributes, (program, [self.ids]), None))

    def test_format_1(self):
        b, q, kv, ids = (("register", i) for i in (0, 2, 3, 4))
        steps = (
            ("aten.index.Tensor", (ids, ("list", b, q)), ()),
            ("aten.index.Tensor", (ids, ("list", b, kv)), ()),
            ("aten.eq.Tensor", (("register", 5), ("register", 6)), ()),
        )
        self.assertEqual(
            table_of(saved_and_loaded(self.format_1(steps))), table_of(self.mask)
        )
        with self.assertRaisesRegex(ValueError, "format 2.*Upgrade"):
            saved_and_loaded(self.format_1(steps, version=2))

    def test_file_can_hold_only_tensor_operations(self):
        for step in (
            ("aten.from_file.default", (("str", "weights.bin"),), ()),
            ("aten._print.default", (), ()),
            ("prims.add.default", (1, 1), ()),
            ("aten.add.op", (), ()),
            ("aten.add.Tensor", (("torch", "load"), 1), ()),
            ("aten.add.Tensor", (("register", 9), 1), ()),
            ("eval",),
        ):
            with self.assertRaisesRegex(ValueError, "not a tensor operation"):
                saved_and_loaded(self.format_1((step,)))

    def test_masks_from_a_dataloader_worker_share_one_graph(self):
        ids, qkv = (
            document_ids("cpu", 100, 128, 7, 200),
            make_qkv("cpu", requires_grad=False),
        )
        loader = DataLoader(
            list(ids), 2, collate_fn=collate, num_workers=1, timeout=120
        )
        counter = CompileCounterWithBackend("eager")
        attend = torch.compile(flex_attention, backend=counter, fullgraph=True)
        for mask, rows in zip(loader, ids.split(2), strict=True):
            assert_near(
                attend(*qkv, block_mask=mask), dense_attention(*qkv, by_closure(rows))
            )
        self.assertEqual(counter.frame_count, 1)


def draw_mask_mod(draw, device, length):
    ids = document_ids(device, *draw.sample(range(length), 2), length=length)
    prefixes = torch.tensor(draw.sample(range(length), 2), device=device)
    offset, width = (
        torch.tensor(draw.randrange(50), device=device),
        draw.randrange(1, 200),
    )
    others = [
        lambda b, h, i, j: i + offset >= j,
        lambda b, h, i, j, width=width: (i - j).abs() < width * (h + 1),
        lambda b, h, i, j: j < prefixes[b],
        lambda b, h, i, j: (i - j) % 3 != torch.div(j, 50, rounding_mode="floor"),
        lambda b, h, i, j: torch.where(ids[0, j] > 0, i / ids.size(1), 0.75) > 0.5,
    ]
    mask_mod = draw.choice(WAYS_TO_CAPTURE)(ids)
    for other in draw.sample(others, draw.randrange(3)):
        mask_mod = draw.choice([and_masks, or_masks])(mask_mod, other)
    return mask_mod


@allow_cpu_gradients()
class TestChainsOfTransforms(TestCase):
    def test_always_match_dense_attention(self, device):
        def clone_leaves(mask):
            return pytree.tree_map(torch.clone, mask)

        transforms = [
            clone_leaves,
            copy.copy,
            copy.deepcopy,
            saved_and_loaded,
            lambda mask: pickle.loads(pickle.dumps(mask)),
            lambda mask: mask.to("cpu").to(device),
            torch.compile(clone_leaves, backend="eager", fullgraph=True),
        ]
        for seed in range(30 if TEST_WITH_SLOW else 5):
            torch._dynamo.reset()
            draw = random.Random(seed)
            length = draw.choice([130, 256])
            mask_mod = draw_mask_mod(draw, device, length)
            qkv = make_qkv(device, length=length)
            expected = dense_attention(*qkv, mask_mod)

            original = mask = create_block_mask(mask_mod, 2, 2, length, length, device)
            for transform in draw.choices(transforms, k=3):
                mask = transform(mask)
            mask = clone_leaves(mask)
            for leaf in pytree.tree_leaves(original):
                leaf.zero_()  # anything left behind now gives a wrong result
            is_lowered = self.device_type == "cuda" and seed < (
                3 if TEST_WITH_SLOW else 1
            )
            backend = "inductor" if is_lowered else "eager"
            attend = torch.compile(
                flex_attention, backend=backend, fullgraph=True, dynamic=seed % 5 == 4
            )
            with self.subTest(seed=seed):
                assert_near_with_grads(attend(*qkv, block_mask=mask), expected, qkv)


instantiate_device_type_tests(
    TestChainsOfTransforms, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
