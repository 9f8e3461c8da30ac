"""Copies a function with other leaves. What holds none of them keeps its identity."""

import collections
import contextlib
import copy
import functools
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.attention._closure.graph import (
    CONTAINERS,
    Graph,
    Kind,
    MODULE_TABLES,
    Node,
    own_attributes,
    Way,
)


_MUTABLE_CONTAINERS = (list, dict, collections.OrderedDict, collections.defaultdict)


def rebuild(graph: Graph, leaves: Sequence[Any]) -> Any:
    """Returns None if a leaf lies where no copy can have its own, as a global does."""
    try:
        return _Copier(graph, leaves).copy(graph.root)
    except _CannotCopy:
        return None


class _CannotCopy(Exception):
    pass


class _Copier:
    def __init__(self, graph: Graph, leaves: Sequence[Any]) -> None:
        pairs = zip(graph.leaves, leaves)
        self.copies = {node: leaf for node, leaf in pairs if leaf is not node.value}
        self.holders = graph.holders_of(self.copies)
        self.is_opaque = graph.is_opaque

    def copy(self, node: Node) -> Any:
        if node in self.copies:
            return self.copies[node]
        if node not in self.holders:
            return node.value
        for (way, _), target in node.edges.items():
            if way in (Way.CLASS, Way.GLOBAL, Way.MEMBER) and target in self.holders:
                raise _CannotCopy
        if node.kind == Kind.FUNCTION:
            return self._function(node)
        if node.kind == Kind.OBJECT and not issubclass(type(node.value), tuple):
            return self._mutable(node)
        return self.copies.setdefault(node, self._immutable(node))

    def _read(self, node: Node, way: int) -> dict[Any, Any]:
        edges = node.edges.items()
        return {name: self.copy(target) for (w, name), target in edges if w == way}

    def _function(self, node: Node) -> Any:
        old = node.value
        cells = [
            types.CellType() if node.edges.get((Way.CELL, k)) in self.holders else cell
            for k, cell in enumerate(old.__closure__ or ())
        ]
        new = self.copies[node] = types.FunctionType(
            old.__code__, old.__globals__, old.__name__, None, tuple(cells)
        )
        new.__qualname__ = old.__qualname__
        for k, value in self._read(node, Way.CELL).items():
            if cells[k] is not old.__closure__[k]:
                cells[k].cell_contents = value
        parts = self._read(node, Way.PART)
        new.__defaults__ = parts.get(0, old.__defaults__)
        new.__kwdefaults__ = parts.get(1, old.__kwdefaults__)
        vars(new).update(vars(old), **self._read(node, Way.ATTRIBUTE))
        return new

    def _immutable(self, node: Node) -> Any:
        old, cls, parts = node.value, type(node.value), self._read(node, Way.PART)
        if node.kind == Kind.METHOD:
            return types.MethodType(parts[0], parts.get(1, old.__self__))
        if node.kind == Kind.TRACED:
            return cls(old.program, parts[0])
        if node.kind == Kind.PARTIAL:
            new = functools.partial(parts[0], *parts.get(1, ()), **parts.get(2, {}))
            vars(new).update(vars(old), **self._read(node, Way.ATTRIBUTE))
            return new
        if own_attributes(old):
            raise _CannotCopy
        read = self._read(node, Way.ITEM)
        items = [read.get(k, item) for k, item in enumerate(tuple.__iter__(old))]
        return cls(items) if cls is torch.Size else tuple.__new__(cls, items)

    def _mutable(self, node: Node) -> Any:
        old, cls = node.value, type(node.value)
        if cls in _MUTABLE_CONTAINERS:
            new = self.copies[node] = copy.copy(old)
            for key, value in self._read(node, Way.ITEM).items():
                new[key] = value
            return new
        # A copy would run a finalizer twice, and what is opaque may know the original.
        if (
            issubclass(cls, CONTAINERS)
            or hasattr(cls, "__del__")
            or (self.is_opaque and node.escapes)
        ):
            raise _CannotCopy
        is_namespace = issubclass(cls, types.SimpleNamespace)
        base: Any = types.SimpleNamespace if is_namespace else object
        new = self.copies[node] = base.__new__(cls)
        state, read = own_attributes(new), self._read(node, Way.ATTRIBUTE)
        state.update({k: read.get(k, v) for k, v in own_attributes(old).items()})
        for name, slot in _slots_of(cls).items():  # type: ignore[arg-type]
            with contextlib.suppress(AttributeError):  # it is empty
                slot.__set__(new, read[name] if name in read else slot.__get__(old))
        for table in MODULE_TABLES if issubclass(cls, torch.nn.Module) else ():
            state[table] = {k: read.get(k, v) for k, v in state[table].items()}
        return new


@functools.lru_cache(maxsize=1024)
def _slots_of(cls: type) -> dict[str, Any]:
    return {
        name: member
        for base in reversed(cls.__mro__)
        for name, member in vars(base).items()
        if type(member) is types.MemberDescriptorType and "__slots__" in vars(base)
    }
