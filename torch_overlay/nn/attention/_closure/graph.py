"""The values that a function reads, as a graph."""

import collections
import enum
import functools
import numbers
import types
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention._traced_mod import TracedMaskMod, TracedScoreMod


class Way:
    """How an edge leads on. Leaves are in this order, on which saved programs rely."""

    CELL = 0
    PART = 1  # such as a function's defaults, or a method's self
    CLASS = 2
    ATTRIBUTE = 3
    ITEM = 4
    GLOBAL = 5
    MEMBER = 6  # of a set, or of a dict whose keys are objects


class Kind:
    LEAF = "leaf"
    CONSTANT = "constant"  # such as an operator or an enum
    OPAQUE = "opaque"  # its state is out of Python's sight
    NAMESPACE = "namespace"  # a class or a Python module
    OBJECT = "object"  # an instance or a container
    FUNCTION = "function"
    METHOD = "method"
    PARTIAL = "partial"
    TRACED = "traced"


CONTAINERS = (collections.OrderedDict, dict, list, tuple, set, frozenset)
MODULE_TABLES = ("_parameters", "_buffers", "_modules")

_CALLABLES = {
    types.FunctionType: Kind.FUNCTION,
    types.MethodType: Kind.METHOD,
    functools.partial: Kind.PARTIAL,
    TracedMaskMod: Kind.TRACED,
    TracedScoreMod: Kind.TRACED,
}
_CONSTANT_TYPES = (
    *(enum.Enum, enum.EnumMeta, numbers.Number, torch.layout, torch.memory_format),
    *(torch._ops.OperatorBase, torch._ops.OpOverloadPacket, types.BuiltinFunctionType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType),
)
_TRANSPARENT = {*CONTAINERS, collections.defaultdict, torch.Size}
_TRANSPARENT |= {types.SimpleNamespace, object}
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def _is_written_in_python(cls: type) -> bool:
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE and not (
        isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
    )


@functools.lru_cache(maxsize=1024)
def kind_of(cls: type) -> str:
    if cls in _CALLABLES:
        return _CALLABLES[cls]
    if issubclass(cls, (Tensor, torch.SymInt, torch.SymFloat)):
        return Kind.LEAF
    if issubclass(cls, _CONSTANT_TYPES):
        return Kind.CONSTANT
    if issubclass(cls, (type, types.ModuleType)):
        return Kind.NAMESPACE
    if all(base in _TRANSPARENT or _is_written_in_python(base) for base in cls.__mro__):
        return Kind.OBJECT
    return Kind.OPAQUE


def own_attributes(value: Any) -> dict[str, Any]:
    """``vars(value)``, without running any of its code."""
    has_dict = type(value).__dictoffset__
    return object.__getattribute__(value, "__dict__") if has_dict else {}


class Node:
    __slots__ = ("value", "kind", "number", "edges", "escapes")

    def __init__(self, value: Any, number: int) -> None:
        self.value = value
        self.kind = kind_of(type(value))  # type: ignore[arg-type]
        self.number = number
        self.edges: dict[tuple[int, Any], Node] = {}  # by way, and name or index
        self.escapes = False  # it is used as a whole, and not only for its parts

    def label(self) -> Any:
        """What a node of another function must share with it, beside what is read of it."""
        value, kind = self.value, self.kind
        if kind == Kind.FUNCTION:
            return value.__code__
        if kind == Kind.TRACED:
            return value.program
        if kind in (Kind.CONSTANT, Kind.NAMESPACE):
            return type(value), value
        return kind if kind == Kind.LEAF else type(value)

    def is_instance(self) -> bool:
        return self.kind == Kind.OBJECT and type(self.value) not in CONTAINERS

    def children(self) -> list["Node"]:
        if issubclass(type(self.value), dict) and dict.__len__(self.value) <= 64:
            places = {key: place for place, key in enumerate(dict.keys(self.value))}
            edges = sorted(self.edges, key=lambda e: (e[0], places.get(e[1], -1)))
        else:
            edges = sorted(self.edges, key=lambda e: (e[0], type(e[1]) is str, e[1]))
        return [self.edges[edge] for edge in edges]


def _depth_first(roots: Iterable[Node]) -> dict[Node, None]:
    found: dict[Node, None] = {}
    pending = list(roots)
    while pending:
        if (node := pending.pop()) not in found:
            found[node] = None
            pending += reversed(node.children()) if node.edges else ()
    return found


def _is_shared(holder: Node, way: int) -> bool:
    return way in (Way.GLOBAL, Way.CLASS) or holder.kind == Kind.FUNCTION


class Graph:
    """Two functions with equal keys, neither opaque, compute the same from the same leaves."""

    def __init__(self, nodes: list[Node], reads: list[Any], is_opaque: bool) -> None:
        self.nodes, self.root = nodes, nodes[0]
        self.is_opaque = is_opaque  # the function may read more than the graph shows
        self.leaves = [n for n in nodes if n.kind == Kind.LEAF and n.escapes]
        if len(self.leaves) > 1:
            order = _depth_first([self.root])
            self.leaves = [n for n in order if n.kind == Kind.LEAF and n.escapes]
        self.key = (*reads, *[leaf.number for leaf in self.leaves])

    def holders_of(self, nodes: Collection[Node]) -> set[Node]:
        """Those nodes, and all that lead to one."""
        holders, count = set(nodes), 0
        while count < (count := len(holders)):
            for node in reversed(self.nodes):
                if not holders.isdisjoint(node.edges.values()):
                    holders.add(node)
        return holders

    def shared(self) -> Collection[Node]:
        """What hangs on a function or a class, which a deep copy or a pickle takes as it is."""
        return _depth_first(
            target
            for node in self.nodes
            for (way, _), target in node.edges.items()
            if _is_shared(node, way)
        )

    def holds_a_shared_object(self) -> bool:
        """Whether a deep copy or a pickle may compute something else, as with ``kind is CAUSAL``."""
        shared = self.shared()
        compared = {n for n in shared if n.is_instance() and n.escapes}
        return (self.is_opaque and bool(compared)) or any(
            target in compared
            for node in self.nodes
            for (way, _), target in node.edges.items()
            if node not in shared and not _is_shared(node, way)
        )
