"""Follows the summary of a function's code over the values that the function holds.

Variables, attributes, items and calls are followed exactly. Of a value that *escapes* from
those, the walk takes all that the code might use: its items, its special methods, and each
attribute that is read from any unknown value. Where that is not enough, the graph is opaque.
"""

import builtins
import collections
import enum
import functools
import operator
import sys
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.attention._closure.bytecode import summarize
from torch.nn.attention._closure.graph import (
    CONTAINERS,
    Graph,
    Kind,
    MODULE_TABLES,
    Node,
    own_attributes,
    Way,
)


# A function that reads more is opaque. The last two limit a container that escapes.
_MAX_READS, _MAX_ITEMS, _MAX_PLAIN_ITEMS = 512, 64, 1024

_MISSING = object()
_KEYS = (int, str)
_PLAIN_TYPES = {*_KEYS, type(None), bool, float, complex, bytes, range}
_PLAIN_TYPES |= {torch.dtype, torch.device}
_TENSOR_LIBRARIES = {"torch", "numpy", "sympy", "triton"}
_LIBRARIES = _TENSOR_LIBRARIES | sys.stdlib_module_names
_LOOKUPS = (dict.get, dict.__getitem__, list.__getitem__, tuple.__getitem__)
_READ_ANY_ATTRIBUTE: tuple[Any, ...] = (getattr, hasattr, vars, dir, id, hash)
_READ_ANY_ATTRIBUTE += (operator.attrgetter, operator.methodcaller)
_READ_ANYTHING = (eval, exec, globals, locals, __import__)
_METHOD_TYPES = (
    types.FunctionType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
)
_TUPLE_FIELD = type(collections.namedtuple("Pair", "first").first)  # type: ignore[attr-defined]
# Using an object in an expression runs none of these.
_UNUSED_METHODS = {
    f"__{name}__"
    for name in "init new post_init init_subclass del repr str dir hash getattr getattribute "
    "setattr delattr setitem delitem reduce reduce_ex getstate setstate copy deepcopy "
    "replace annotate".split()
}


class _Bound(NamedTuple):
    """A method that the code takes from an object."""

    function: Node
    owner: Node


def _member(cls: type, name: str) -> Any:
    for base in cls.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return _MISSING


@functools.lru_cache(maxsize=1024)
def _special_methods(cls: type) -> list[str]:
    names = {
        name
        for base in cls.__mro__
        for name, member in vars(base).items()
        if name.startswith("__") and isinstance(member, types.FunctionType)
    }
    return sorted(names - _UNUSED_METHODS)


def _package(value: Any) -> str:
    """Of a function, a class or a module."""
    if type(value) is types.FunctionType:
        name = value.__globals__.get("__name__")
    else:
        name = value.__module__ if isinstance(value, type) else value.__name__
    return str(name).partition(".")[0]


@functools.lru_cache(maxsize=1024)
def _unfollowed_attributes(cls: enum.EnumMeta) -> set[str]:
    """An enum is a constant to the walk, unless one of these is used."""
    own = [base for base in cls.__mro__ if _package(base) not in _LIBRARIES]
    names = {
        name
        for base in own
        for name, member in vars(base).items()
        if isinstance(member, (types.FunctionType, property, classmethod, staticmethod))
    }
    member: Any
    for member in cls:
        state = vars(member) | {"value": member.value}
        names |= {k for k, v in state.items() if type(v) not in _PLAIN_TYPES}
    return names - _UNUSED_METHODS - {"__objclass__", "__format__"}


def _holds_values(function: Any) -> bool:
    keywords = function.__kwdefaults__ or {}
    defaults = (*(function.__defaults__ or ()), *keywords.values())
    return bool(function.__closure__) or any(
        issubclass(type(value), torch.Tensor) for value in defaults
    )


def _has_parts(value: Any) -> bool:
    if type(value) is Node:
        return value.kind not in (Kind.LEAF, Kind.CONSTANT, Kind.OPAQUE)
    return type(value) is _Bound


class _Walk:
    """A value here is a Node, a _Bound, an int or a str, or None if it is unknown."""

    def __init__(self, function: Any) -> None:
        self.root = Node(function, 0)
        self.nodes = {id(function): self.root}
        self.reads = [self.root.label()]  # all that the walk has seen, in order
        self.results: dict[Any, Any] = {}  # of calls
        self.escaped: list[Node] = []  # those that have attributes
        self.loose_names: list[str] = []  # the attributes read from unknown values
        self.reads_any_attribute = False
        self.is_opaque = False

    def read(self, holder: Node, way: int, name: Any, value: Any) -> Any:
        if len(self.reads) > _MAX_READS:
            raise OverflowError
        cls = type(value)
        if cls in _PLAIN_TYPES or value is _MISSING:
            self.reads.append((way, name, cls, repr(value) if cls is float else value))
            return value if cls in _KEYS else None
        if (node := self.nodes.get(id(value))) is None:
            node = self.nodes[id(value)] = Node(value, len(self.nodes))
        self.reads.append((way, name, node.number, node.label()))
        holder.edges[way, name] = node
        return node

    def give_up(self, *values: Any) -> None:
        self.is_opaque = True
        self.escape(*values)

    def run(self, function: Node, code: types.CodeType, scope: dict[str, Any]) -> Any:
        steps, result = summarize(code)
        values: list[Any] = [None]
        for step in steps:
            operation, value = step[0], None
            if operation == "escape":
                if values[step[1]] is not None:
                    self.escape(values[step[1]])
            elif operation == "variable":
                value = scope.get(step[1])
            elif operation == "constant":
                value = step[1]
            elif operation == "item":
                value = self.item(values[step[1]], values[step[2]])
            elif operation == "attribute":
                value = self.attribute(values[step[1]], step[2])
            elif operation == "call":
                given = [values[register] for register in step[2]]
                count = len(given) - len(step[3])
                keywords = dict(zip(step[3], given[count:]))
                value = self.call(values[step[1]], given[:count], keywords)
            elif operation == "global":
                builtin = vars(builtins).get(step[1])
                found = function.value.__globals__.get(step[1], builtin)
                value = self.read(function, Way.GLOBAL, step[1], found)
            elif operation == "nested":
                self.escape(self.run(function, step[1], {}))
            elif operation == "import":
                self.is_opaque |= step[1].partition(".")[0] not in _LIBRARIES
            else:
                self.reads_any_attribute = True
            values.append(value)
        return values[result]

    # Calls. ``has_more`` says that the caller is unknown, and may pass further arguments.

    def call(
        self,
        callee: Any,
        args: Sequence[Any],
        keywords: dict[str, Any],
        has_more: bool = False,
    ) -> Any:
        if type(callee) is _Bound:
            return self.call(callee.function, [callee.owner, *args], keywords, has_more)
        value: Any = callee.value if type(callee) is Node else None
        kind = callee.kind if type(callee) is Node else None
        if kind == Kind.FUNCTION:
            return self.call_function(callee, args, keywords, has_more)
        if kind == Kind.METHOD:
            function = self.read(callee, Way.PART, 0, value.__func__)
            owner = self.read(callee, Way.PART, 1, value.__self__)
            return self.call(function, [owner, *args], keywords, has_more)
        if kind == Kind.PARTIAL:
            function = self.read(callee, Way.PART, 0, value.func)
            first = self.arguments(callee, 1, value.args).values()
            named = self.arguments(callee, 2, value.keywords)
            if has_more:
                self.escape(*named.values())
                named = {}
            return self.call(function, [*first, *args], named | keywords, has_more)
        if kind == Kind.OBJECT:
            method = self.attribute(callee, "__call__")
            return self.call(method, args, keywords, has_more)
        if kind == Kind.CONSTANT and len(args) > 1 and not has_more:
            if value is isinstance:  # the labels hold the types
                return None
            if value in (getattr, hasattr) and type(args[1]) is str:
                self.escape(*args[2:])
                found = self.attribute(args[0], args[1])
                return found if value is getattr else None
            if value in _LOOKUPS and _has_parts(args[0]) and type(args[1]) in _KEYS:
                self.escape(*args[2:])
                return self.stored_item(args[0], args[1])
        return self.escape(callee, *args, *keywords.values())

    def call_function(
        self, node: Node, args: Sequence[Any], keywords: dict[str, Any], has_more: bool
    ) -> Any:
        function, given = node.value, [*args, *keywords.values()]
        if function is torch.nn.Module.__call__ and args and type(args[0]) is Node:
            for name in ("_forward_pre_hooks", "_forward_hooks"):
                hooks = self.attribute(args[0], name)
                self.escape(hooks, *given if hooks.value else ())
            forward = self.attribute(args[0], "forward")
            return self.call(forward, args[1:], keywords, has_more)
        if not _holds_values(function) and not any(map(_has_parts, given)):
            if (package := _package(function)) in _LIBRARIES:
                self.reads_any_attribute |= package not in _TENSOR_LIBRARIES
                return self.escape(*given)

        call = (node, tuple(args), tuple(keywords.items()), has_more)
        if call not in self.results:
            self.results[call] = _MISSING
            scope = self.scope_of(node, args, keywords, has_more)
            result = self.run(node, function.__code__, scope)
            if self.results[call] is None:
                self.escape(result)
            self.results[call] = result
        elif self.results[call] is _MISSING:  # it is recursive, and has no result yet
            self.results[call] = None
        return self.results[call]

    def scope_of(
        self, node: Node, args: Sequence[Any], keywords: dict[str, Any], has_more: bool
    ) -> dict[str, Any]:
        function, code = node.value, node.value.__code__
        count, names = code.co_argcount, code.co_varnames
        defaults = self.arguments(node, 0, function.__defaults__).values()
        scope = dict(zip(reversed(names[:count]), reversed(defaults)))
        scope.update(self.arguments(node, 1, function.__kwdefaults__))
        if has_more:
            self.escape(*scope.values())
            scope = {}
        for name, value in keywords.items():
            if name in names[code.co_posonlyargcount : count + code.co_kwonlyargcount]:
                scope[name] = value
            else:
                self.escape(value)
        scope.update(zip(names[:count], args))
        self.escape(*args[count:])
        for k, cell in enumerate(function.__closure__ or ()):
            try:
                contents = cell.cell_contents
            except ValueError:
                contents = _MISSING
            scope[code.co_freevars[k]] = self.read(node, Way.CELL, k, contents)
        return scope

    def arguments(self, holder: Node, part: int, values: Any) -> dict[Any, Any]:
        """Reads a tuple or a dict of them."""
        if not values:
            return {}
        node = self.read(holder, Way.PART, part, values)
        pairs = values.items() if isinstance(values, dict) else enumerate(values)
        return {key: self.read(node, Way.ITEM, key, value) for key, value in pairs}

    # Attributes and items, looked up as Python does

    def attribute(self, node: Any, name: str) -> Any:
        self.reads_any_attribute |= name == "__getattribute__"
        if node is None and name not in self.loose_names:
            self.loose_names.append(name)
            for escaped in list(self.escaped):
                self.escape_attribute(escaped, name)
        if node is None or type(node) in _KEYS:
            return None
        if type(node) is _Bound or node.kind in (Kind.METHOD, Kind.TRACED):
            return self.give_up(node)
        if issubclass(type(node.value), (enum.Enum, enum.EnumMeta)):
            return self.attribute(None, name)
        if not _has_parts(node):
            is_added = node.kind == Kind.LEAF and not hasattr(type(node.value), name)
            return self.give_up(node) if is_added else self.escape(node)
        if node.kind == Kind.NAMESPACE:
            return self.shared_attribute(node, name)

        value, cls = node.value, type(node.value)
        member, state = _member(cls, name), own_attributes(value)
        own = state.get(name, _MISSING)
        if type(_member(cls, "__getattribute__")) is types.FunctionType:
            # Configs use it to rename their settings, and only running it shows how.
            if not hasattr(type(member), "__get__"):
                found = getattr(value, name, _MISSING)
                if type(found) in _PLAIN_TYPES:
                    return self.read(node, Way.ATTRIBUTE, name, found)
                self.is_opaque |= found is not own and found is not member
        if own is not _MISSING and not hasattr(type(member), "__set__"):
            return self.read(node, Way.ATTRIBUTE, name, own)
        if member is not _MISSING:
            return self.bound_member(node, name, member)
        for table in MODULE_TABLES if issubclass(cls, torch.nn.Module) else ():
            if name in state[table]:
                return self.read(node, Way.ATTRIBUTE, name, state[table][name])
        fallback = _member(cls, "__getattr__")
        if fallback is _MISSING or fallback is torch.nn.Module.__getattr__:
            return self.read(node, Way.ATTRIBUTE, name, _MISSING)
        return self.call(self.bound_member(node, "__getattr__", fallback), [name], {})

    def shared_attribute(self, node: Node, name: str) -> Any:
        value = node.value
        if isinstance(value, type):
            if (member := _member(value, name)) is not _MISSING:
                return self.bound_member(node, name, member)
        elif name in (state := own_attributes(value)):
            return self.read(node, Way.GLOBAL, name, state[name])
        is_computed = hasattr(type(value), "__getattr__") or "__getattr__" in vars(
            value
        )
        self.is_opaque |= name == "__dict__"
        self.is_opaque |= is_computed and _package(value) not in _LIBRARIES
        return None

    def bound_member(self, node: Node, name: str, member: Any) -> Any:
        """What an attribute of a class gives to ``node``, which is an instance or that class."""
        kind, is_class = type(member), node.kind == Kind.NAMESPACE
        read = functools.partial(self.read, node, Way.CLASS, name)
        if kind is staticmethod:
            return read(member.__func__)
        if name == "__class__" and not is_class:
            return read(type(node.value))
        if kind is classmethod:
            owner = node if is_class else self.attribute(node, "__class__")
            return _Bound(read(member.__func__), owner)
        if kind in (property, functools.cached_property):
            getter = read(member.fget if kind is property else member.func)
            return self.escape(getter) if is_class else self.call(getter, [node], {})
        if is_class or not hasattr(kind, "__get__"):
            return read(member)
        if kind in _METHOD_TYPES:
            return _Bound(read(member), node)
        if kind is _TUPLE_FIELD:
            return self.stored_item(node, node.value._fields.index(name))
        if kind is types.MemberDescriptorType and node.kind == Kind.OBJECT:
            try:
                return self.read(node, Way.ATTRIBUTE, name, member.__get__(node.value))
            except AttributeError:  # the slot is empty
                return self.read(node, Way.ATTRIBUTE, name, _MISSING)
        return self.give_up()

    def item(self, node: Any, key: Any) -> Any:
        if type(node) is not Node or node.kind != Kind.OBJECT:
            return self.escape(node, key)
        if type(node.value) in (torch.nn.ModuleList, torch.nn.Sequential):
            if type(key) is int and -len(node.value) <= key < len(node.value):
                return self.attribute(node, list(node.value._modules)[key])
        if type(node.value) is torch.nn.ParameterList and type(key) is int:
            return self.attribute(node, str(range(len(node.value))[key]))
        if type(node.value) is torch.nn.ParameterDict and type(key) is str:
            return self.attribute(node, key)
        return self.call(self.attribute(node, "__getitem__"), [key], {})

    def stored_item(self, node: Node, key: int | str) -> Any:
        value = node.value
        if issubclass(type(value), dict):
            found = dict.get(value, key, _MISSING)
            self.is_opaque |= found is _MISSING and hasattr(type(value), "__missing__")
            return self.read(node, Way.ITEM, key, found)
        base: Any = list if issubclass(type(value), list) else tuple
        if type(key) is int and -(size := base.__len__(value)) <= key < size:
            return self.read(node, Way.ITEM, key % size, base.__getitem__(value, key))
        return self.read(node, Way.ITEM, key, _MISSING)

    # Escapes

    def escape(self, *values: Any) -> None:
        for node in values:
            if type(node) is _Bound:
                self.escape(self.call(node, [], {}, has_more=True))
            elif type(node) is Node and not node.escapes:
                node.escapes = True
                if node.kind != Kind.LEAF:
                    self.escape_node(node)

    def escape_node(self, node: Node) -> None:
        value, kind = node.value, node.kind
        if kind == Kind.OPAQUE:
            self.give_up()
        elif kind == Kind.TRACED:
            self.escape(*self.arguments(node, 0, value.inputs).values())
        elif kind in (Kind.FUNCTION, Kind.METHOD, Kind.PARTIAL):
            self.escape(self.call(node, [], {}, has_more=True))
            if kind != Kind.METHOD and vars(value).keys() - {"__wrapped__"}:
                self.escape_object(node, ())
        elif kind == Kind.OBJECT:
            if issubclass(type(value), CONTAINERS):
                self.escape_items(node)
            if node.is_instance():
                self.escape_object(node, _special_methods(type(value)))  # type: ignore[arg-type]
        elif kind == Kind.NAMESPACE and _package(value) not in _LIBRARIES:
            is_class = isinstance(value, type)
            methods = (
                [*_special_methods(value), "__new__", "__init__"] if is_class else []
            )
            self.escape_object(node, methods)
        else:
            self.reads_any_attribute |= value in _READ_ANY_ATTRIBUTE
            self.is_opaque |= value in _READ_ANYTHING
            if type(value) is types.BuiltinMethodType:  # such as table.get
                owner = value.__self__
                self.is_opaque |= not isinstance(owner, type | types.ModuleType | None)

    def escape_object(self, node: Node, special_methods: Sequence[str]) -> None:
        cls = type(node.value)
        alike = any(
            type(other.value) is cls or other.value is cls for other in self.escaped
        )
        self.escaped.append(node)
        for name in (*special_methods, *self.loose_names):
            # A dataclass's __eq__ reads every field, but only beside another of its class.
            if name != "__eq__" or alike or not hasattr(cls, "__dataclass_fields__"):
                self.escape_attribute(node, name)

    def escape_attribute(self, node: Node, name: str) -> None:
        self.escape(self.attribute(node, name))
        if node.kind == Kind.OBJECT:  # super() and type() find what others override
            members = [
                vars(c)[name] for c in type(node.value).__mro__ if name in vars(c)
            ]
            for depth, member in enumerate(members):
                if depth or name in own_attributes(node.value):
                    self.escape(self.bound_member(node, f"{name} {depth}", member))

    def escape_items(self, node: Node) -> None:
        value = node.value
        base: Any = next(base for base in CONTAINERS if issubclass(type(value), base))
        if base.__len__(value) > _MAX_PLAIN_ITEMS:
            return self.give_up()
        is_dict = issubclass(base, dict)
        keys = tuple(base.keys(value)) if is_dict else ()
        items = tuple(base.values(value) if is_dict else base.__iter__(value))
        kinds = tuple(map(type, items + keys))
        self.reads.append(len(items))
        if _PLAIN_TYPES.issuperset(kinds):
            self.reads.append((kinds, items + keys))
        elif len(items) > _MAX_ITEMS:
            self.give_up()
        elif base in (set, frozenset) or any(type(key) not in _KEYS for key in keys):
            for k, item in enumerate(items + keys):
                self.escape(self.read(node, Way.MEMBER, k, item))
        else:
            for key, item in zip(keys or range(len(items)), items):
                self.escape(self.read(node, Way.ITEM, key, item))
        return None

    def runs_enum_code(self) -> bool:
        values = [
            node.value for node in self.nodes.values() if node.kind == Kind.CONSTANT
        ]
        classes = [type(x) if isinstance(x, enum.Enum) else x for x in values]
        return any(
            self.reads_any_attribute
            or name.startswith("__")
            or name in self.loose_names
            for cls in classes
            if isinstance(cls, enum.EnumMeta)
            for name in _unfollowed_attributes(cls)
        )


def walk(function: Any, num_arguments: int) -> Graph:
    """Never raises."""
    try:
        state = _Walk(function)
        state.escape(state.call(state.root, [None] * num_arguments, {}))
        is_unsure = state.reads_any_attribute and bool(state.escaped)
        is_unsure |= state.runs_enum_code()
        nodes = list(state.nodes.values())
        return Graph(nodes, state.reads, state.is_opaque or is_unsure)
    except Exception:
        # It reads too much, or holds something stranger than these rules allow for.
        root = Node(None, 0)
        root.value = function
        return Graph([root], [], is_opaque=True)
