"""A mask_mod as a graph of operations that can be run on many indices at once.

A value has four leading dimensions, one for each axis, followed by the shape that the
mask_mod saw. Values broadcast, so an operation costs only as much as the axes it reads.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


BATCH, HEAD, QUERY, KEY = range(4)

# The dtypes that elementwise operations are known for, and their finite values.
LIMITS: dict[torch.dtype, tuple[float, float]] = {
    torch.bool: (0, 1),
    **{
        dtype: (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        for dtype in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
    },
    **{
        dtype: (torch.finfo(dtype).min, torch.finfo(dtype).max)
        for dtype in (torch.float32, torch.float64)
    },
}


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """One value of a mask_mod: ``call(*inputs)``, where an input is a node or a number.

    ``op`` is the name of an elementwise operation on scalars, or one of:

    - "index": an argument of the mask_mod.
    - "constant": a tensor that no index went into. It has no leading dimensions.
    - "filled": the result of ``b.new_ones(())`` and the like.
    - "lookup": a constant, indexed by scalars.
    - "opaque": anything else.
    """

    op: str
    dtype: torch.dtype
    shape: tuple[int, ...] = ()
    axes: frozenset[int] = frozenset()
    inputs: Sequence[Any] = ()
    call: Any = None
    value: Tensor | None = None

    @property
    def reads_pairs(self) -> bool:
        return QUERY in self.axes and KEY in self.axes

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)


def compute(node: Node, inputs: Sequence[Any]) -> Tensor:
    if node.value is not None:
        return node.value
    if node.op != "opaque":
        return node.call(*inputs)

    mapped = [x.op != "constant" for x in node.inputs]
    values = [x for x, is_mapped in zip(inputs, mapped) if is_mapped]
    sizes = [max(x.size(dim) for x in values) for dim in range(4)]
    # Every value is mapped along `outer`, or it would promote like a constant.
    outer, *inner = [dim for dim in range(4) if sizes[dim] > 1] or [0]
    call = node.call
    for dim in reversed(inner):
        in_dims = (0 if m and x.size(dim) > 1 else None for x, m in zip(inputs, mapped))
        call = torch.vmap(call, tuple(in_dims))
    call = torch.vmap(call, tuple(0 if m else None for m in mapped))

    def prepare(x: Tensor) -> Tensor:
        x = x.squeeze([dim for dim in range(4) if dim != outer])
        return x.expand(sizes[outer], *x.shape[1:])

    out = call(*[prepare(x) if m else x for x, m in zip(inputs, mapped)])
    return out.reshape(*sizes, *node.shape)


def _depth_first(
    outputs: Sequence[Node], is_source: Callable[[Node], bool]
) -> list[Node]:
    """Each node just after its inputs, which keeps few values alive at a time."""
    order: dict[Node, None] = {}
    stack = [(node, False) for node in outputs]
    while stack:
        node, has_inputs = stack.pop()
        if has_inputs or is_source(node):
            order[node] = None
        elif node not in order:
            stack.append((node, True))
            stack += [(x, False) for x in node.inputs[::-1] if isinstance(x, Node)]
    return list(order)


class Program:
    """The steps that lead to ``outputs`` from the nodes that ``is_source`` accepts."""

    def __init__(
        self,
        outputs: Sequence[Node],
        is_source: Callable[[Node], bool] = lambda node: node.op == "index",
    ) -> None:
        self.outputs = outputs
        self.sources: list[Node] = []
        # Each step, with the values that no later step reads.
        self.steps: list[tuple[Node, set[Node]]] = []
        needed = set(outputs)
        for node in reversed(_depth_first(outputs, is_source)):
            if is_source(node):
                self.sources.append(node)
                continue
            dead = {x for x in node.inputs if isinstance(x, Node)} - needed
            needed |= dead
            self.steps.append((node, dead))
        self.steps.reverse()

    def run(
        self,
        sources: Sequence[Any],
        apply: Callable[[Node, Sequence[Any]], Any] = compute,
    ) -> list[Any]:
        values = dict(zip(self.sources, sources))
        for node, dead in self.steps:
            values[node] = apply(
                node, [values[x] if isinstance(x, Node) else x for x in node.inputs]
            )
            for x in dead:
                del values[x]
        return [values[node] for node in self.outputs]

    @functools.cached_property
    def _peak_bytes(self) -> dict[frozenset[int], int]:
        """For each set of axes, the bytes that are alive at once for one element."""
        live: dict[frozenset[int], int] = {}
        for node in self.sources:
            live[node.axes] = live.get(node.axes, 0) + node.nbytes
        peak = dict(live)
        for node, dead in self.steps:
            if not node.axes:
                continue
            live[node.axes] = live.get(node.axes, 0) + node.nbytes
            scratch = 0
            if node.op == "opaque":
                # vmap may expand the inputs, and a reduction widens them to 8 bytes.
                scratch = sum(8 * math.prod(x.shape) for x in node.inputs if x.axes)
            peak[node.axes] = max(peak.get(node.axes, 0), live[node.axes] + scratch)
            for x in dead:
                if x.axes:
                    live[x.axes] -= x.nbytes
        return peak

    def memory(self, sizes: Sequence[int]) -> int:
        """The bytes that a run takes, given the number of indices on each axis."""
        return sum(
            nbytes * math.prod([sizes[axis] for axis in axes])
            for axes, nbytes in self._peak_bytes.items()
        )

    def memory_in_tiles(self, sizes: Sequence[int]) -> int:
        """The same for a number of tiles, each with its own rows and columns."""
        tiles, rows, columns = sizes
        return tiles * self.memory((1, 1, rows, columns))
