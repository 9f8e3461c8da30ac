# Owner(s): ["module: flex attention"]

import collections
import enum
import operator
import threading
import weakref

import torch
from torch.nn.attention.flex_attention import create_mask
from torch.testing._internal.common_utils import run_tests, TestCase


LENGTH = 12
IDS = torch.arange(LENGTH) // 5
OTHER_IDS = torch.arange(LENGTH) // 3


def split(mod):
    from torch.nn.attention._captures import split_captures

    return split_captures(mod, IDS)


def pairs(mod):
    return create_mask(mod, 1, 1, LENGTH, LENGTH, "cpu")[0, 0]


def same_document(ids):
    return ids[:, None] == ids


class Bag:
    def __init__(self, **attributes):
        vars(self).update(attributes)


CAUSAL = Bag()


class TestCaptures(TestCase):
    def assert_reads_only(self, mod, ids):
        """``mod`` compares the documents in ``ids``."""
        leaves, template = split(mod)
        self.assertEqual([id(leaf) for leaf in leaves], [id(ids)])
        self.assertEqual(pairs(template.fill([OTHER_IDS])), same_document(OTHER_IDS))
        self.assertEqual(pairs(mod), same_document(ids))
        return template

    def test_weights_that_can_be_reached_are_no_leaves(self):
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LazyLinear(2))
        model[0].register_buffer("ids", IDS)

        def mod(b, h, i, j):
            ids = getattr(model[0], "ids", None)
            return ids[i] == ids[j]

        self.assertFalse(self.assert_reads_only(mod, IDS).graph.is_opaque)

    def test_the_walk_visits_only_what_is_read(self):
        def visited(others):
            state = {k: Bag(table=IDS + k) for k in range(others)} | {"ids": IDS}
            mod = lambda b, h, i, j: state["ids"][i] == state["ids"][j]
            return len(self.assert_reads_only(mod, IDS).graph.nodes)

        self.assertEqual(visited(2000), visited(0))

    def test_what_holds_no_leaf_keeps_its_identity(self):
        batch = Bag(ids=IDS, kind=CAUSAL, lock=threading.Lock())

        def mod(b, h, i, j):
            return (batch.ids[i] == batch.ids[j]) & (batch.kind is CAUSAL)

        copy = self.assert_reads_only(mod, IDS).fill([OTHER_IDS])
        copied = copy.__closure__[0].cell_contents
        self.assertTrue(copied.kind is CAUSAL and copied.lock is batch.lock)
        self.assertIs(split(mod)[1].fill([IDS]), mod)

    def test_cycles(self):
        state = collections.OrderedDict(ids=IDS)
        state["child"] = collections.OrderedDict(parent=state)
        mod = lambda b, h, i, j: state["ids"][i] == state["child"]["parent"]["ids"][j]
        self.assert_reads_only(mod, IDS)

    def test_a_finalizer_runs_once(self):
        closed = []

        class File(Bag):
            def __del__(self):
                closed.append(self)

        file = File(ids=IDS)
        self.assert_reads_only(lambda b, h, i, j: file.ids[i] == file.ids[j], IDS)
        self.assertEqual(closed, [])

    def test_the_walk_runs_no_property(self):
        from torch.nn.attention._closure.walk import walk

        class Counted(Bag):
            @property
            def documents(self):
                self.reads += 1
                return self.ids

        batch = Counted(ids=IDS, reads=0)
        graph = walk(lambda b, h, i, j: batch.documents[i] == batch.documents[j], 4)
        self.assertIs(graph.leaves[0].value, IDS)
        self.assertEqual(batch.reads, 0)

    def test_a_hidden_tensor_is_found_by_a_call(self):
        batch, get = Bag(ids=IDS), operator.attrgetter("ids")
        proxy = weakref.proxy(batch)
        for mod in (
            lambda b, h, i, j: proxy.ids[i] == proxy.ids[j],
            lambda b, h, i, j: get(batch)[i] == get(batch)[j],
        ):
            self.assertTrue(self.assert_reads_only(mod, IDS).graph.is_opaque)

    def test_an_enum_is_a_constant_unless_its_code_runs(self):
        class Kind(enum.Enum):
            PACKED = 1

            def allows(self, batch, i, j):
                return batch.ids[i] == batch.ids[j]

        batch, kind = Bag(ids=IDS), Kind.PACKED
        for mod in (
            lambda b, h, i, j: kind.allows(batch, i, j),
            lambda b, h, i, j: Kind.PACKED.allows(batch, i, j),
        ):
            self.assertTrue(self.assert_reads_only(mod, IDS).graph.is_opaque)
        mod = lambda b, h, i, j: (IDS[i] == IDS[j]) & (kind.value == Kind.PACKED.value)
        self.assertFalse(self.assert_reads_only(mod, IDS).graph.is_opaque)

    def test_containers_of_parameters(self):
        ids = torch.nn.Parameter(IDS, requires_grad=False)
        listed, named = (
            torch.nn.ParameterList([ids]),
            torch.nn.ParameterDict({"a": ids}),
        )
        mod = lambda b, h, i, j: listed[-1][i] == named["a"][j]
        self.assertFalse(self.assert_reads_only(mod, ids).graph.is_opaque)

    def test_templates_are_equal_if_only_their_tensors_differ(self):
        def template(ids, width):
            config = Bag(width=width, unread=object())
            return split(
                lambda b, h, i, j: (ids[i] == ids[j]) & (i - j < config.width)
            )[1]

        self.assertTrue(template(IDS, 3) == template(OTHER_IDS, 3))
        self.assertFalse(template(IDS, 3) == template(IDS, 4))

    def test_what_can_be_neither_copied_nor_traced_fails_only_in_use(self):
        mod = lambda b, h, i, j: IDS[i] == IDS[j] if IDS[0] == 0 else i >= j
        template = split(mod)[1]
        self.assertIs(template.fill([IDS.clone()]), mod)
        unusable = template.fill([OTHER_IDS])
        with self.assertRaisesRegex(RuntimeError, "Hold them in its closure"):
            pairs(unusable)


if __name__ == "__main__":
    run_tests()
