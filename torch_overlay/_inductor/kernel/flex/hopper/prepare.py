"""What the backward needs first, in one launch: each query's statistics, and its counters."""

from torch._inductor.runtime.gluon_compat import gl, gluon
from torch._inductor.runtime.template_tensor import row_pointer, Tensor

from .scores import LOG2_E


@gluon.jit
def _load_rows(
    x: Tensor, b: gl.tensor, h: gl.tensor, m: gl.tensor, WIDTH: gl.constexpr
) -> gl.tensor:
    starts = gl.multiple_of(row_pointer(x, b, h, m), [16, 16])
    columns = gl.arange(0, WIDTH, gl.SliceLayout(0, m.type.layout))[None, :]
    inside = (m < x.size[2]) & (columns < x.size[3])
    return gl.load(starts + columns, mask=inside, other=0.0).to(gl.float32)


@gluon.jit
def run(
    out: Tensor,
    do: Tensor,
    lse: Tensor,
    grad_lse: "Tensor | None",
    statistics: Tensor,
    counters: Tensor,
    ROWS: gl.constexpr,
    WIDTH: gl.constexpr,
    P_SHIFT: gl.constexpr,
) -> None:
    """A program takes ``ROWS`` queries. ``WIDTH`` covers the value's head."""
    program, per_head = gl.program_id(0), statistics.size[3] // ROWS
    b, h = program // per_head // out.size[1], program // per_head % out.size[1]
    first_query = program % per_head * ROWS
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    m = first_query + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    inside = m < out.size[2]
    logsumexp = gl.load(row_pointer(lse, b, h, m), mask=inside, other=0.0)
    products = _load_rows(out, b, h, m[:, None], WIDTH) * _load_rows(
        do, b, h, m[:, None], WIDTH
    )
    delta = gl.sum(products, 1)
    if grad_lse is not None:
        # The forward's logsumexp is in base 2.
        delta -= (
            gl.load(row_pointer(grad_lse, b, h, m), mask=inside, other=0.0) * LOG2_E
        )
    # A query that sees no key has a logsumexp of minus infinity.
    logsumexp = gl.where(logsumexp == float("-inf"), 0.0, logsumexp)
    gl.store(row_pointer(statistics, b, h, 0) + m, logsumexp - P_SHIFT)
    gl.store(row_pointer(statistics, b, h, 1) + m, delta * 2.0**-P_SHIFT)

    words = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    for first in range(128 * program, counters.size[0], 128 * gl.num_programs(0)):
        inside_counters = first + words < counters.size[0]
        gl.store(counters.pointer + first + words, 0, mask=inside_counters)
