"""Takes a Python callable apart into its tensors and the rest, and puts it together again.

The walk follows whatever the callable's code can reach: closure cells, defaults, globals,
containers, partials, bound methods, and those attributes of objects that the code names. The
result is a *skeleton* of nested tuples. Two callables with equal skeletons compute the same
function of their tensors; a value that the walk does not understand equals only itself.
"""

import copyreg
import dis
import enum
import functools
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.utils._pytree as pytree
from torch import Tensor
from torch.nn.attention._traced_mod import TracedMod


_VALUE_TYPES = frozenset(
    [
        type(None),
        bool,
        int,
        complex,
        str,
        bytes,
        range,
        frozenset,
        torch.dtype,
        torch.device,
    ]
)
_LEAF_TYPES = (Tensor, torch.SymInt, torch.SymFloat)
_LIBRARIES = frozenset(sys.stdlib_module_names) | {"torch", "numpy", "sympy", "triton"}
_DYNAMIC_ACCESS = frozenset(
    ["getattr", "vars", "__dict__", "attrgetter", "__getattribute__"]
)
# Special methods that evaluating an expression does not run.
_LIFECYCLE_METHODS = frozenset(
    f"__{name}__"
    for name in "init new post_init init_subclass del repr str hash eq setattr delattr "
    "reduce reduce_ex getstate setstate copy deepcopy replace annotate".split()
)
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_EMPTY_CELL = object()


class Identity:
    """Compares a value by identity."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


class _CodeFacts(NamedTuple):
    global_names: tuple[str, ...]
    attribute_names: frozenset[str]
    maybe_called: frozenset[str]  # variables used other than as `variable.attribute`


@functools.lru_cache(maxsize=1024)
def _facts(code: types.CodeType) -> _CodeFacts:
    global_names, maybe_called, names = set(), set(), set(code.co_names)
    instructions = list(dis.get_instructions(code))
    for instruction, following in zip(instructions, instructions[1:]):
        if instruction.opname == "LOAD_GLOBAL":
            global_names.add(instruction.argval)
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            if following.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
                maybe_called.add(instruction.argval)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            nested = _facts(constant)
            global_names.update(nested.global_names)
            names.update(nested.attribute_names)
            maybe_called.update(nested.maybe_called)
    return _CodeFacts(
        tuple(sorted(global_names)), frozenset(names), frozenset(maybe_called)
    )


def _is_library(module_name: Any) -> bool:
    return isinstance(module_name, str) and module_name.partition(".")[0] in _LIBRARIES


def _is_plain_class(cls: type) -> bool:
    """Whether its instances are nothing but their attributes."""
    is_heap_type = 1 << 9
    if not all(
        base in (object, types.SimpleNamespace) or base.__flags__ & is_heap_type
        for base in cls.__mro__
    ) or hasattr(cls, "_pybind11_conduit_v1_"):
        return False
    return (
        not _is_library(cls.__module__)
        or cls.__module__.startswith("torch.nn.")
        or cls is types.SimpleNamespace
        or issubclass(cls, torch.nn.Module)
    )


def _attributes(instance: Any) -> dict[str, Any]:
    slots = copyreg._slotnames(type(instance))  # type: ignore[attr-defined]
    state = {name: getattr(instance, name) for name in slots if hasattr(instance, name)}
    state.update(getattr(instance, "__dict__", ()))
    if isinstance(instance, torch.nn.Module):
        for table in _MODULE_TABLES:
            state.update(state.pop(table))
    return state


class Walk:
    def __init__(self, root: Any) -> None:
        # An object is filtered by the attribute names in all reachable code, and that
        # code is only known after the walk. So walk until the names stop growing.
        self._names: set[str] = set()
        while True:
            self.leaves: list[Any] = []
            self.originals: list[
                Any
            ] = []  # what a rebuilt node takes its other parts from
            # Whether a tensor hangs on a global, a class or a Python module.
            self.has_shared_leaves = False
            self._seen: dict[int, int] = {}
            self._alive: list[Any] = []  # so that no id in _seen is used again
            self._holds_leaves: set[int] = set()
            self._leaf_visits = 0
            self._names_at_first_filter: int | None = None
            self.skeleton = self._visit(root)
            if self._names_at_first_filter in (None, len(self._names)):
                return

    def _visit(self, value: Any, may_be_called: bool = True) -> tuple[Any, ...]:
        cls = type(value)
        if cls in _VALUE_TYPES:
            return ("value", cls, value)
        if cls is tuple:
            return ("tuple", tuple([self._visit(item) for item in value]))
        if cls is float:
            return ("float", value.hex())
        if id(value) in self._seen:
            self._leaf_visits += id(value) in self._holds_leaves
            return ("again", self._seen[id(value)])

        visits = self._leaf_visits
        skeleton = self._visit_new(value, may_be_called)
        if self._leaf_visits > visits:
            self._holds_leaves.add(id(value))
        return skeleton

    def _remember(self, value: Any, original: Any = None) -> None:
        self._seen[id(value)] = len(self.originals)
        self._alive.append(value)
        self.originals.append(original)

    def _visit_new(self, value: Any, may_be_called: bool) -> tuple[Any, ...]:
        cls = type(value)
        if isinstance(value, _LEAF_TYPES):
            self._remember(value)
            self.leaves.append(value)
            self._leaf_visits += 1
            return ("leaf",)
        if cls is types.FunctionType:
            return self._visit_function(value)
        if cls is functools.partial:
            parts = (value.func, value.args, tuple(value.keywords.items()))
            return ("partial", self._visit(parts))
        if cls is types.MethodType:
            return (
                "method",
                self._visit(value.__func__),
                self._visit(value.__self__, False),
            )
        if cls in (staticmethod, classmethod, property):
            return (
                "descriptor",
                cls,
                self._visit(value.fget if cls is property else value.__func__),
            )
        if cls is list:
            self._remember(value)
            return ("list", tuple([self._visit(item) for item in value]))
        if cls is dict:
            self._remember(value)
            return ("dict", self._visit(tuple(value.items())))
        if isinstance(value, TracedMod):
            return ("traced", cls, value.program, self._visit(value.inputs))
        if cls is set:
            return ("value", frozenset, frozenset(value))
        if cls is torch.Size:
            return ("size", self._visit(tuple(value)))
        if pytree.is_namedtuple_instance(value):
            return ("namedtuple", self._visit(cls), self._visit(tuple(value)))
        if isinstance(value, types.ModuleType) and not _is_library(value.__name__):
            self._remember(value, value)
            return (
                "module",
                Identity(value),
                self._visit_shared(vars(value), self._filter()),
            )
        if isinstance(value, type) and not _is_library(value.__module__):
            return self._visit_class(value)
        if isinstance(value, (dict, list, tuple)) and cls in pytree.SUPPORTED_NODES:
            children, context = pytree.SUPPORTED_NODES[cls].flatten_fn(value)
            context_skeleton = self._visit(
                tuple(context) if type(context) is list else context
            )
            return ("container", cls, context_skeleton, self._visit(tuple(children)))
        if not isinstance(value, (enum.Enum, type)) and _is_plain_class(cls):
            return self._visit_instance(value, may_be_called)
        return ("opaque", Identity(value))

    def _filter(self) -> set[str] | None:
        """The attribute names that matter; None if any may."""
        if self._names_at_first_filter is None:
            self._names_at_first_filter = len(self._names)
        return self._names if self._names.isdisjoint(_DYNAMIC_ACCESS) else None

    def _visit_shared(
        self, namespace: Any, names: Any, maybe_called: Any = None
    ) -> tuple[Any, ...]:
        if names is None:
            names = [name for name in namespace if not name.startswith("__")]
        visits = self._leaf_visits
        entries = [
            (
                name,
                self._visit(
                    namespace[name], maybe_called is None or name in maybe_called
                ),
            )
            for name in sorted(names)
            if name in namespace
        ]
        self.has_shared_leaves |= self._leaf_visits > visits
        return tuple(entries)

    def _visit_function(self, function: types.FunctionType) -> tuple[Any, ...]:
        code = function.__code__
        is_library = _is_library(function.__globals__.get("__name__"))
        facts = _facts(code)
        self._names |= facts.attribute_names
        parts = (function.__globals__, function.__name__, function.__qualname__)
        has_state = (
            function.__closure__ or function.__defaults__ or function.__kwdefaults__
        )
        self._remember(
            function, (*parts, None if has_state or function.__dict__ else function)
        )

        cells = []
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            try:
                contents = cell.cell_contents
            except ValueError:
                contents = _EMPTY_CELL
            cells.append(self._visit(contents, name in facts.maybe_called))
        state = None
        if function.__defaults__ or function.__kwdefaults__ or function.__dict__:
            keywords = tuple((function.__kwdefaults__ or {}).items())
            state = self._visit(
                (function.__defaults__, keywords, tuple(vars(function).items()))
            )
        shared: tuple[Any, ...] = ()
        if facts.global_names and not is_library:
            shared = self._visit_shared(
                function.__globals__, facts.global_names, facts.maybe_called
            )
        return ("function", code, tuple(cells), state, shared)

    def _visit_class(self, cls: type) -> tuple[Any, ...]:
        self._remember(cls, cls)
        members: dict[str, Any] = {}
        for base in reversed(cls.__mro__):
            if not _is_library(base.__module__):
                members.update(vars(base))
        special = {
            name
            for name, member in members.items()
            if name.startswith("__")
            and name not in _LIFECYCLE_METHODS
            and isinstance(member, types.FunctionType)
        }
        names = self._filter()
        names = (
            {n for n in members if not n.startswith("__")} if names is None else names
        )
        return ("class", Identity(cls), self._visit_shared(members, special | names))

    def _visit_instance(self, instance: Any, may_be_called: bool) -> tuple[Any, ...]:
        cls, state = type(instance), _attributes(instance)
        is_module = isinstance(instance, torch.nn.Module)
        if is_module and may_be_called:
            self._names.update(("forward", "_forward_hooks", "_forward_pre_hooks"))
        unnamed: dict[str, Any] = {}
        self._remember(instance, unnamed)
        class_skeleton = self._visit(cls)

        # Library code is not walked, so it may read any attribute.
        runs_library_code = any(
            _is_library(base.__module__)
            and base not in (object, torch.nn.Module, types.SimpleNamespace)
            and base.__module__ not in ("abc", "typing")
            and (may_be_called or not is_module)
            for base in cls.__mro__
        )
        names = None if runs_library_code else self._filter()
        named = [name for name in sorted(state) if names is None or name in names]
        entries = tuple([(name, self._visit(state.pop(name))) for name in named])
        unnamed.update(state)
        if is_module:
            unnamed.update(
                {table: tuple(vars(instance)[table]) for table in _MODULE_TABLES}
            )
        return ("instance", class_skeleton, entries)


class Rebuild:
    """The inverse of ``Walk``, with other leaves.

    Globals, classes and Python modules are replaced by altered copies only with
    ``alter_shared``. Dynamo would look through such a copy to the original.
    """

    def __init__(
        self, leaves: Sequence[Any], originals: list[Any], alter_shared: bool
    ) -> None:
        self._leaves: Iterator[Any] = iter(leaves)
        self._originals = originals
        self._alter_shared = alter_shared
        self._built: list[Any] = []

    def __call__(self, skeleton: tuple[Any, ...]) -> Any:
        return _BUILDERS[skeleton[0]](self, *skeleton[1:])

    def _original(self) -> Any:
        return self._originals[len(self._built)]

    def _keep(self, value: Any) -> Any:
        self._built.append(value)
        return value

    def _entries(self, entries: tuple[Any, ...]) -> dict[str, Any]:
        return {name: self(skeleton) for name, skeleton in entries}

    def _list(self, items: tuple[Any, ...]) -> list[Any]:
        built = self._keep([])
        built.extend(map(self, items))
        return built

    def _dict(self, items: tuple[Any, ...]) -> dict[Any, Any]:
        built = self._keep({})
        built.update(self(items))
        return built

    def _partial(self, parts: tuple[Any, ...]) -> Any:
        function, args, keywords = self(parts)
        return functools.partial(function, *args, **dict(keywords))

    def _container(self, cls: type, context: Any, children: Any) -> Any:
        built_context = self(context)
        return pytree.SUPPORTED_NODES[cls].unflatten_fn(self(children), built_context)

    def _function(
        self, code: types.CodeType, cells: Any, state: Any, shared: Any
    ) -> Any:
        namespace, name, qualname, function = self._original()
        alters = self._alter_shared and bool(shared)
        if function is None or alters:
            closure = tuple([types.CellType() for _ in cells])
            namespace = dict(namespace) if alters else namespace
            function = types.FunctionType(code, namespace, name, None, closure)
            function.__qualname__ = qualname
        self._keep(function)
        for cell, skeleton in zip(function.__closure__ or (), cells):
            if (contents := self(skeleton)) is not _EMPTY_CELL:
                cell.cell_contents = contents
        if state is not None:
            function.__defaults__, keywords, attributes = self(state)
            function.__kwdefaults__ = dict(keywords) or None
            vars(function).update(attributes)
        if shared:
            overrides = self._entries(shared)
            if alters:
                namespace.update(overrides)
        return function

    def _module(self, identity: Identity, entries: Any) -> Any:
        module = identity.value
        if self._alter_shared:
            module = types.ModuleType(module.__name__)
            vars(module).update(vars(identity.value))
        self._keep(module)
        overrides = self._entries(entries)
        if self._alter_shared:
            vars(module).update(overrides)
        return module

    def _class(self, identity: Identity, entries: Any) -> Any:
        cls = identity.value
        alters = self._alter_shared and bool(entries) and not issubclass(cls, enum.Enum)
        cls = self._keep(type(cls)(cls.__name__, (cls,), {}) if alters else cls)
        for name, member in self._entries(entries).items():
            if alters:
                setattr(cls, name, member)
        return cls

    def _instance(self, class_skeleton: Any, entries: Any) -> Any:
        state, position = dict(self._original()), len(self._built)
        self._keep(None)
        cls = self(class_skeleton)
        base = (
            types.SimpleNamespace if issubclass(cls, types.SimpleNamespace) else object
        )
        instance = self._built[position] = base.__new__(cls)
        state.update(self._entries(entries))
        if isinstance(instance, torch.nn.Module):
            for table in _MODULE_TABLES:
                state[table] = {name: state.pop(name) for name in state[table]}
        for name, value in state.items():
            base.__setattr__(instance, name, value)
        return instance


_BUILDERS: dict[str, Callable[..., Any]] = {
    "value": lambda build, cls, value: value,
    "float": lambda build, digits: float.fromhex(digits),
    "opaque": lambda build, identity: identity.value,
    "again": lambda build, position: build._built[position],
    "leaf": lambda build: build._keep(next(build._leaves)),
    "tuple": lambda build, items: tuple(map(build, items)),
    "size": lambda build, sizes: torch.Size(build(sizes)),
    "namedtuple": lambda build, cls, items: build(cls)._make(build(items)),
    "method": lambda build, function, owner: types.MethodType(
        build(function), build(owner)
    ),
    "descriptor": lambda build, cls, function: cls(build(function)),
    "traced": lambda build, cls, program, inputs: cls(program, build(inputs)),
    "list": Rebuild._list,
    "dict": Rebuild._dict,
    "partial": Rebuild._partial,
    "container": Rebuild._container,
    "function": Rebuild._function,
    "module": Rebuild._module,
    "class": Rebuild._class,
    "instance": Rebuild._instance,
}
