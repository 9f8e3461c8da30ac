"""Gives the builder's two steps to the kernels."""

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
from torch.nn.attention._mask_analysis.program import KEY, Node
from torch.nn.attention._mask_builder.chunks import Box, cdiv, sizes_of
from torch.nn.attention._mask_builder.classify import ByBounding, Grid
from torch.nn.attention._mask_builder.panels import Panel
from torch.nn.attention._mask_builder.tables import Table

from . import bounds, exact, kernels
from .source import Source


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


def _view(x: Tensor) -> tuple[Tensor | int, ...]:
    """Only one of queries and keys varies, so their strides add up to that one's."""
    b, h, q, kv = (step if n > 1 else 0 for n, step in zip(x.shape, x.stride()))
    return x, b, h, q + kv


class ByKernel(ByBounding):
    def __init__(self, output: Node, grid: Grid) -> None:
        super().__init__(output, grid)
        self.source = Source(self.pairs, grid.device)

    @staticmethod
    def _is_source(node: Node) -> bool:
        return ByBounding._is_source(node) and node.op != "index"

    def _box_memory(self, blocks: Sequence[int]) -> int:
        return self._source_memory(blocks)

    def _classify(self, box: Box) -> list[Tensor]:
        sizes = sizes_of(box)
        states = torch.empty(sizes, dtype=torch.uint8, device=self.grid.device)
        arguments: list[Any] = [states, *sizes[1:], *self.grid.tile[2:]]
        arguments += [part.start for part in self.grid.tokens(box)]
        arguments += [length - 1 for length in self.grid.lengths[2:]]
        for value, ends in zip(*self._sources(box)):
            arguments += (*_view(value), *_view(ends.lo), *_view(ends.hi))
        arguments += self.source.scalars
        is_tensor = tuple(isinstance(x, Tensor) for x in arguments)
        kernel = _classifier(self.source.body, len(self.pairs.sources), is_tensor)
        programs = math.prod(sizes[:3]) * cdiv(sizes[3], kernels.COLUMNS.value)
        with torch.cuda.device_of(states):
            kernel[(programs,)](*arguments)
        return [states]


def list_panel(
    tables: Sequence[Table],
    panel: Panel,
    states: Tensor,
    planes: Sequence[int],
    count: bool,
    fill: bool,
) -> None:
    """One launch for the tables of rows, and one for those of columns. A panel has whole ones."""
    for axis in panel.axes:
        side = [table for table in tables if table.transposed == (axis == KEY)]
        rows = (states.mT if axis == KEY else states).contiguous()
        outputs = [
            (x.counts, x.indices, x.indices.size(-1))
            if fill
            else (x.counts, x.counts, 0)
            for x in side
        ]
        shape, strides = side[0].counts.shape, side[0].counts.stride()
        place = [
            p if n > 1 else slice(0, every)
            for p, n, every in zip(panel.box, planes, shape)
        ]
        place.append(panel.box[axis])
        sizes = sizes_of(tuple(place))
        with torch.cuda.device_of(states):
            kernels.list_blocks[math.prod(sizes), len(side)](
                rows,
                *outputs[0],
                *outputs[-1],
                *_view(rows)[1:3],
                *strides[:2],
                sum(part.start * stride for part, stride in zip(place, strides)),
                *sizes[1:],
                side[0].length,
                int(count),
            )


def launch_nothing(device: torch.device) -> None:
    """Takes a kernel through Triton's whole toolchain, and raises if that does not work."""
    states = torch.empty(1, dtype=torch.uint8, device=device)
    table = (states.new_empty(1, dtype=torch.int32),) * 2 + (0,)
    with torch.cuda.device_of(states):
        kernels.list_blocks[0, 1](states, *table, *table, *[0] * 9)
