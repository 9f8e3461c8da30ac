"""Inline assembly. Each function keeps the compiler from a costly choice, or has no other way."""

from torch._inductor.runtime.gluon_compat import gl, gluon


@gluon.jit
def opaque(x: gl.tensor) -> gl.tensor:
    # Or the compiler would keep a running address in a register for each use of a slot.
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], gl.int32, True, 1)


@gluon.jit
def opaque_zero(count: gl.tensor) -> gl.tensor:
    # Or the address of each instruction's operand would be worked out before the loop.
    return gl.inline_asm_elementwise(
        "shr.u32 $0, $1, 31;", "=r,r", [count], gl.int32, False, 1
    )


@gluon.jit
def round_pair(even: gl.tensor, odd: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    # The compiler would unpack and repack 16-bit values that live across a branch.
    TYPE: gl.constexpr = "bf16x2" if DTYPE == gl.bfloat16 else "f16x2"
    return gl.inline_asm_elementwise(
        "cvt.rn." + TYPE + ".f32 $0, $2, $1;", "=r,r,r", [even, odd], gl.int32, True, 1
    )


@gluon.jit
def split_pair(pair: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    return gl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pair], (gl.int16, gl.int16), True, 1
    )


@gluon.jit
def round_four(a: gl.tensor, b: gl.tensor, c: gl.tensor, d: gl.tensor) -> gl.tensor:
    # As round_pair, for float8.
    CODE: gl.constexpr = (
        "{ .reg .b16 x, y; cvt.rn.satfinite.e4m3x2.f32 x, $2, $1; "
        "cvt.rn.satfinite.e4m3x2.f32 y, $4, $3; mov.b32 $0, {x, y}; }"
    )
    return gl.inline_asm_elementwise(
        CODE, "=r,r,r,r,r", [a, b, c, d], gl.int32, True, 1
    )


@gluon.jit
def split_four(repeated: gl.tensor) -> gl.tensor:
    # Each word stands four times in a row, and gives those places its bytes.
    return gl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=r,r,r,r,r", [repeated], gl.float8e4nv, True, 4
    )


@gluon.jit
def widen_pair(pair: gl.tensor, DTYPE: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    # Not pure, or the float32 values would live on beside the pair.
    CODE: gl.constexpr = (
        "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        if DTYPE == gl.bfloat16
        else "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
    )
    return gl.inline_asm_elementwise(
        CODE, "=&r,=&r,r", [pair], (gl.float32, gl.float32), False, 1
    )


@gluon.jit
def keep_if(x: gl.tensor, condition: gl.tensor, other: gl.tensor) -> gl.tensor:
    # A `where` that the compiler cannot lift out of a branch, into the steps that need none.
    CODE: gl.constexpr = (
        "{ .reg .pred p; setp.ne.b32 p, $2, 0; selp.f32 $0, $1, $3, p; }"
    )
    return gl.inline_asm_elementwise(
        CODE, "=r,r,r,r", [x, condition, other], gl.float32, False, 1
    )


@gluon.jit
def zero_where_zero(
    pair: gl.tensor, weights: gl.tensor, DTYPE: gl.constexpr
) -> gl.tensor:
    # As keep_if, for both halves of a pair at once.
    TYPE: gl.constexpr = "bf16x2" if DTYPE == gl.bfloat16 else "f16x2"
    CODE: gl.constexpr = (
        "{ .reg .b32 t; set.neu.u32." + TYPE + " t, $2, $3; and.b32 $0, $1, t; }"
    )
    return gl.inline_asm_elementwise(
        CODE, "=r,r,r,r", [pair, weights, gl.cast(0, gl.int32)], gl.int32, False, 1
    )


@gluon.jit
def wait_for_tma_writes() -> None:
    # Gluon's store_wait returns once the source has been read.
    gl.inline_asm_elementwise(
        "cp.async.bulk.wait_group 0; bar.warp.sync -1;", "=r", [], gl.int32, False, 1
    )


@gluon.jit
def fence_before_tma() -> None:
    # Gluon's fence covers only shared memory.
    gl.inline_asm_elementwise(
        "fence.proxy.async.global; bar.warp.sync -1;", "=r", [], gl.int32, False, 1
    )


@gluon.jit
def load_acquire(pointer: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise(
        "ld.acquire.gpu.global.b32 $0, [$1];", "=r,l", [pointer], gl.int32, False, 1
    )
