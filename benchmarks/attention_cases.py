"""The cases of attention.py: calls that real models make, at the size of one GPU's share."""

import random
from typing import NamedTuple


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    length: int
    head_dim: int
    value_dim: int
    batch: int = 2


SHAPES = {
    "64": Shape(32, 32, 8192, 64, 64),
    "64-grouped": Shape(64, 8, 8192, 64, 64),
    "64-small": Shape(12, 12, 1024, 64, 64, batch=8),
    "72": Shape(16, 16, 1024, 72, 72, batch=32),
    "96": Shape(32, 32, 4096, 96, 96),
    "128": Shape(32, 8, 8192, 128, 128),
    "128-ragged": Shape(32, 8, 8000, 128, 128),
    "128-long": Shape(24, 24, 16384, 128, 128, batch=1),
    "192/128": Shape(16, 16, 8192, 192, 128),
    "256": Shape(16, 8, 8192, 256, 256),
}

WINDOWS = {"window": 1024, "window-sinks": 128}
# The mean of the logarithm of a packed document's length.
DOCUMENTS = {"documents": 7, "short-documents": 5.5}
# ALiBi and soft-capping are causal, with a score_mod.
MASKS = (
    *("causal", "window", "documents", "alibi", "soft-cap", "none"),
    *("short-documents", "window-sinks", "blocks-64", "neighbourhood"),
)
# `host` is `train`, timed with the host's share.
MODES = ("train", "deterministic", "forward", "host")


class Case(NamedTuple):
    shape: Shape
    mask: str
    mode: str = "train"


TABLE = [
    *((shape, "causal", "train") for shape in ("64", "96", "128", "192/128", "256")),
    ("128-long", "none", "train"),
    ("72", "none", "train"),
    ("64-small", "causal", "train"),
    ("64-small", "causal", "host"),
    *(("128", mask, "train") for mask in (*DOCUMENTS, "window", "soft-cap")),
    ("64-grouped", "window-sinks", "train"),
    ("128-long", "blocks-64", "train"),
    ("128-long", "neighbourhood", "train"),
    ("128", "causal", "deterministic"),
    ("128", "documents", "deterministic"),
    ("128", "causal", "forward"),
]
# As in training, a batch has a fixed number of tokens, until one sequence exceeds it.
SWEEP = [
    Case(SHAPES["128"]._replace(length=2**n, batch=max(1, 2**14 // 2**n)), "causal")
    for n in range(10, 18)
]


def document_lengths(case: Case) -> list[list[int]]:
    """For each row of the batch."""
    if case.mask not in DOCUMENTS:
        return [[case.shape.length]] * case.shape.batch
    draw = random.Random(0)
    rows: list[list[int]] = [[] for _ in range(case.shape.batch)]
    for row in rows:
        while left := case.shape.length - sum(row):
            length = int(draw.lognormvariate(DOCUMENTS[case.mask], 1))
            row.append(min(left, max(16, length)))
    return rows
