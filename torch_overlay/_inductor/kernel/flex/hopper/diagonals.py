"""The gradient of a table of relative positions, summed along a tile's diagonals.

In a matmul's layout a warp has 16 rows. A lane has two of them, 8 apart, and in each block of 8
columns an even and an odd one; four lanes make up a row. Sums only move up and to the left,
so that none lands past the end of a sequence.
"""

from typing import Any

import torch
from torch import fx
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.gluon_compat import gl, gluon


aten = torch.ops.aten

_SIGNS = {
    aten.add.Tensor: (1, 1),
    aten.sub.Tensor: (1, -1),
    aten.neg.default: (-1,),
    aten._to_copy.default: (1,),
    torch.ops.prims.convert_element_type.default: (1,),
}


def scatters_along_diagonals(joint_graph: fx.Graph) -> bool:
    """Whether each captured gradient has one address for (query, key) and (query + 1, key + 1)."""
    # What that step adds to a node, or None if it is not known.
    drift: dict[Any, int | None] = {}
    score, _, _, m, n, grad, *_ = joint_graph.find_nodes(op="placeholder")
    for node in joint_graph.nodes:
        inputs = [drift[source] for source in node.all_input_nodes]
        dtype = getattr(node.meta.get("val"), "dtype", None)
        is_linear = node.target in _SIGNS and "alpha" not in node.kwargs
        if node.op == "placeholder":
            drift[node] = {score: None, grad: None, m: 1, n: 1}.get(node, 0)
        elif is_linear and None not in inputs and dtype in (torch.int32, torch.int64):
            terms = zip(_SIGNS[node.target], node.args)
            drift[node] = sum(sign * (drift.get(arg) or 0) for sign, arg in terms)
        else:
            drift[node] = 0 if all(step == 0 for step in inputs) else None
    scatter = torch.ops.flex_lib.zeros_and_scatter.default
    nodes = joint_graph.find_nodes(op="call_function", target=scatter)
    return all(drift.get(index) == 0 for node in nodes for index in node.args[1])


@gluon.jit
def _unstack(x: gl.tensor) -> Any:
    if x.shape[2] == 1:
        return (x.reshape([4, 32]),)
    else:
        halves = x.reshape([4, 32, 2, x.shape[2] // 2]).permute(0, 1, 3, 2)
        first, second = gl.split(halves)
        return _unstack(first) + _unstack(second)


@gluon.jit
def _registers(tile: gl.tensor) -> Any:
    """Tensors of warps by lanes, in the order of parity, then row, then block."""
    parts = tile.reshape([4, 2, 8, 8, 4, 2]).permute(0, 2, 4, 5, 1, 3)
    return _unstack(parts.reshape([4, 32, 32]))


@gluon.jit
def _from_below(x: gl.tensor, lane: gl.tensor, ROWS: gl.constexpr) -> gl.tensor:
    """What the lane ``ROWS`` down the diagonal holds. A row's last lanes get its first."""
    source = (lane + 4 * ROWS) // 4 % 8 * 4 + (lane + ROWS // 2) % 4
    return gl.gather(x, source, 1)


@gluon.jit
def _fold(sums: gl.tuple, lane: gl.tensor, ROWS: gl.constexpr) -> Any:
    """Moves every other run of ``ROWS`` rows onto the run above."""
    gives, wraps = (lane // 4 & ROWS) != 0, lane % 4 < ROWS // 2
    folded = ()
    for i in gl.static_range(len(sums)):
        following = sums[i + 1] if i + 1 < len(sums) else 0.0
        given = _from_below(gl.where(wraps, following, sums[i]), lane, ROWS)
        kept = gl.where(wraps, sums[i], 0.0) if i == 0 else 0.0
        folded += (gl.where(gives, kept, sums[i] + given),)  # type: ignore[assignment]
    return folded


@gluon.jit
def _add(pointer: gl.tensor, value: gl.tensor) -> None:
    gl.atomic_add(pointer, value, value != 0.0, sem="relaxed")


@gluon.jit
def _add_blocks(pointers: gl.tuple, even: gl.tuple, odd: gl.tuple) -> None:
    """For neighbouring blocks of 8 by 8. The odd columns' pointers are 16 further on."""
    lane = gl.arange(0, 32, gl.SliceLayout(0, even[0].type.layout))[None, :]
    lane, _unused = gl.broadcast(lane, even[0])
    sums = ()
    for i in gl.static_range(len(even)):
        _add(pointers[16 + i], gl.where(lane < 4, odd[i], 0.0))
        given = gl.where(lane < 28, _from_below(odd[i], lane, 1), 0.0)
        sums += (even[i] + given,)  # type: ignore[assignment]
    sums = _fold(_fold(sums, lane, 2), lane, 4)
    for i in gl.static_range(len(even)):
        _add(pointers[i], sums[i])


@gluon.jit
def _with_lower_rows(x: gl.tuple) -> Any:
    """The upper rows' blocks, each with the lower block on its diagonal."""
    sums = ()
    for i in gl.static_range(7):
        sums += (x[i] + x[9 + i],)  # type: ignore[assignment]
    return sums + (x[7],)


@gluon.jit
def scatter_add(
    base: gl.tensor, offset: gl.tensor, value: gl.tensor, mask: gl.tensor
) -> None:
    pointer = base + offset
    if pointer.numel == 64 * 64:
        value = gl.where(mask, value.to(gl.float32), 0.0)
        pointers, x = _registers(pointer), _registers(value)
        _add_blocks(pointers, _with_lower_rows(x), _with_lower_rows(x[16:]))
        _add_blocks(pointers[8:], x[8:9], x[24:25])
    else:
        triton_helpers.scatter_add_within_warps(base, offset, value, mask)
