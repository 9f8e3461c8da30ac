# Owner(s): ["oncall: distributed"]

import torch
from torch.distributed.pipelining.microbatch import (
    merge_chunks,
    split_args_kwargs_into_chunks,
    TensorChunkSpec,
)
from torch.testing._internal.common_utils import run_tests, TestCase


ROWS, COLUMNS = TensorChunkSpec(0), TensorChunkSpec(1)
SPEC = {"y": COLUMNS, "x": ROWS}


class TestKeyOrder(TestCase):
    def setUp(self):
        super().setUp()
        x, y = torch.randn(2, 4, 4)
        self.whole = {"x": x, "y": y}
        self.chunks = [{"x": a, "y": b} for a, b in zip(x.chunk(2), y.chunk(2, dim=1))]

    def test_merge(self):
        self.assertEqual(merge_chunks(self.chunks, SPEC), self.whole)

    def test_merge_within_containers(self):
        chunks = [({"inner": [chunk]},) for chunk in self.chunks]
        merged = merge_chunks(chunks, ({"inner": [SPEC]},))
        self.assertEqual(merged, ({"inner": [self.whole]},))
        self.assertIsInstance(merged, tuple)

    def test_merge_chunks_that_differ_in_order(self):
        x, y = self.whole.values()
        merged = merge_chunks(
            [{"x": x[:2], "y": y[:2]}, {"y": y[2:], "x": x[2:]}], None
        )
        self.assertEqual(merged, self.whole)

    def test_split(self):
        args, kwargs = split_args_kwargs_into_chunks(
            ([self.whole],), self.whole, 2, ([SPEC],), SPEC
        )
        self.assertEqual(args, [([chunk],) for chunk in self.chunks])
        self.assertEqual(kwargs, self.chunks)

    def test_other_keys_pair_by_position(self):
        merged = merge_chunks(self.chunks, {"b": ROWS, "a": COLUMNS})
        self.assertEqual(merged, {"b": self.whole["x"], "a": self.whole["y"]})


if __name__ == "__main__":
    run_tests()
