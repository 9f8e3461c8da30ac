"""Moves a graph's annotated regions into submodules, in one pass over the graph."""

import contextlib
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch._guards import tracing, TracingContext
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import Graph, GraphModule, Node
from torch.fx.graph_module import _get_attr
from torch.fx.passes._effects import (
    Effects,
    is_backward,
    is_communication,
    is_view,
    NodeGroup,
    phases,
    written_inputs,
)
from torch.fx.passes._region_key import region_key


def outline_regions(
    gm: GraphModule, is_marked: Callable[[Node], bool], prefix: str
) -> GraphModule:
    """Replaces each region by a call. Identical regions call the same submodule."""
    effects = Effects(gm.graph)
    attributes = gm.graph.find_nodes(op="get_attr")
    names: dict[Hashable, str] = {}
    free_names = (f"{prefix}{i}" for i in itertools.count())
    regions = [
        _Region(gm, nodes, effects)
        for nodes in _find_regions(gm.graph, is_marked, effects)
    ]
    for region in regions:
        if not region.body:
            continue
        inputs = region.inputs()
        key = region_key(gm, inputs, region.body, region.outputs, region.configs)
        if key not in names:
            names[key] = next(name for name in free_names if not hasattr(gm, name))
            gm.add_submodule(names[key], region.as_module(inputs, names[key]))
        region.replace_by_call(names[key], inputs)
    _drop_unused_subgraphs(gm, attributes)
    gm.recompile()
    return gm


def _options(node: Node) -> tuple[Any, Any]:
    """The part of an annotation that all nodes of a region have in common."""
    annotation = node.meta["custom"]["compile_with_inductor"]
    if not isinstance(annotation, dict):
        annotation = {}
    return annotation.get("inductor_configs", {}), annotation.get("inductor_region")


class _OpenRegion(NodeGroup):
    def __init__(self, effects: Effects, kind: object) -> None:
        super().__init__(effects)
        self.kind = kind
        self._inputs_in: dict[Hashable, set[Node]] = defaultdict(set)
        self._written: set[Hashable] = set()

    def _new_inputs(self, node: Node) -> dict[Hashable, set[Node]]:
        inputs_in = defaultdict(set)
        for source in node.all_input_nodes:
            if source not in self.nodes:
                for storage in self._effects.storages(source):
                    inputs_in[storage].add(source)
        return inputs_in

    def _declared_writes(self, node: Node) -> frozenset[Hashable]:
        is_operator = isinstance(node.target, OpOverload)
        return self._effects.writes(node) if is_operator else frozenset()

    def accepts(self, node: Node) -> bool:
        if torch.Tag.inplace_view in getattr(node.target, "tags", ()):
            return False
        # AOTAutograd cannot write to overlapping inputs without their views' history.
        new = self._new_inputs(node)
        written = self._declared_writes(node) | (self._written & new.keys())
        return all(len(self._inputs_in[s] | new[s]) < 2 for s in written)

    def add(self, node: Node) -> None:
        for storage, sources in self._new_inputs(node).items():
            self._inputs_in[storage] |= sources
        self._written |= self._declared_writes(node)
        super().add(node)
        for user in node.users:  # A tuple cannot cross a region's boundary.
            if _unpacks(user):
                self.add(user)


def _find_regions(
    graph: Graph, is_marked: Callable[[Node], bool], effects: Effects
) -> list[list[Node]]:
    """A region runs where its last node stood, so it ends at a node that it cannot pass."""
    phase_of = phases(graph)
    regions: list[_OpenRegion] = []
    current = None
    for node in graph.nodes:
        if not node.op.startswith("call_") or _unpacks(node):
            continue
        if is_marked(node):
            kind = phase_of[node], _options(node)
            if current is None or current.kind != kind or not current.accepts(node):
                current = _OpenRegion(effects, kind)
                if not current.accepts(node):  # It runs in eager.
                    current = None
                    continue
                regions.append(current)
            current.add(node)
        elif current is not None and (
            is_communication(node) or not current.commutes_with(node)
        ):
            current = None
    return [list(region.nodes) for region in regions]


def _unpacks(node: Node) -> bool:
    source = node.args[0] if node.target is operator.getitem else None
    return (
        isinstance(source, Node)
        and source.op != "placeholder"
        and isinstance(source.meta.get("val"), (tuple, list))
    )


def _is_logsumexp(node: Node) -> bool:
    """The kernel writes it anyway. Returning it lets a recomputation share that kernel."""
    from torch._higher_order_ops import flex_attention

    return (
        _unpacks(node)
        and node.args[0].target is flex_attention
        and node.args[1] == 1
        and node.args[0].args[6].get("OUTPUT_LOGSUMEXP", False)
        and any(result.users for result in node.args[0].users)
    )


def _is_alias(node: Node) -> bool:
    if _unpacks(node):
        node = node.args[0]
    # A composite such as reshape may copy.
    return is_view(node) and not node.target._can_decompose()


def _bypass_in_place_result(node: Node) -> None:
    if isinstance(node.target, OpOverload) and not is_communication(node):
        returns, written = node.target._schema.returns, written_inputs(node)
        if len(returns) == len(written) == 1 and returns[0].alias_info is not None:
            node.replace_all_uses_with(written[0])


class _Region:
    """Compiled code returns no alias: views that are used later are taken after the call.

    So a later write reaches what it should. And the views and dead code that differ between
    a forward and its recomputation do not keep the two from sharing their code.
    """

    def __init__(self, gm: GraphModule, nodes: list[Node], effects: Effects) -> None:
        self.gm = gm
        self.nodes = nodes
        self.configs = _options(nodes[0])[0]
        for node in nodes:
            _bypass_in_place_result(node)
        members = set(nodes)
        body: set[Node] = set()
        views: set[Node] = set()
        outputs: set[Node] = set()
        for node in reversed(nodes):
            if any(user not in members or user in views for user in node.users):
                (views if _is_alias(node) else outputs).add(node)
            elif _is_logsumexp(node):
                outputs.add(node)
            if (
                node in outputs
                or not body.isdisjoint(node.users)
                or effects.writes(node)
                or is_communication(node)
            ):
                body.add(node)
        self.body, self.views, self.outputs = (
            [node for node in nodes if node in part] for part in (body, views, outputs)
        )

    def _is_static(self, node: Node) -> bool:
        """Subgraphs are compiled in. Tensors are passed in, as they may change."""
        return node.op == "get_attr" and not isinstance(
            _get_attr(self.gm, node.target), torch.Tensor
        )

    def inputs(self) -> list[Node]:
        used = dict.fromkeys(n for node in self.body for n in node.all_input_nodes)
        members = set(self.body)
        return [n for n in used if n not in members and not self._is_static(n)]

    def as_module(self, inputs: list[Node], name: str) -> GraphModule:
        graph = Graph()
        copies: dict[Node, Node] = {}
        for node in inputs:
            copies[node] = graph.placeholder(node.name, node.type)
            copies[node].meta = node.meta.copy()
        for node in self.body:
            for static in node.all_input_nodes:
                if static not in copies:
                    copies[static] = graph.node_copy(static)
            copies[node] = graph.node_copy(node, copies.__getitem__)
        # The compiler reads the first annotation that it finds, on whatever node.
        annotation = self.nodes[0].meta["custom"]["compile_with_inductor"]
        for node in graph.nodes:
            own = node.meta.get("custom") or {}
            node.meta["custom"] = {**own, "compile_with_inductor": annotation}
        graph.output(tuple(copies[node] for node in self.outputs))
        return GraphModule(self.gm, graph, name)

    def replace_by_call(self, name: str, inputs: list[Node]) -> None:
        graph = self.gm.graph
        last = max(node for node in self.nodes if not _unpacks(node))
        with graph.inserting_after(last):
            call = tail = graph.call_module(name, tuple(inputs))
        call.meta["val"] = tuple(node.meta.get("val") for node in self.outputs)
        if is_backward(last):
            call.meta["autograd_backward"] = True
        for i, node in enumerate(self.outputs):
            with graph.inserting_after(tail):
                tail = graph.call_function(operator.getitem, (call, i))
            node.replace_all_uses_with(tail, propagate_meta=True)
        for view in self.views:
            tail.append(view)
            tail = view
        views = set(self.views)
        for node in reversed(self.nodes):
            if node not in views:
                graph.erase_node(node)


def _drop_unused_subgraphs(gm: GraphModule, attributes: list[Node]) -> None:
    needed = {node.target for node in attributes if node.users}
    needed.update(node.target for node in gm.graph.find_nodes(op="call_module"))
    for node in attributes:
        if not node.users and node.target not in needed:
            gm.graph.erase_node(node)
            if isinstance(gm._modules.get(node.target), GraphModule):
                del gm._modules[node.target]


@contextlib.contextmanager
def region_tracing_context(examples: list[Any]) -> Iterator[list[Any]]:
    """Provides a tracing context if there is none, and ``examples`` in its fake mode."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    context = TracingContext.try_get()
    if context is not None and context.fake_mode is not None:
        yield examples
        return
    modes = {x.fake_mode for x in examples if isinstance(x, FakeTensor)}
    if len(modes) == 1 and all(mode.shape_env is not None for mode in modes):
        (mode,) = modes
    else:
        # Tracing with real tensors leaves every example in a mode of its own.
        symbols = [x for x in examples if isinstance(x, torch.SymInt)]
        shape_env = symbols[0].node.shape_env if symbols else ShapeEnv()
        mode = FakeTensorMode(shape_env=shape_env, static_shapes=True)
        examples = [
            mode.from_tensor(x) if isinstance(x, torch.Tensor) else x for x in examples
        ]
    with tracing(TracingContext(mode)):
        yield examples
