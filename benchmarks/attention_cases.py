"""The shapes and masks of attention.py, and the work that is useful in each."""

import random
from typing import NamedTuple


BATCH = 2
WINDOW = 1024
MASKS = ("causal", "window", "documents")


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    length: int
    head_dim: int
    value_dim: int


SHAPES = {
    "64": Shape(32, 32, 8192, 64, 64),
    "128": Shape(32, 8, 8192, 128, 128),
    "128-ragged": Shape(32, 8, 8000, 128, 128),
    "192/128": Shape(16, 16, 8192, 192, 128),
    "256": Shape(8, 8, 8192, 256, 256),
}


def document_lengths(mask: str, length: int) -> list[list[int]]:
    """For each row of the batch. Packed documents are log-normal, with a median of 1,100."""
    if mask != "documents":
        return [[length]] * BATCH
    draw = random.Random(0)
    rows: list[list[int]] = [[] for _ in range(BATCH)]
    for row in rows:
        while left := length - sum(row):
            row.append(min(left, max(16, int(draw.lognormvariate(7, 1)))))
    return rows


def useful_flops(shape: Shape, mask: str) -> float:
    """Of forward plus backward: seven matmuls over the unmasked pairs."""
    pairs = 0
    for row in document_lengths(mask, shape.length):
        for length in row:
            reach = min(length, WINDOW) if mask == "window" else length
            pairs += reach * length - reach * (reach - 1) // 2
    return 2 * pairs * shape.heads * (4 * shape.head_dim + 3 * shape.value_dim)
