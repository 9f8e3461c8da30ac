# Owner(s): ["module: flex attention"]

"""Whatever a mask_mod holds, handling its batch or its model does not change its pairs."""

import collections
import copy
import dataclasses
import functools
import io
import operator
import pickle
import random
import threading
import types
import weakref

import torch
import torch.utils._pytree as pytree
from torch.nn.attention.flex_attention import create_block_mask, create_mask
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    TEST_WITH_SLOW,
    TestCase,
)
from torch.utils.checkpoint import checkpoint


LENGTH = 24


class Sentinel:
    pass


CAUSAL = Sentinel()

# Each of these holds a value in its own way, and ``get`` gives it back.


class Cycle:
    def __init__(self, value):
        self.state = collections.OrderedDict(value=value)
        self.state["child"] = collections.OrderedDict(parent=self.state, owner=self)

    def get(self):
        return self.state["child"]["parent"]["value"]


class Slots:
    __slots__ = ("value", "empty", "__weakref__")

    def __init__(self, value):
        self.value = value

    def get(self):
        return self.value


class Property(Slots):
    @property
    def current(self):
        return super().get()

    @property
    def broken(self):
        raise AssertionError("nothing reads this")

    def get(self):
        return self.current


class Module(torch.nn.Module):
    def __init__(self, value):
        super().__init__()
        self.unread = torch.nn.Linear(2, 2)
        if isinstance(value, torch.Tensor):
            self.register_buffer("value", value)
        else:
            self.value = value

    def get(self):
        return getattr(self, "value", None)


class WeakProxy:
    def __init__(self, value):
        self.owner = Slots(value)
        self.proxy = weakref.proxy(self.owner)

    def get(self):
        return self.proxy.value


class Forwarding:
    def __init__(self, value):
        self.inner = Slots(value)

    def __getattr__(self, name):
        if name == "inner":
            raise AttributeError(name)
        return getattr(self.inner, name)


class LongList:
    def __init__(self, value):
        self.items, self.place = [*range(3000), value], 2999

    def get(self):
        return self.items[self.place + 1]


class LargeDict:
    def __init__(self, value):
        self.items = {str(k): [k] for k in range(500)} | {"value": value}

    def get(self):
        return self.items.get("value")


class Iterated:
    def __init__(self, value):
        self.items = [None, value]

    def get(self):
        return next(item for item in self.items if item is not None)


class Finalizer(Slots):
    def __del__(self):
        self.value.clear()

    def __init__(self, value):
        self.value = [value]

    def get(self):
        return self.value[0]


class Locked:
    def __init__(self, value):
        self.lock, self.items = threading.Lock(), collections.deque([value])

    def get(self):
        return self.items[0]


class ComputedName:
    def __init__(self, value):
        self.holder, self.name = types.SimpleNamespace(value=value), "VALUE"

    def get(self):
        return getattr(self.holder, self.name.lower())


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object

    def get(self):
        return self.value


class Named(collections.namedtuple("Named", "value")):
    __slots__ = ()

    def get(self):
        return self.value


HOLDERS = [
    *(Cycle, Slots, Property, Module, WeakProxy, Forwarding, LongList, LargeDict),
    *(Iterated, Finalizer, Locked, ComputedName, Frozen, Named),
]


def allows(ids, times, width, kind, b, h, i, j):
    ids, times = ids.get().get(), times.get()
    in_order = times[i] >= times[j] if kind.get() is CAUSAL else i >= 0
    return (ids[i] == ids[j]) & (i - j < width.get()) & in_order


def draw_mask_mod(draw):
    """The function, and its pairs."""
    ids = torch.arange(LENGTH) // draw.randrange(5, 12)
    # In 16 bits these would all be equal.
    times = 1 + torch.arange(LENGTH) / 2**20
    width = draw.randrange(2, 6)
    hold = lambda value: draw.choice(HOLDERS)(value)
    held = hold(hold(ids)), hold(times), hold(width), hold(CAUSAL)
    first, second, third, fourth = held
    mask_mod = draw.choice(
        [
            functools.partial(allows, *held),
            lambda b, h, i, j: allows(first, second, third, fourth, b, h, i, j),
            lambda b, h, i, j, held=held: allows(*held, b, h, i, j),
        ]
    )
    return mask_mod, (ids[:, None] == ids).tril().triu(1 - width)


def pairs(mask):
    return create_mask(mask.mask_mod, 1, 1, LENGTH, LENGTH, "cpu")[0, 0]


def build(mask_mod):
    return create_block_mask(mask_mod, None, None, LENGTH, LENGTH, "cpu")


def mapped(function):
    return lambda mask: pytree.tree_map_only(torch.Tensor, function, {"x": mask})["x"]


def through_checkpoint(mask):
    x = torch.ones(2, requires_grad=True)
    checkpoint(lambda x, mask: 2 * x, x, mask, use_reentrant=False).sum().backward()
    return mask


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def pickled(value):
    return pickle.loads(pickle.dumps(value))


ON_A_BATCH = [
    mapped(torch.clone),
    mapped(torch.Tensor.detach),
    mapped(lambda x: x.bfloat16() if x.is_floating_point() else x),
    through_checkpoint,
    operator.methodcaller("to", "cpu"),
    copy.copy,
]
ON_A_MODEL = [copy.deepcopy, pickled, saved_and_loaded]


def accepts(action, value):
    try:
        action(value)
    except (AttributeError, TypeError, pickle.PicklingError):
        return False
    return True


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("ids", torch.arange(LENGTH) // 5)
        self.mask = build(self.same_document)

    def same_document(self, b, h, i, j):
        return self.ids[i] == self.ids[j]


@instantiate_parametrized_tests
class TestDrawnClosures(TestCase):
    @parametrize("batch", range(10 if TEST_WITH_SLOW else 1))
    def test_pairs_never_change(self, batch):
        for seed in range(100 * batch, 100 * batch + 100):
            draw = random.Random(seed)
            mask_mod, expected = draw_mask_mod(draw)
            original = mask = build(mask_mod)
            attributes = dict(vars(original))
            for action in draw.choices(ON_A_BATCH + ON_A_MODEL, k=3):
                if action in ON_A_BATCH:
                    mask = action(mask)
                # A mask with no methods of its own for this would go where its function does.
                elif accepts(action, mask.mask_mod):
                    model = torch.nn.Module()
                    model.mask = mask
                    mask = action(model).mask
                self.assertEqual(pairs(mask), expected, f"seed {seed}, {action}")
            self.assertEqual(pairs(original), expected, f"seed {seed}")
            self.assertEqual(vars(original).keys(), attributes.keys())

    def test_a_sentinel_in_a_closure_keeps_its_identity(self):
        causal = Sentinel()

        def allows(kind, b, h, i, j):
            return i >= j if kind is causal else i >= 0

        mask = build(functools.partial(allows, causal))
        self.assertEqual(pairs(copy.deepcopy(mask)), pairs(mask))

    def test_a_move_leaves_no_tensor_behind(self):
        for holder in HOLDERS:
            held = holder(torch.arange(LENGTH) // 5)
            mask = build(lambda b, h, i, j, held=held: held.get()[i] == held.get()[j])
            mask_mod = mask.to("meta").mask_mod
            i = torch.zeros(1, dtype=torch.long, device="meta")
            self.assertTrue(mask_mod(i, i, i, i).is_meta, holder)

    def test_the_mask_of_a_copied_model_reads_that_copy(self):
        for action in ON_A_MODEL:
            model = Model()
            duplicate = action(model)
            self.assertEqual(pairs(duplicate.mask), pairs(model.mask))
            duplicate.ids = torch.zeros(LENGTH)
            self.assertTrue(pairs(duplicate.mask).all(), action)
            self.assertFalse(pairs(model.mask).all())


if __name__ == "__main__":
    run_tests()
