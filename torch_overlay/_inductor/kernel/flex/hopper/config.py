"""The shapes and budgets of the Hopper kernels, derived from what a call needs.

A config is plain data, since its repr is what tells one kernel from another in Triton's cache.
"""

import dataclasses
from typing import Any


# A warpgroup is four warps. Its matmuls have 64 rows, and powers of two for their other sizes.
ROWS = 64
WARPGROUP_THREADS = 128
LARGEST_HEAD = 256

_REGISTERS = 65536
_SHARED_BYTES = 228 * 1024
# For each program: 1 KB of the driver's, and our barriers, records and padding.
_RESERVED_BYTES = 2560
_FLOP_PER_MICROSECOND = 4.5e6  # of one multiprocessor, in practice
_LIFETIME_MICROSECONDS = 2000


@dataclasses.dataclass(frozen=True)
class Problem:
    """What the kernels know of a call when they are compiled."""

    multiprocessors: int
    qk_dim: int
    v_dim: int
    scale: float
    item_bytes: int
    has_mask_mod: bool
    has_score_mod: bool
    has_full_blocks: bool
    q_block: int
    kv_block: int
    # Whether a tile or a step may reach past the end.
    ragged_q: bool
    ragged_kv: bool
    has_sinks: bool
    # With dropout, the threshold for a pair's codes, and the factor for the kept weights.
    dropout: tuple[int, float] | None


@dataclasses.dataclass(frozen=True)
class Config(Problem):
    # The head dimensions as the matmuls see them. TMA fills the rest with zeros.
    qk_columns: int
    v_columns: int
    tile: int
    step: int
    # The mask's blocks, along the sequence that is held and the one that is streamed.
    held_block: int
    streamed_block: int
    stages: int
    # Registers of a thread: at launch, and after the roles have traded them.
    launch_registers: int
    math_registers: int
    loader_registers: int
    # The programs that fit the GPU at once, and the steps after which one gives up its place.
    resident: int
    lifetime: int
    # Heads advance together in groups whose tiles fill the GPU up to this many times.
    waves: int


@dataclasses.dataclass(frozen=True)
class ForwardConfig(Config):
    warpgroups: int
    q_stages: int
    stores_lse: bool
    stores_max: bool
    is_fp8: bool
    # Whether the two warpgroups take turns at the tensor cores.
    takes_turns: bool
    # Whether the weights are rounded before the last step's matmul has let go of its own.
    packs_early: bool
    # The weights are scaled by 2 to this power, to use the range of their type.
    p_shift: int
    # Each tile's steps are cut into this many parts, whose results lie along the batch.
    splits: int = 1


def padded_columns(dim: int) -> int:
    """The narrowest cover by a power of two, or by one of 64 or more and a smaller tail."""
    widths = [16, 32, 64, 128, 256]
    covers = widths + [
        main + tail for main in widths[2:] for tail in widths if tail < main
    ]
    return min(cover for cover in covers if cover >= dim)


def main_width(columns: int) -> int:
    """Of a head's first part. Any other columns are its tail."""
    return 1 << (columns.bit_length() - 1)


def accumulator_registers(width: int) -> int:
    """What a warpgroup's float32 result takes of each thread."""
    return ROWS * width // WARPGROUP_THREADS


def shared_budget(programs: int) -> int:
    """The bytes for buffers in each of ``programs`` that share a multiprocessor."""
    return _SHARED_BYTES // programs - _RESERVED_BYTES


def register_budget(warpgroups: int, programs: int, loader: int) -> dict[str, Any]:
    """The loading roles make up one more warpgroup, which gives its registers away."""
    launch = _REGISTERS // (programs * (warpgroups + 1) * WARPGROUP_THREADS) // 8 * 8
    return {
        "launch_registers": launch,
        "math_registers": (launch * (warpgroups + 1) - loader) // warpgroups // 8 * 8,
        "loader_registers": loader,
    }


def lifetime(pairs: int, flop_per_pair: int) -> int:
    """For a multiprocessor whose programs take ``pairs`` in one step."""
    return int(_LIFETIME_MICROSECONDS * _FLOP_PER_MICROSECOND / (pairs * flop_per_pair))


def shared_fields(
    problem: Problem, columns: tuple[int, int], tile: int, step: int, holds_keys: bool
) -> dict[str, Any]:
    """What ``Config`` says in the same way for both directions."""
    blocks = problem.q_block, problem.kv_block
    return dataclasses.asdict(problem) | {
        "qk_columns": columns[0],
        "v_columns": columns[1],
        "tile": tile,
        "step": step,
        "held_block": blocks[holds_keys],
        "streamed_block": blocks[not holds_keys],
    }


def forward_config(
    problem: Problem, stores_lse: bool, stores_max: bool
) -> ForwardConfig:
    is_fp8 = problem.item_bytes == 1
    qk, v = (
        # In float8 a head is one part, and a matmul sums over at least 32 columns.
        max(1 << (dim - 1).bit_length(), 32) if is_fp8 else padded_columns(dim)
        for dim in (problem.qk_dim, problem.v_dim)
    )
    # Under blocks of 64 queries each warpgroup has its own keys, and so is its own program.
    warpgroups = 1 if problem.q_block % (2 * ROWS) else 2
    tile = warpgroups * ROWS
    most_programs = 2 // warpgroups
    # The second warpgroup would spill with the 232 that a loader of 40 leaves.
    registers = register_budget(
        warpgroups, most_programs, 24 if warpgroups == 2 else 40
    )
    # The assembler wants room for the widest matmul in the registers at launch.
    if registers["launch_registers"] < accumulator_registers(main_width(v)) + 32:
        most_programs = 1
        registers = {
            "launch_registers": 160,
            "math_registers": 248,
            "loader_registers": 72,
        }

    def shared_bytes(step: int, stages: int, q_stages: int) -> int:
        return problem.item_bytes * (q_stages * tile * qk + stages * step * (qk + v))

    def fits_registers(step: int) -> bool:
        # The output, the scores, and the last step's weights in 16 bits.
        return accumulator_registers(v + step + step // 2) <= 192

    programs, step, stages, q_stages = next(
        (programs, step, stages, q_stages)
        for programs in range(most_programs, 0, -1)
        for step in (128, 64)
        for q_stages in (2, 1)
        for stages in (4, 3, 2)
        if problem.kv_block % step == 0
        and fits_registers(step)
        and shared_bytes(step, stages, q_stages) <= shared_budget(programs)
    )
    return ForwardConfig(
        **shared_fields(problem, (qk, v), tile, step, holds_keys=False),
        stages=stages,
        **registers,
        resident=programs * problem.multiprocessors,
        lifetime=lifetime(programs * tile * step, 2 * (qk + v)),
        waves=2,
        warpgroups=warpgroups,
        q_stages=q_stages,
        stores_lse=stores_lse,
        stores_max=stores_max,
        is_fp8=is_fp8,
        takes_turns=warpgroups == 2 and not is_fp8,
        packs_early=not is_fp8
        and warpgroups == 2
        and max(qk, v) <= 128
        and not (problem.has_score_mod or problem.dropout),
        p_shift=8 if is_fp8 else 0,
    )
