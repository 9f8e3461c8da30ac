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
    # The last positions of the sequence. 0 means all.
    queries: int = 0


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
    "64-t5": Shape(12, 12, 2048, 64, 64, batch=8),
    "64-pair": Shape(8, 8, 1024, 64, 64, batch=16),
    "128-short": Shape(16, 16, 4096, 128, 128, batch=1),
    "chunk": Shape(32, 8, 32768, 128, 128, batch=1, queries=256),
    "decode": Shape(32, 8, 8192, 128, 128, batch=32, queries=1),
    "decode-long": Shape(32, 8, 131072, 128, 128, batch=1, queries=1),
    "decode-short": Shape(32, 8, 1024, 128, 128, batch=8, queries=1),
    "decode-16k": Shape(32, 8, 16384, 128, 128, batch=32, queries=1),
    "decode-group-7": Shape(28, 4, 16384, 128, 128, batch=48, queries=1),
    "draft": Shape(64, 8, 8192, 128, 128, batch=16, queries=8),
    "draft-64": Shape(40, 8, 16384, 64, 64, batch=24, queries=3),
    # The values are the keys' first columns.
    "latent": Shape(16, 1, 8192, 576, 512, batch=32, queries=1),
}

WINDOWS = {"window": 1024, "window-sinks": 128}
# The mean of the logarithm of a packed document's length.
DOCUMENTS = {"documents": 7, "short-documents": 5.5}
PAGES = {"paged-128": 128, "paged-16": 16}
UNMASKED = ("none", "learned-t5", "learned-pair")
# ALiBi and soft-capping are causal, with a score_mod. So is dropout, without.
MASKS = (
    *("causal", "window", "documents", "alibi", "soft-cap", "none"),
    *("short-documents", "window-sinks", "blocks-64", "neighbourhood"),
    *("learned-alibi", "learned-t5", "learned-pair", "dropout"),
    *("ragged", *PAGES),
)
# `host` is `train`, timed with the host's share. `serve` replays a CUDA graph of the forward.
TRAINING_MODES = ("train", "deterministic", "host")
MODES = (*TRAINING_MODES, "forward", "forward-fp8", "serve", "serve-fp8-cache")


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
    ("128-short", "learned-alibi", "train"),
    ("64-t5", "learned-t5", "train"),
    ("64-pair", "learned-pair", "train"),
    *((shape, "dropout", "train") for shape in ("64", "128")),
]
SERVING = [
    *(
        (shape, "causal", "serve")
        for shape in ("decode", "decode-long", "decode-short")
    ),
    *(("decode-16k", mask, "serve") for mask in ("ragged", *PAGES)),
    ("decode-group-7", "paged-16", "serve"),
    ("draft", "causal", "serve"),
    ("draft-64", "paged-128", "serve"),
    ("latent", "causal", "serve"),
    ("decode", "causal", "serve-fp8-cache"),
    ("chunk", "causal", "serve"),
    ("128", "causal", "forward-fp8"),
]
SERVING_SWEEP = [
    Case(SHAPES["decode"]._replace(batch=batch, length=length), "causal", "serve")
    for batch in (1, 8, 64, 512)
    for length in (128, 512, 2048, 16384)
    if batch * length <= 2**20
]
# As in training, a batch has a fixed number of tokens, until one sequence exceeds it.
SWEEP = [
    Case(SHAPES["128"]._replace(length=2**n, batch=max(1, 2**14 // 2**n)), "causal")
    for n in range(10, 18)
]


def learned_shape(case: Case) -> tuple[int, ...] | None:
    heads, length = case.shape.heads, case.shape.length
    return {
        "window-sinks": (heads,),
        "learned-alibi": (heads,),
        "learned-t5": (heads, 2 * length),
        "learned-pair": (heads, length, length),
    }.get(case.mask)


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


def request_lengths(case: Case) -> list[int]:
    """The keys that each row of the batch has."""
    shape, draw = case.shape, random.Random(0)
    if case.mask not in ("ragged", *PAGES):
        return [shape.length] * shape.batch
    return [
        min(shape.length, int(draw.lognormvariate(8, 1)) + 1)
        for _ in range(shape.batch)
    ]


def cache_bytes(case: Case) -> int:
    """Of the keys and values that must be read."""
    shape = case.shape
    width = shape.head_dim + (0 if shape == SHAPES["latent"] else shape.value_dim)
    item_bytes = 1 if "fp8" in case.mode else 2
    return sum(request_lengths(case)) * shape.kv_heads * width * item_bytes
