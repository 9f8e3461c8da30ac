"""Runs a module from a traced graph, for callers that start its backward themselves."""

from collections.abc import Callable
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import nn, Tensor
from torch.autograd.function import once_differentiable
from torch.fx import Graph, GraphModule, Node
from torch.fx._compatibility import compatibility
from torch.fx.experimental.traced_step import _Arguments, _state, trace_step
from torch.fx.graph import _BoxedCodeGen
from torch.fx.node import has_side_effect, map_arg
from torch.utils._python_dispatch import is_traceable_wrapper_subclass


__all__ = ["TracedModule"]

_Call = tuple[nn.Module, tuple[Any, ...], dict[str, Any]]
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


@torch.library.custom_op("traced_module::output_gradients", mutates_args=())
def _output_gradients(outputs: list[Tensor]) -> list[Tensor]:
    """Where the graph is cut. As it reads every output, no pass moves one past it."""
    raise RuntimeError("The graph of a TracedModule can be run only by that module.")


_output_gradients.register_fake(lambda outputs: [x.new_empty(x.shape) for x in outputs])
_CUT = has_side_effect(torch.ops.traced_module.output_gradients.default)


def _differentiable_inputs(call: _Call) -> list[Tensor]:
    values: list[Any] = []
    for leaf in pytree.tree_leaves(call):
        values += _state(leaf).values() if isinstance(leaf, nn.Module) else [leaf]
    found = {id(x): x for x in values if isinstance(x, Tensor) and x.requires_grad}
    return list(found.values())


def _without_history(call: _Call) -> _Call:
    """Otherwise an input that is a view of another would get that one's gradient too."""
    leaves = {
        id(x): x.detach().requires_grad_()
        for x in _differentiable_inputs(call)
        if not x.is_leaf
    }
    return pytree.tree_map(lambda x: leaves.get(id(x), x), call)


def _subgraph(
    gm: GraphModule, inputs: list[Node], nodes: list[Node], outputs: Any
) -> GraphModule:
    """It empties the list of its inputs, so that each is freed after its last use."""
    graph = Graph()
    graph.set_codegen(_BoxedCodeGen())
    copies = {node: graph.placeholder(node.name) for node in inputs}

    def copy_of(node: Node) -> Node:
        if node not in copies:  # Both halves may read one attribute.
            copies[node] = graph.node_copy(node, copy_of)
        return copies[node]

    for node in nodes:
        copy_of(node)
    graph.output(map_arg(outputs, copy_of))
    return GraphModule(gm, graph)


def _split(gm: GraphModule) -> tuple[GraphModule, GraphModule]:
    """The forward returns the outputs, and the backward's inputs but for the last."""
    cuts = gm.graph.find_nodes(op="call_function", target=_CUT)
    if len(cuts) != 1:
        raise RuntimeError(
            f"A pass has removed, compiled or repeated {_CUT}, which separates the "
            "forward from the backward. Leave that node as it is."
        )
    cut, end = cuts[0], gm.graph.output_node()
    inputs = gm.graph.find_nodes(op="placeholder")
    calls = [node for node in gm.graph.nodes if node.op.startswith("call_")]
    before, after = [n for n in calls if n < cut], [n for n in calls if cut < n]
    saved = [n for n in (*inputs, *before) if any(cut < user for user in n.users)]
    return (
        _subgraph(gm, inputs, before, (cut.args[0], saved)),
        _subgraph(gm, [*saved, cut], after, pytree.tree_leaves(end.args)),
    )


class _Trace:
    """The module's graphs for one kind of call."""

    def __init__(self, call: _Call, passes: Callable[[GraphModule], Any]) -> None:
        self._step = trace_step(self._forward_and_backward, *_without_history(call))
        passes(self._step.graph_module)
        self.forward, self._backward = _split(self._step.graph_module)

    def _forward_and_backward(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        leaves, self._spec = pytree.tree_flatten(module(*args, **kwargs))
        for leaf in leaves:
            if is_traceable_wrapper_subclass(leaf) or isinstance(leaf, _SYMBOLS):
                raise TypeError(
                    "A TracedModule can return plain tensors and constants, but not a "
                    f"{type(leaf).__name__}. Convert it, as with DTensor.to_local."
                )
        self._constants = [Tensor if torch.is_tensor(x) else x for x in leaves]
        outputs = [x for x in leaves if torch.is_tensor(x)]
        self.has_gradient = [x.requires_grad for x in outputs]
        with torch.no_grad():
            seeds = _output_gradients(outputs)
        pairs = [pair for pair in zip(outputs, seeds) if pair[0].requires_grad]
        inputs = _differentiable_inputs((module, args, kwargs))
        if not (pairs and inputs and torch.is_grad_enabled()):
            return (None,) * len(inputs)
        roots, seeds = zip(*pairs)
        with torch._C._DisableAutocast():
            return torch.autograd.grad(roots, inputs, seeds, allow_unused=True)

    def result(self, outputs: tuple[Tensor, ...]) -> Any:
        tensors = iter(outputs)
        leaves = [next(tensors) if x is Tensor else x for x in self._constants]
        return pytree.tree_unflatten(leaves, self._spec)

    def backward(self, inputs: list[Any]) -> list[Tensor | None]:
        tensors = iter(self._backward(inputs))
        return [gradient.build(tensors) for gradient in self._step._results]


class _Run(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trace: _Trace, tensors: list[Tensor], *_: Tensor) -> Any:
        with torch._C._DisableAutocast():  # The graph holds the casts.
            outputs, saved = trace.forward(tensors)
        saved, ctx.spec = pytree.tree_flatten(saved)
        ctx.save_for_backward(*filter(torch.is_tensor, saved))
        ctx.trace = trace
        ctx.others = [Tensor if torch.is_tensor(x) else x for x in saved]
        ctx.mark_non_differentiable(
            *(x for x, has in zip(outputs, trace.has_gradient) if not has)
        )
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        tensors = list(ctx.saved_tensors)[::-1]
        ctx.maybe_clear_saved_tensors()
        inputs = pytree.tree_unflatten(
            [tensors.pop() if x is Tensor else x for x in ctx.others], ctx.spec
        )
        inputs.append([gradient.contiguous() for gradient in gradients])
        with torch._C._DisableAutocast():
            return None, None, *ctx.trace.backward(inputs)


@compatibility(is_backward_compatible=False)
class TracedModule(nn.Module):
    """Runs ``module`` from a graph, and is differentiable, so it can be a pipeline stage.

    A call is traced with its backward as by :func:`trace_step`, given to ``passes``, and
    then cut in two. That happens again when anything but the contents of tensors changes.
    Tensors that the module reaches without its state or arguments get no gradient.

    Args:
        module: returns plain tensors and constants.
        passes: changes the graph of forward and backward in place. It runs in the
            caller's grad mode; without gradients the graph has no backward.

    Example::

        >>> # xdoctest: +SKIP("needs several ranks")
        >>> stage = PipelineStage(TracedModule(layers, regional_inductor), 0, 2, device)
    """

    def __init__(
        self, module: nn.Module, passes: Callable[[GraphModule], Any] | None = None
    ) -> None:
        super().__init__()
        self.module = module
        self._passes = passes or (lambda gm: gm)
        self._traces: list[tuple[Any, _Trace]] = []

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        call = self.module, args, kwargs
        arguments = _Arguments(call)
        casts = {
            device: torch.get_autocast_dtype(device)
            for device in {x.device.type for x in arguments.tensors}
            if torch.amp.is_autocast_available(device)
            and torch.is_autocast_enabled(device)
        }
        descriptions = list(arguments.descriptions.items())
        key = torch.is_grad_enabled(), casts, arguments.spec, descriptions
        trace = next((trace for known, trace in self._traces if known == key), None)
        if trace is None:
            trace = _Trace(call, self._passes)
            self._traces.append((key, trace))
        inputs = _differentiable_inputs(call)
        return trace.result(_Run.apply(trace, arguments.tensors, *inputs))
