"""Generates the kernel that classifies the blocks of a mask_mod, and prepares what it reads."""

import functools
import hashlib
import linecache
import math
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

import torch
from torch import Tensor
from torch.nn.attention._mask_analysis.program import KEY, Node, Program, QUERY
from torch.nn.attention._mask_builder.chunks import Box, cdiv, sizes_of
from torch.nn.attention._mask_builder.classify import ByBounding, Grid

from . import bounds, exact, kernels
from .launch import launch, view_of
from .source import is_in_memory, Source


_TOKENS = frozenset((QUERY, KEY))

# The kernel's arguments are flat, since Triton specializes on the numbers in a tuple.
_MODULE = """
@triton.jit
def bound(inputs, indices, b, h, q, kv):
{bound}
@triton.jit
def evaluate(inputs, indices, b, h, q, kv):
{evaluate}
@triton.jit(do_not_specialize=range({count}))
def classify_blocks({parameters}):
    box = (a6, a7, a8, a9), (a10, a11)
    kernels.classify(bound, evaluate, ({inputs}), a0, (a1, a2, a3), (a4, a5), box)
"""


@functools.cache
def _classifier(body: str, sources: int, is_tensor: tuple[bool, ...]) -> Any:
    """Each source has three views, each a pointer and three strides."""
    names = [f"a{k}" for k in range(len(is_tensor))]
    inputs, scalars = names[12 : 12 + 12 * sources], names[12 + 12 * sources :]
    for n in (4, 3):
        inputs = [f"({', '.join(inputs[k : k + n])})" for k in range(0, len(inputs), n)]
    text = _MODULE.format(
        bound=body.replace("@", "bounds."),
        evaluate=body.replace("@", "exact."),
        count=len(names),
        parameters=", ".join(
            name if tensor else f"{name}: tl.int64"
            for name, tensor in zip(names, is_tensor)
        ),
        inputs="".join(f"{x}, " for x in (*inputs, *scalars)),
    )
    # Triton reads a function's source through linecache.
    path = f"<mask kernel {hashlib.sha256(text.encode()).hexdigest()}>"
    linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
    scope = {"__name__": __name__, "triton": triton, "tl": tl}
    scope |= {"bounds": bounds, "exact": exact, "kernels": kernels}
    exec(compile(text, path, "exec"), scope)
    return scope["classify_blocks"]


def _is_integer(x: Any) -> bool:
    if isinstance(x, Node):
        return not x.shape and x.dtype in (torch.int32, torch.int64)
    return type(x) is int and abs(x) < 1 << 63


def _follows_an_index(node: Node) -> bool:
    """Whether it is an index, moved or compared. Its bounds then need no value for each token."""
    if node.op not in ("add", "sub", "lt", "le", "gt", "ge"):
        return node.op == "index"
    varying = [x for x in node.inputs if isinstance(x, Node) and x.axes & _TOKENS]
    if len(varying) != 1 or not all(map(_is_integer, node.inputs)):
        return False
    return _follows_an_index(varying[0])


class ByKernel(ByBounding):
    def __init__(self, output: Node, grid: Grid) -> None:
        super().__init__(output, grid)
        self.source = Source(self.pairs, grid.device)

    @staticmethod
    def _is_source(node: Node) -> bool:
        return not (
            node.reads_pairs or node.value is not None or _follows_an_index(node)
        )

    def _is_slice(self, node: Node) -> bool:
        """Whether it is like ``ids[b, q_idx]``, and in range."""
        if node.op != "lookup" or not is_in_memory(table := node.inputs[0].value):
            return False
        return all(
            x.op == "index" and self.grid.lengths[min(x.axes)] <= size
            for x, size in zip(node.inputs[1:], table.shape)
        )

    def _side_programs(self, nodes: Sequence[Node]) -> list[Program]:
        return super()._side_programs([x for x in nodes if not self._is_slice(x)])

    def _box_memory(self, blocks: Sequence[int]) -> int:
        return self._source_memory(blocks)

    def _slice(self, node: Node, tokens: Box) -> Tensor:
        table, *indices = node.inputs
        sizes, strides, offset = [1] * 4, [0] * 4, table.value.storage_offset()
        for index, stride in zip(indices, table.value.stride()):
            (axis,) = index.axes
            start, stop = tokens[axis].start, tokens[axis].stop
            sizes[axis] = min(stop, self.grid.lengths[axis]) - start
            strides[axis] += stride
            offset += start * stride
        value = table.value.as_strided(sizes, strides, offset)
        for axis in node.axes & _TOKENS:
            if missing := -sizes[axis] % self.grid.tile[axis]:
                last = value.narrow(axis, -1, 1).expand(
                    *sizes[:axis], missing, *sizes[axis + 1 :]
                )
                value = torch.cat((value, last), axis)
        return value

    def _source_views(self, box: Box) -> list[Any]:
        """Each source's values, and their least and greatest in each block."""
        grid, tokens = self.grid, self.grid.tokens(box)
        computed = self._run_sides(tokens)
        is_square = all(x[QUERY] == x[KEY] for x in (box, grid.lengths, grid.tile))
        made: dict[Any, tuple[Any, ...]] = {}
        arguments: list[Any] = []
        for node in self.pairs.sources:
            key: Any = node
            if is_square and node not in computed:  # Keys can then share the queries'.
                table, *indices = node.inputs
                key = id(table.value), *(min(*x.axes, QUERY) for x in indices)
            if key not in made:
                value = (
                    computed[node] if node in computed else self._slice(node, tokens)
                )
                lo, hi = self._block_extremes(node, value)
                made[key] = (*view_of(value), *view_of(lo), *view_of(hi))
            arguments += made[key]
        return arguments

    def _classify(self, box: Box) -> list[Tensor]:
        sizes = sizes_of(box)
        states = torch.empty(sizes, dtype=torch.uint8, device=self.grid.device)
        arguments: list[Any] = [states, *sizes[1:], *self.grid.tile[2:]]
        arguments += [part.start * n for part, n in zip(box, self.grid.tile)]
        arguments += [length - 1 for length in self.grid.lengths[2:]]
        arguments += self._source_views(box) + self.source.scalars
        is_tensor = tuple([type(x) is not int for x in arguments])
        kernel = _classifier(self.source.body, len(self.pairs.sources), is_tensor)
        programs = math.prod(sizes[:3]) * cdiv(sizes[3], kernels.COLUMNS.value)
        launch(kernel, (programs, 1, 1), *arguments)
        return [states]
