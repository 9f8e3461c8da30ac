"""The shapes of the decoding kernels, derived from what a call needs.

A config is plain data, since its repr is what tells one kernel from another in Triton's cache.
"""

import dataclasses
from collections.abc import Iterator

from torch._inductor.runtime.runtime_utils import next_power_of_2


_SMALLEST = 16  # of tl.dot
_LARGEST_PLAIN_HEAD = 256
_MERGED_ELEMENTS = 1024


@dataclasses.dataclass(frozen=True)
class Problem:
    """What the kernels know of a call when they are compiled."""

    qk_dim: int
    v_dim: int
    scale: float
    uses_tf32: bool
    group: int
    # The heads of a group that share a tile: all, unless each has its own lists.
    packed: int
    q_block: int
    kv_block: int
    has_mask_mod: bool
    has_full_blocks: bool
    # Whether the keys may end inside a block.
    ragged_kv: bool
    # Whether the values are laid out as the keys' first columns would be.
    may_share_rows: bool
    has_fp8_cache: bool
    has_sinks: bool
    stores_lse: bool
    stores_max: bool


@dataclasses.dataclass(frozen=True)
class Tiles:
    rows: int
    step: int
    warps: int
    stages: int
    # For values that hold a NaN, or turn out to lie apart from the keys.
    rare_stages: int
    # That fit a multiprocessor.
    programs: int


@dataclasses.dataclass(frozen=True)
class Config(Problem, Tiles):
    # The head dimensions as the matmuls see them. The tail may be 0.
    qk_main: int
    qk_tail: int
    v_columns: int
    # With a positive number, each unit has that many programs of its own, in place of dealing.
    splits: int
    least_piece: int
    # Counts that the dealing reads at once.
    scanned: int


def split_columns(dim: int) -> tuple[int, int]:
    """The narrowest cover by a power of two, or by one of 64 or more and a smaller tail."""
    whole = max(next_power_of_2(dim), _SMALLEST)
    tail = max(next_power_of_2(dim - whole // 2), _SMALLEST)
    return (whole // 2, tail) if whole > 64 and tail < whole // 2 else (whole, 0)


def is_latent(qk_dim: int, v_dim: int) -> bool:
    """Whether the values could be the main part of a wide key."""
    return qk_dim > _LARGEST_PLAIN_HEAD and split_columns(qk_dim)[0] == v_dim <= qk_dim


def registers(tiles: Tiles) -> int:
    """A thread's share, if all programs are to run at once."""
    return min(65536 // (32 * tiles.warps * tiles.programs) // 8 * 8, 255)


def tile_bytes(problem: Problem, tiles: Tiles, q_bytes: int, kv_bytes: int) -> int:
    """An upper bound on the shared memory of the queries, the keys and the values."""
    qk, v = sum(split_columns(problem.qk_dim)), next_power_of_2(problem.v_dim)

    def buffers(stages: int) -> int:
        # Hopper's large matmuls hold on to one more.
        return stages if tiles.rows >= 64 else max(stages - 1, 1)

    usual = buffers(tiles.stages) * (qk if problem.may_share_rows else qk + v)
    rare = buffers(tiles.rare_stages) * (qk + v)
    # Keys and values that are converted or cleaned pass through a buffer of their own.
    converted = 0 if kv_bytes == q_bytes else max(qk, v) * q_bytes
    cleaned = v * q_bytes if tiles.rows >= 64 else 0
    streamed = max(
        usual * kv_bytes + converted, rare * kv_bytes + max(converted, cleaned)
    )
    weights = 0 if tiles.rows >= 64 and q_bytes == 2 else 4 * tiles.rows
    # The output leaves through the same memory.
    passing = max(tiles.step * (streamed + weights), 2 * tiles.rows * v)
    return tiles.rows * qk * q_bytes + passing


def candidates(
    problem: Problem, rows: int, q_bytes: int, whole_units: float
) -> Iterator[Tiles]:
    """From the fastest to the smallest, for ``rows`` pairs of a query and a head.

    ``whole_units`` are those of a multiprocessor if none is cut, and else 0.
    """
    v_columns = next_power_of_2(problem.v_dim)
    # The output must fit the registers of eight warps.
    most = min(128 if q_bytes == 2 else 32, max(32768 // v_columns, _SMALLEST))
    rows = min(max(next_power_of_2(rows), _SMALLEST), most)
    widest = 128 if rows == 128 and v_columns <= 128 else 64
    while rows >= _SMALLEST:
        warps = 8 if rows == 128 or rows * v_columns > 8192 else 4
        if rows <= 64 and v_columns <= 128:
            if (rows == 64 or whole_units) and whole_units <= 1:
                yield Tiles(rows, 128, warps, stages=3, rare_stages=2, programs=1)
            elif whole_units and rows < 64:
                # Short units spend their time in starting, which other programs can hide.
                yield Tiles(rows, 64, warps, stages=2, rare_stages=2, programs=4)
        # The list of gathered blocks takes up a stage, and a third program makes up for it.
        most_programs = (
            1 if warps == 8 else 3 if problem.kv_block % 64 and rows < 64 else 2
        )
        for programs in range(most_programs, 0, -1):
            for step in (widest, widest // 2):
                for rare_stages in (2, 1):
                    yield Tiles(rows, step, warps, 3, rare_stages, programs)
        rows //= 2
    for stages in (3, 2, 1):
        yield Tiles(_SMALLEST, _SMALLEST, 4, stages, rare_stages=1, programs=1)


def merged_shape(config: Config, rows: int, pieces: int) -> tuple[int, int, int]:
    """The pieces, rows and columns that one warp merges at once, for a typical unit's pieces."""
    at_once = min(max(next_power_of_2(pieces), 2), 32)
    columns = min(config.v_columns, _MERGED_ELEMENTS // at_once)
    return (
        at_once,
        min(next_power_of_2(rows), _MERGED_ELEMENTS // (at_once * columns)),
        columns,
    )
