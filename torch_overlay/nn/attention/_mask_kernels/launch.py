"""Gives the builder's two steps to the kernels."""

import functools
import hashlib
import linecache
import math
from collections.abc import Iterator, Sequence
from typing import Any

import triton
import triton.language as tl

import torch
from torch import Tensor
from torch.nn.attention._mask_analysis.program import KEY, Node, QUERY
from torch.nn.attention._mask_builder.chunks import Box, cdiv, sizes_of
from torch.nn.attention._mask_builder.classify import ByBounding, FULL, Grid, PARTIAL
from torch.nn.attention._mask_builder.panels import Panel
from torch.nn.attention._mask_builder.tables import Table

from . import bounds, exact, kernels
from .source import Source


# The kernel's arguments are flat, since Triton specializes on the numbers in a tuple.
_MODULE = """
@triton.jit
def bound(inputs, b, h, q, kv):
{bound}
@triton.jit
def evaluate(inputs, b, h, q, kv):
{evaluate}
@triton.jit(do_not_specialize=range({count}))
def classify_blocks({parameters}):
    kernels.classify(bound, evaluate, ({inputs}), a0, (a1, a2, a3), (a4, a5))
"""


@functools.cache
def _classifier(body: str, sources: int, is_tensor: tuple[bool, ...]) -> Any:
    """Each source has three views, each a pointer and three strides."""
    names = [f"a{k}" for k in range(len(is_tensor))]
    inputs, scalars = names[6 : 6 + 12 * sources], names[6 + 12 * sources :]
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

    def _classify(self, box: Box) -> list[Tensor]:
        sizes = sizes_of(box)
        states = torch.empty(sizes, dtype=torch.uint8, device=self.grid.device)
        arguments: list[Any] = [states, *sizes[1:], *self.grid.tile[2:]]
        for value, ends in zip(*self._sources(box)):
            arguments += (*_view(value), *_view(ends.lo), *_view(ends.hi))
        arguments += self.source.scalars
        is_tensor = tuple(isinstance(x, Tensor) for x in arguments)
        kernel = _classifier(self.source.body, len(self.pairs.sources), is_tensor)
        programs = math.prod(sizes[:3]) * cdiv(sizes[3], kernels.COLUMNS.value)
        with torch.cuda.device_of(states):
            kernel[(programs,)](*arguments)
        return [states]


class KernelTable(Table):
    """Takes the states themselves, a whole panel at a time. Its panels have whole rows."""

    def parts(
        self, panel: Panel, states: Tensor, planes: Sequence[int]
    ) -> Iterator[tuple[Box, Tensor, int]]:
        axis = KEY if self.transposed else QUERY
        if axis in panel.axes:
            place = [p if n > 1 else slice(None) for p, n in zip(panel.box, planes)]
            rows = states.mT if self.transposed else states
            yield (*place, panel.box[axis]), rows.contiguous(), 0

    def count(self, place: Box, states: Tensor, first: int) -> None:
        self._list(states, self.counts[place], self.counts, 0)

    def fill(self, place: Box, states: Tensor, first: int) -> None:
        indices = self.indices[place]
        self._list(states, self.counts[place], indices, indices.size(-1))

    count_and_fill = fill

    def _list(
        self, states: Tensor, counts: Tensor, indices: Tensor, width: int
    ) -> None:
        kinds = (PARTIAL, FULL) if self.kind is None else (self.kind, self.kind)
        with torch.cuda.device_of(states):
            kernels.list_blocks[(counts.numel(),)](
                states,
                counts,
                indices,
                *_view(states)[1:3],
                *counts.stride()[:2],
                *counts.shape[1:],
                self.length,
                width,
                *kinds,
            )
