"""The shapes and budgets of the Hopper backward."""

import dataclasses

from .config import (
    accumulator_registers,
    Config,
    lifetime,
    main_width,
    padded_columns,
    Problem,
    register_budget,
    ROWS,
    shared_budget,
    shared_fields,
)


# TMA adds to the sum of dQ in slabs of 64 rows of 128 bytes.
SLAB_COLUMNS = 32
_SLAB_BYTES = ROWS * SLAB_COLUMNS * 4
# Through which a warpgroup's warps add up a learned tensor's gradient.
_BYTES_FOR_SUMS = 4096
# What a thread can spend on matmuls. Addresses and the mods need the rest.
_MATMUL_REGISTERS = 208


@dataclasses.dataclass(frozen=True)
class Share:
    """A piece of a step's dQ that one matmul finds."""

    first_query: int
    part: int
    offset: int  # in that part of the head
    width: int


@dataclasses.dataclass(frozen=True)
class Role:
    """What one of the two warpgroups does."""

    first_key: int
    finds_dv: bool
    finds_dk: bool
    shares: tuple[Share, ...]
    # The ring through which its shares leave: slots, and slabs in each.
    dq_slots: int = 0
    dq_slabs: int = 0


@dataclasses.dataclass(frozen=True)
class BackwardConfig(Config):
    roles: tuple[Role, Role]
    key_slots: int
    # Whether dS is taken from the rounded P, for lack of registers.
    lean: bool
    # Whether there are registers for dV's matmul to run while dS is found.
    early_dv: bool
    early_dq: bool
    # Whether dQ is summed in the order of the keys.
    ordered: bool
    # P is held times 2 ** p_shift. Under a scaled loss it counts even where float16 has zero.
    p_shift: int
    # Undoes that, and scales up the weights that dropout keeps.
    dv_scale: float
    sums_across_warps: bool


def _roles(tile: int, step: int, columns: int) -> list[Role]:
    main = main_width(columns)
    shares = tuple(
        Share(first_query, part, offset, min(width, 64))
        for first_query in range(0, step, ROWS)
        for part, width in enumerate((main, columns - main))
        for offset in range(0, width, 64)
    )
    if tile == ROWS:
        # Both find the scores of the same keys, and then each has three matmuls.
        return [Role(0, True, False, shares), Role(0, False, True, ())]
    half = (len(shares) + 1) // 2
    return [Role(0, True, True, shares[:half]), Role(ROWS, True, True, shares[half:])]


def _with_ring(role: Role, slots: int, slabs: int) -> Role:
    if not role.shares:
        return role
    widest = max(-(-share.width // SLAB_COLUMNS) for share in role.shares)
    return dataclasses.replace(role, dq_slots=slots, dq_slabs=min(slabs, widest))


def backward_config(
    problem: Problem,
    is_half: bool,
    ordered: bool,
    learns: bool = False,
) -> BackwardConfig:
    """If score_mod ``learns`` a tensor, dS comes from unrounded weights: its terms cancel."""
    qk, v = padded_columns(problem.qk_dim), padded_columns(problem.v_dim)

    def fits_registers(gradients: int, step: int, float_tiles: float) -> bool:
        needed = accumulator_registers(gradients + int(step * float_tiles))
        return needed <= _MATMUL_REGISTERS

    # A warpgroup holds dK and dV for 64 keys if it can, and else one of them.
    holds_both = problem.kv_block % (2 * ROWS) == 0 and fits_registers(
        qk + v, ROWS, 2 if learns else 1.5
    )
    tile, gradients = (2 * ROWS, qk + v) if holds_both else (ROWS, max(qk, v))
    is_long = problem.q_block % (2 * ROWS) == 0 and qk + v <= 128 and not learns
    step = 2 * ROWS if holds_both and is_long else ROWS
    is_busy = bool(problem.has_score_mod or problem.dropout) and not learns
    lean = is_busy or not fits_registers(gradients, step, 2)

    def shared_bytes(stages: int, key_slots: int, roles: list[Role]) -> int:
        rows = key_slots * tile + stages * step
        slabs = sum(role.dq_slots * role.dq_slabs for role in roles)
        ds, statistics = 2 * tile * step * problem.item_bytes, stages * step * 2 * 4
        return (
            rows * (qk + v) * problem.item_bytes + ds + statistics + slabs * _SLAB_BYTES
        )

    spare, stages, key_slots, roles = next(
        (spare, stages, key_slots, roles)
        for spare in (learns * _BYTES_FOR_SUMS, 0)
        for stages, key_slots in ((3, 2), (3, 1), (2, 2), (2, 1))
        for ring in ((2, 2), (1, 2))
        for roles in [[_with_ring(r, *ring) for r in _roles(tile, step, qk)]]
        if shared_bytes(stages, key_slots, roles) <= shared_budget(1) - spare
    )
    p_shift = 14 if is_half else 0
    return BackwardConfig(
        **shared_fields(problem, (qk, v), tile, step, holds_keys=True),
        stages=stages,
        **register_budget(2, 1, loader=24),
        resident=problem.multiprocessors,
        lifetime=lifetime(tile * step, 2 * (3 * qk + 2 * v)),
        # An ordered tile waits less when the one before it has started long ago.
        waves=4 if ordered else 2,
        roles=(roles[0], roles[1]),
        key_slots=key_slots,
        lean=lean,
        early_dv=lean or fits_registers(gradients, step, 2.5),
        early_dq=fits_registers(gradients, step, 2),
        ordered=ordered,
        sums_across_warps=spare > 0,
        p_shift=p_shift,
        dv_scale=2.0**-p_shift * (problem.dropout[1] if problem.dropout else 1),
    )
