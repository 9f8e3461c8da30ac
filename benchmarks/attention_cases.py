"""The cases of attention.py, and the work that is useful in each."""

import random
from typing import NamedTuple


WINDOW = 1024
# The last two are causal, with a score_mod.
MASKS = ("causal", "window", "documents", "alibi", "soft-cap")


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    length: int
    head_dim: int
    value_dim: int
    batch: int = 2


SHAPES = {
    "64": Shape(32, 32, 8192, 64, 64),
    "128": Shape(32, 8, 8192, 128, 128),
    "128-ragged": Shape(32, 8, 8000, 128, 128),
    "192/128": Shape(16, 16, 8192, 192, 128),
    "256": Shape(8, 8, 8192, 256, 256),
}


class Case(NamedTuple):
    shape: Shape
    mask: str


TABLE = [
    *((name, "causal") for name in SHAPES),
    *(("128", mask) for mask in MASKS[1:]),
    ("192/128", "documents"),
]
# As in training, a batch has a fixed number of tokens, until one sequence exceeds it.
SWEEP = [
    Case(SHAPES["128"]._replace(length=2**n, batch=max(1, 2**14 // 2**n)), "causal")
    for n in range(10, 18)
]


def document_lengths(case: Case) -> list[list[int]]:
    """For each row of the batch. Packed documents are log-normal, with a median of 1,100."""
    if case.mask != "documents":
        return [[case.shape.length]] * case.shape.batch
    draw = random.Random(0)
    rows: list[list[int]] = [[] for _ in range(case.shape.batch)]
    for row in rows:
        while left := case.shape.length - sum(row):
            row.append(min(left, max(16, int(draw.lognormvariate(7, 1)))))
    return rows


def useful_flops(case: Case) -> float:
    """Of forward plus backward: seven matmuls over the unmasked pairs."""
    shape, pairs = case.shape, 0
    for row in document_lengths(case):
        for length in row:
            reach = min(length, WINDOW) if case.mask == "window" else length
            pairs += reach * length - reach * (reach - 1) // 2
    return 2 * pairs * shape.heads * (4 * shape.head_dim + 3 * shape.value_dim)
