"""Traces a training step, forward and backward, into one graph of plain tensors."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import nn, Tensor
from torch.fx import GraphModule
from torch.fx._compatibility import compatibility
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.graph import _BoxedCodeGen
from torch.fx.traceback import preserve_node_meta
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils._python_dispatch import is_traceable_wrapper_subclass


__all__ = ["trace_step", "TracedStep"]

# A description holds all of a value but the contents of its plain tensors.


@dataclass
class _Constant:
    value: Any
    cls: type  # Since 1 == 1.0.

    def build(self, tensors: Iterator[Tensor]) -> Any:
        return self.value


@dataclass
class _SameAs:
    name: str


class _Scalar:
    def build(self, values: Iterator[Any]) -> Any:
        return next(values)


@dataclass
class _Plain:
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    def build(self, tensors: Iterator[Tensor]) -> Tensor:
        return next(tensors)


@dataclass
class _Subclass:
    cls: Any
    inner: dict[str, Any]
    context: Any
    shape: torch.Size
    stride: tuple[int, ...]

    def build(self, tensors: Iterator[Tensor]) -> Tensor:
        inner = {name: part.build(tensors) for name, part in self.inner.items()}
        return self.cls.__tensor_unflatten__(
            inner, self.context, self.shape, self.stride
        )


def _describe(value: Any, tensors: list[Tensor]) -> Any:
    """Appends the plain tensors that ``value`` consists of to ``tensors``."""
    if is_traceable_wrapper_subclass(value):
        names, context = value.__tensor_flatten__()
        inner = {name: _describe(getattr(value, name), tensors) for name in names}
        return _Subclass(type(value), inner, context, value.shape, value.stride())
    if not isinstance(value, Tensor):
        return _Constant(value, type(value))
    tensors.append(value)
    # The stride of a dim of size 1 means nothing, and differs between equal tensors.
    stride = tuple(
        0 if statically_known_true(size == 1) else step
        for size, step in zip(value.shape, value.stride())
    )
    return _Plain(
        tuple(value.shape), stride, value.dtype, value.device, value.requires_grad
    )


def _state(module: nn.Module) -> dict[str, Tensor]:
    return dict([*module.named_parameters(), *module.named_buffers()])


class _Arguments:
    """A step's arguments, with each module standing for its parameters and buffers."""

    def __init__(self, args: tuple[Any, ...]) -> None:
        leaves, self.spec = pytree.tree_flatten_with_path(args)
        self.names = [f"args{pytree.keystr(path)}" for path, _ in leaves]
        self.leaves = [leaf for _, leaf in leaves]
        self.tensors: list[Tensor] = []
        self.descriptions: dict[str, Any] = {}
        self._first_names: dict[int, str] = {}
        for name, leaf in zip(self.names, self.leaves):
            if isinstance(leaf, nn.Module):
                for path, submodule in leaf.named_modules(prefix=name):
                    self._add(f"{path}.training", submodule.training)
                for path, tensor in _state(leaf).items():
                    self._add(f"{name}.{path}", tensor)
            else:
                self._add(name, leaf)

    def _add(self, name: str, value: Any) -> None:
        first_name = name
        if isinstance(value, Tensor):
            first_name = self._first_names.setdefault(id(value), name)
        if first_name == name:
            self.descriptions[name] = _describe(value, self.tensors)
        else:
            self.descriptions[name] = _SameAs(first_name)

    @contextlib.contextmanager
    def rebuilt_from(self, tensors: Iterator[Tensor]) -> Iterator[tuple[Any, ...]]:
        values: dict[str, Any] = {}
        for name, description in self.descriptions.items():
            same = isinstance(description, _SameAs)
            values[name] = (
                values[description.name] if same else description.build(tensors)
            )
        with contextlib.ExitStack() as stack:
            for name, leaf in zip(self.names, self.leaves):
                if isinstance(leaf, nn.Module):
                    state = {path: values[f"{name}.{path}"] for path in _state(leaf)}
                    stack.enter_context(
                        _reparametrize_module(leaf, state, tie_weights=True)
                    )
                    stack.callback(_check_not_rebound, leaf, state)
                    values[name] = leaf
            yield pytree.tree_unflatten(
                [values[name] for name in self.names], self.spec
            )
        for name, value in values.items():
            if isinstance(value, Tensor) and value.is_leaf and value.grad is not None:
                raise RuntimeError(
                    f"The step sets {name}.grad, which its graph cannot do. Call "
                    "torch.autograd.grad in place of backward, and return the gradients."
                )


def _check_not_rebound(module: nn.Module, state: dict[str, Tensor]) -> None:
    for name, tensor in _state(module).items():
        if state.get(name) is not tensor:
            raise RuntimeError(
                f"The step assigns a new tensor to {name}, which its graph cannot do. "
                "Update it in place, as with copy_."
            )


@compatibility(is_backward_compatible=False)
class TracedStep:
    """Runs a traced step on arguments like those that it was traced with.

    Attributes:
        graph_module: takes and returns plain tensors. Passes may change or replace it.
    """

    def __init__(
        self,
        graph_module: GraphModule,
        arguments: _Arguments,
        results: list[Any],
        result_spec: pytree.TreeSpec,
    ) -> None:
        self.graph_module = graph_module
        self._descriptions = arguments.descriptions
        self._spec = arguments.spec
        self._results = results
        self._result_spec = result_spec

    def __call__(self, *args: Any) -> Any:
        arguments = _Arguments(args)
        self._check(arguments)
        with torch.no_grad(), torch._C._DisableAutocast():  # The graph holds both.
            if isinstance(self.graph_module.graph._codegen, _BoxedCodeGen):
                tensors = iter(self.graph_module(arguments.tensors))
            else:
                tensors = iter(self.graph_module(*arguments.tensors))
            results = [result.build(tensors) for result in self._results]
        return pytree.tree_unflatten(results, self._result_spec)

    def _check(self, arguments: _Arguments) -> None:
        traced, given = self._descriptions, arguments.descriptions
        for name, actual, expected in [
            ("the arguments' structure", arguments.spec, self._spec),
            *((name, given.get(name), traced.get(name)) for name in traced | given),
            ("the order of the arguments' tensors", list(given), list(traced)),
        ]:
            if actual != expected:
                raise ValueError(
                    f"The step was traced with {name} as {expected}, but got {actual}. "
                    "Only the contents of tensors may change. Trace it again."
                )


@compatibility(is_backward_compatible=False)
def trace_step(step: Callable[..., Any], *args: Any) -> TracedStep:
    """Traces ``step(*args)`` on fake tensors, keeping the nodes' annotations.

    Unlike with ``make_fx`` alone, the parameters and buffers of modules in ``args`` and
    the local tensors of DTensors are inputs of the graph, read anew on every call.

    Example::

        def step(model, x):
            loss = model(x).sum()
            return loss, torch.autograd.grad(loss, list(model.parameters()))


        traced = trace_step(step, model, x)
        loss, gradients = traced(model, x)
    """
    arguments = _Arguments(args)
    results: list[Any] = []
    result_specs: list[pytree.TreeSpec] = []

    def flat_step(*inputs: Tensor) -> list[Tensor]:
        with arguments.rebuilt_from(iter(inputs)) as rebuilt:
            leaves, spec = pytree.tree_flatten(step(*rebuilt))
        result_specs.append(spec)
        outputs: list[Tensor] = []
        results.extend(_describe_result(leaf, outputs) for leaf in leaves)
        return outputs

    # Annotations and settings are not all passed on to the backward's threads.
    with preserve_node_meta(), torch.autograd.set_multithreading_enabled(False):
        trace = make_fx(flat_step, tracing_mode="fake", _allow_non_fake_inputs=True)
        graph_module = trace(*arguments.tensors)
    return TracedStep(graph_module, arguments, results, *result_specs)


def _describe_result(value: Any, outputs: list[Any]) -> Any:
    if isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        outputs.append(value)
        return _Scalar()
    return _describe(value.detach() if isinstance(value, Tensor) else value, outputs)
