"""Calls a mask_mod once, on a single pair of tokens, and records what it does.

The call runs under vmap, as it does in create_mask. So the function sees ordinary
tensors, and whatever would make the record depend on that one pair (control flow,
``item()``, random numbers) raises.
"""

import functools
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._functorch import (
    _add_batch_dim,
    get_unwrapped,
    is_functorch_wrapped_tensor,
)
from torch._functorch.vmap import lazy_load_decompositions, vmap_increment_nesting
from torch.nn.attention._mod_reads import CASTS, FACTORIES
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from .program import LIMITS, Node


# For each elementwise operation, its number of operands and its other names.
_ELEMENTWISE = {
    "add": (2, "__radd__"),
    "sub": (2, "subtract __rsub__ rsub"),
    "mul": (2, "multiply __rmul__"),
    "div": (2, "divide true_divide __truediv__"),
    "floor_divide": (2, "__floordiv__ __rfloordiv__"),
    "remainder": (2, "__mod__ __rmod__"),
    "fmod": (2, ""),
    "pow": (2, "__pow__"),
    "minimum": (2, "min clamp_max"),
    "maximum": (2, "max clamp_min"),
    "eq": (2, "__eq__"),
    "ne": (2, "not_equal __ne__"),
    "lt": (2, "less __lt__"),
    "le": (2, "less_equal __le__"),
    "gt": (2, "greater __gt__"),
    "ge": (2, "greater_equal __ge__"),
    "bitwise_and": (2, "__and__ __rand__"),
    "bitwise_or": (2, "__or__ __ror__"),
    "bitwise_xor": (2, "__xor__ __rxor__"),
    "bitwise_left_shift": (2, "__lshift__"),
    "bitwise_right_shift": (2, "__rshift__"),
    "logical_and": (2, ""),
    "logical_or": (2, ""),
    "logical_xor": (2, ""),
    "logical_not": (1, ""),
    "bitwise_not": (1, "__invert__"),
    "neg": (1, "negative __neg__"),
    "abs": (1, "absolute __abs__"),
    "square": (1, ""),
    "round": (1, "floor ceil trunc"),
    "where": (3, ""),
}
_SPECIAL = {
    "clamp": "clip",
    "cast": " ".join(CASTS) + " _to_copy type bool byte char short int long float "
    "double clone contiguous detach alias",
    "filled": " ".join(FACTORIES),
    "lookup": "__getitem__",
}
# These compare or test their operands, so their dtype is not the operands' dtype.
_PREDICATES = frozenset(
    "eq ne lt le gt ge logical_and logical_or logical_xor logical_not".split()
)
_REFLECTED = frozenset("__rsub__ rsub __rfloordiv__ __rmod__".split())
_IN_PLACE = {
    f"__i{name}__": f"__{name}__"
    for name in "add sub mul truediv floordiv mod pow and or xor lshift rshift".split()
}


@functools.cache
def _spellings() -> dict[Any, tuple[str, bool]]:
    """For each known function, its operation and whether its first operands swap."""
    names = {op: others for op, (_, others) in _ELEMENTWISE.items()} | _SPECIAL
    table: dict[Any, tuple[str, bool]] = {}
    for op, others in names.items():
        for name in (op, *others.split()):
            for namespace in (torch, Tensor, torch.ops.aten):
                if callable(func := getattr(namespace, name, None)):
                    table[func] = (op, name in _REFLECTED)
    table[Tensor.where] = ("where", True)
    table[torch.ops.aten.index] = ("lookup", False)
    return table


def _spelling(func: Any) -> tuple[str, bool]:
    return _spellings().get(getattr(func, "overloadpacket", func), ("opaque", False))


def _getitem(table: Tensor, index: Any) -> Tensor:
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    with TransformGetItemToIndex():
        return table[index]


def _lookup(table: Tensor, *indices: Tensor) -> Tensor:
    return torch.ops.aten.index.Tensor(table, indices)


def _is_scalar_index(index: object) -> bool:
    if isinstance(index, Tensor):
        return index.dim() == 0 and index.dtype in (torch.int64, torch.int32)
    return type(index) is int


def _is_numpy_integer(x: object) -> bool:
    return not isinstance(x, (Tensor, int)) and isinstance(x, Integral)


def _are_plain_scalars(operands: Sequence[object]) -> bool:
    """Whether broadcasting does to them what vmap does.

    vmap converts a number to the tensor's dtype, so it may round or wrap on the way.
    """
    tensors = [x for x in operands if isinstance(x, Tensor)]
    if any(x.dim() or x.dtype not in LIMITS for x in tensors):
        return False
    limits = [LIMITS[x.dtype] for x in tensors if x.dtype != torch.bool]
    return all(
        all(lowest <= x <= highest for lowest, highest in limits)
        if isinstance(x, int)
        else isinstance(x, (Tensor, float))
        for x in operands
    )


def _mutates(func: Any, kwargs: dict[str, Any]) -> bool:
    if isinstance(func, torch._ops.OpOverload):
        return func._schema.is_mutable
    name = getattr(func, "__name__", "")
    if name.endswith("__"):
        return name in _IN_PLACE or name in ("__setitem__", "__set__")
    return name.endswith("_") or "out" in kwargs or bool(kwargs.get("inplace"))


def _cast(node: Node, dtype: torch.dtype) -> Node:
    if node.dtype == dtype:
        return node
    return Node("cast", dtype, node.shape, node.axes, [node], lambda x: x.to(dtype))


class Trace(NamedTuple):
    # None if the record is not a complete account of a boolean scalar.
    output: Node | None
    # Whether the function returned a tensor subclass, or a tensor on another device.
    foreign: bool = False


class _Unrecordable(Exception):
    pass


class _Recorder(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.constants: list[Node] = []
        self.complete = True
        # By id: the tensor (kept, so that the id stays its own), its node and version.
        self.traced: dict[int, tuple[Tensor, Node, int]] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        op, swap = _spelling(func)
        if op == "lookup":
            return self._index(func, *args, **kwargs)
        if op == "opaque" and _mutates(func, kwargs):
            return self._mutate(func, args, kwargs)
        if "out" in kwargs:
            self.complete = False
        out = func(*args, **kwargs)
        if not isinstance(out, Tensor) or is_functorch_wrapped_tensor(out):
            self._try(self._record, op, swap, func, args, kwargs, out)
        return out

    def _try(self, record: Callable[..., None], *args: Any) -> None:
        """The mask_mod never sees a failure to record: it might catch the exception."""
        if self.complete:
            try:
                record(*args)
            except _Unrecordable:
                self.complete = False

    def bind(self, tensor: Tensor, node: Node) -> None:
        plain = get_unwrapped(tensor)
        if type(plain) is not Tensor or plain.device != self.device:
            raise _Unrecordable
        self.traced[id(tensor)] = (tensor, node, plain._version)

    def node_of(self, tensor: Tensor) -> Node:
        if not is_functorch_wrapped_tensor(tensor):
            constant = Node("constant", tensor.dtype, tensor.shape, value=tensor)
            self.constants.append(constant)
            return constant
        _, node, version = self.traced.get(id(tensor), (None, None, None))
        # It was made, or changed through an alias, by something that this mode missed.
        if node is None or get_unwrapped(tensor)._version != version:
            raise _Unrecordable
        return node

    def _derive(self, op: str, call: Any, inputs: Sequence[Any], out: Tensor) -> None:
        axes = frozenset().union(*[x.axes for x in inputs if isinstance(x, Node)])
        self.bind(out, Node(op, out.dtype, out.shape, axes, inputs, call))

    def _record(
        self, op: str, swap: bool, func: Any, args: Any, kwargs: Any, out: Any
    ) -> None:
        if isinstance(out, Tensor) and args:
            if op == "filled":
                value = get_unwrapped(out).reshape(1, 1, 1, 1, *out.shape).clone()
                return self.bind(out, Node(op, out.dtype, out.shape, value=value))
            if op == "cast" and is_functorch_wrapped_tensor(args[0]):
                return self.bind(out, _cast(self.node_of(args[0]), out.dtype))
            if out.dim() == 0 and self._elementwise(op, swap, func, args, kwargs, out):
                return None
        return self._opaque(func, args, kwargs, out)

    def _elementwise(
        self, op: str, swap: bool, func: Any, args: Any, kwargs: Any, out: Tensor
    ) -> bool:
        call = func
        if op == "clamp" and kwargs.keys() <= {"min", "max"}:
            limits = dict(zip(("min", "max"), args[1:]), **kwargs)
            names = tuple(x for x in ("min", "max") if limits.get(x) is not None)
            args = (args[0], *map(limits.get, names))
            if len(names) == 1:
                op = "maximum" if "min" in names else "minimum"
            call = lambda x, *values: torch.clamp(x, **dict(zip(names, values)))
        elif op not in _ELEMENTWISE or len(args) != _ELEMENTWISE[op][0]:
            return False
        elif op == "div" and kwargs.keys() == {"rounding_mode"}:
            op = "floor_divide" if kwargs["rounding_mode"] == "floor" else op
            op = "trunc_divide" if kwargs["rounding_mode"] == "trunc" else op
            call = functools.partial(func, **kwargs)
        elif kwargs:
            return False
        args = [int(x) if _is_numpy_integer(x) else x for x in args]
        if not _are_plain_scalars(args):
            return False

        inputs = [self.node_of(x) if isinstance(x, Tensor) else x for x in args]
        if swap:
            inputs[:2] = inputs[1::-1]
            call = lambda x, y, *rest: func(y, x, *rest)
        nodes = [(k, x) for k, x in enumerate(inputs) if isinstance(x, Node)]
        if op not in _PREDICATES and any(x.op == "constant" for _, x in nodes):
            # Once they have dimensions, the others would outrank the constant's dtype.
            for k, x in nodes:
                if x.op != "constant" and (op, k) != ("where", 0):
                    inputs[k] = _cast(x, out.dtype)
        self._derive(op, call, inputs, out)
        return True

    def _opaque(self, func: Any, args: Any, kwargs: Any, out: Any) -> None:
        outputs = tree_leaves(out) if isinstance(out, (tuple, list, dict)) else [out]
        traced = [
            (k, x)
            for k, x in enumerate(outputs)
            if isinstance(x, Tensor) and is_functorch_wrapped_tensor(x)
        ]
        if not traced:
            return
        leaves, spec = tree_flatten((tuple(args), kwargs))
        if any(callable(leaf) for leaf in leaves):  # It may close over traced values.
            raise _Unrecordable
        inputs = [self.node_of(x) for x in leaves if isinstance(x, Tensor)]
        if all(x.op == "constant" for x in inputs):
            raise _Unrecordable

        def call(k: int, *values: Tensor) -> Tensor:
            rest = iter(values)
            filled = [next(rest) if isinstance(x, Tensor) else x for x in leaves]
            args, kwargs = tree_unflatten(filled, spec)
            return tree_leaves(func(*args, **kwargs))[k]

        for k, x in traced:
            self._derive("opaque", functools.partial(call, k), inputs, x)

    def _index(self, func: Any, table: Tensor, indices: Any) -> Tensor:
        parts: Sequence[Any]
        if func is Tensor.__getitem__:
            func, parts = _getitem, indices if type(indices) is tuple else (indices,)
        else:
            parts = indices
        if not parts or not all(map(_is_scalar_index, parts)):
            out = func(table, indices)
            self._try(self._opaque, func, (table, indices), {}, out)
            return out
        parts = [
            torch.full((), x, device=table.device) if type(x) is int else x
            for x in parts
        ]
        out = _lookup(table, *parts)
        if is_functorch_wrapped_tensor(out):
            self._try(self._record_lookup, table, parts, out)
        return out

    def _record_lookup(
        self, table: Tensor, parts: Sequence[Tensor], out: Tensor
    ) -> None:
        source, *indices = map(self.node_of, (table, *parts))
        # table[b][i] is table[b, i], without a copy of the row.
        prefix = source.inputs if source.op == "lookup" else [source]
        op = "lookup" if prefix[0].op == "constant" else "opaque"
        self._derive(op, _lookup, [*prefix, *indices], out)

    def _mutate(self, func: Any, args: Any, kwargs: Any) -> Any:
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if not any(map(is_functorch_wrapped_tensor, tensors)):
            # The steps so far must keep the values that they read.
            for node in self.constants:
                if any(torch._C._is_alias_of(node.value, x) for x in tensors):
                    node.value = node.value.clone()  # type: ignore[union-attr]
            return func(*args, **kwargs)

        name = func.__name__
        pure = getattr(Tensor, _IN_PLACE.get(name, name[:-1]), None)
        if _spelling(pure)[0] not in (*_ELEMENTWISE, "clamp"):
            self.complete = False
            return func(*args, **kwargs)
        result = self.__torch_function__(pure, (), args, kwargs)
        out = func(*args, **kwargs)
        self._try(lambda: self.bind(out, _cast(self.node_of(result), out.dtype)))
        return out

    def finish(self, out: Tensor) -> Trace:
        plain = get_unwrapped(out) if is_functorch_wrapped_tensor(out) else out
        if type(plain) is not Tensor or plain.device != self.device:
            return Trace(None, foreign=True)
        if not self.complete or out.dtype != torch.bool or out.dim():
            return Trace(None)
        if plain is out:
            filled = Node("filled", out.dtype, value=out.view(1, 1, 1, 1))
            return Trace(filled)
        return Trace(self.node_of(out))


def trace(mask_mod: Callable[..., Tensor], device: torch.device) -> Trace:
    recorder = _Recorder(device)
    lazy_load_decompositions()
    try:
        with (
            # Tensors made in inference mode have no version to reveal a mutation.
            torch.inference_mode(False),
            torch.no_grad(),
            vmap_increment_nesting(1, "error") as level,
        ):
            zeros = torch.zeros(4, dtype=torch.int64, device=device).unsafe_split(1)
            indices = [_add_batch_dim(zero, 0, level) for zero in zeros]
            for axis, index in enumerate(indices):
                node = Node("index", index.dtype, axes=frozenset([axis]))
                recorder.bind(index, node)
            with recorder:
                out = mask_mod(*indices)
                if out.dim() and out.numel() == 1:  # It captured a one-element tensor.
                    out = out.reshape(())
            return recorder.finish(out)
    except Exception:
        # If the fault is the function's, evaluating it directly raises it again.
        return Trace(None)
