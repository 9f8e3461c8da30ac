"""Traces steps, and counts what their graphs call and keep alive."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.utils._pytree as pytree
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import annotate, preserve_node_meta


def region(**configs: Any) -> contextlib.AbstractContextManager[None]:
    return annotate({"compile_with_inductor": {"inductor_configs": configs}})


def with_gradients(forward: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    def step(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        out = forward(*inputs)
        leaves = [x for x in inputs if x.requires_grad]
        return out, *torch.autograd.grad(out.square().sum(), leaves)

    return step


def trace(function: Callable[..., Any], *args: Any) -> GraphModule:
    with preserve_node_meta():
        return make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(
            *args
        )


def run(gm: GraphModule, *args: Any) -> Any:
    with torch.no_grad():
        return gm(list(args)) if gm._boxed_call else gm(*args)


def calls(gm: GraphModule, *ops: Any) -> list[Node]:
    """The graph's own calls to ``ops``, which may be packets of overloads, in order."""
    return [
        node
        for node in gm.graph.nodes
        if getattr(node.target, "overloadpacket", node.target) in ops
    ]


class CompiledRegion(NamedTuple):
    gm: GraphModule
    max_fusion_size: int


@contextlib.contextmanager
def regions_without_codegen() -> Iterator[list[CompiledRegion]]:
    """Lists the graphs that reach Inductor, and runs them as they are."""
    regions = []

    def compile_fx(gm: GraphModule, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        regions.append(CompiledRegion(gm, torch._inductor.config.max_fusion_size))
        compiled: Any = functools.partial(gm.forward)
        compiled.serialize = None
        return compiled

    with mock.patch("torch._inductor.compile_fx.compile_fx", compile_fx):
        yield regions


def peak_bytes(gm: GraphModule, *args: Any) -> int:
    """Runs the graph, and measures the most memory that its values held at one time."""
    peak = 0

    class Meter(Interpreter):
        def run_node(self, node: Node) -> Any:
            nonlocal peak
            result = super().run_node(node)
            values = pytree.tree_leaves([result, *self.env.values()])
            storages = [x.untyped_storage() for x in values if torch.is_tensor(x)]
            peak = max(peak, sum({s.data_ptr(): s.nbytes() for s in storages}.values()))
            return result

    with torch.no_grad():
        Meter(gm).run(*args, enable_io_processing=False)
    return peak
