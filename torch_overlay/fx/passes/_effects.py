"""What the nodes of a graph that was not functionalized read and write."""

import functools
import operator
from collections.abc import Hashable

import torch
import torch.utils._pytree as pytree
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Graph, Node
from torch.fx.node import map_arg
from torch.multiprocessing.reductions import StorageWeakRef


aten = torch.ops.aten

Storages = frozenset[Hashable]

# Stands for all state outside tensors, such as the random generator.
_GLOBAL_STATE = "global state"
_PURE_HIGHER_ORDER_OPS = ("flex_attention", "flex_attention_backward")
_SCALARS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


def is_backward(node: Node) -> bool:
    return node.meta.get("autograd_backward", False)


def is_view(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.is_view


def is_communication(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and "c10d" in node.target.namespace


def is_wait(node: Node) -> bool:
    return is_communication(node) and node.target._opname == "wait_tensor"


def phases(graph: Graph) -> dict[Node, int]:
    """Numbers the stretches of the graph: even ones are forward, odd ones backward."""
    if any("partitioner_tag" in node.meta for node in graph.nodes):
        # AOTAutograd gives each direction a graph, whose nodes may come from the other.
        return dict.fromkeys(graph.nodes, 0)
    last_of_task = {node.meta.get("autograd_graph_task"): node for node in graph.nodes}
    running = (
        set()
    )  # So that a node which a pass has put into a backward belongs to it.
    phase = 0
    result = {}
    for node in graph.nodes:
        if (task := node.meta.get("autograd_graph_task")) is not None:
            running.add(task)
        if (
            node.op.startswith("call_")
            and bool(running or is_backward(node)) != phase % 2
        ):
            phase += 1
        result[node] = phase
        if node is last_of_task[task]:
            running.discard(task)
    return result


def _example_storages(node: Node) -> Storages:
    return frozenset(
        StorageWeakRef(value.untyped_storage())
        for value in pytree.tree_leaves(node.meta.get("val"))
        if isinstance(value, torch.Tensor) and torch._C._has_storage(value)
    )


def _is_opaque(node: Node) -> bool:
    """Whether no schema tells what the node does."""
    if not node.op.startswith("call_") or node.target is operator.getitem:
        return False
    if isinstance(node.target, OpOverload):
        return node.target.namespace == "c10d"  # These do not declare their writes.
    if isinstance(node.target, HigherOrderOperator):
        return node.target.name() not in _PURE_HIGHER_ORDER_OPS
    return not isinstance(node.meta.get("val"), _SCALARS)


@functools.cache
def _written_arguments(op: OpOverload) -> list[tuple[int, str]]:
    # Unlike the schema, this knows that batch norm writes its running statistics.
    info = torch._C._SchemaInfo(op._schema)
    names = [argument.name for argument in op._schema.arguments]
    return [(i, name) for i, name in enumerate(names) if info.is_mutable(name)]


@functools.cache
def _uses_global_state(op: OpOverload) -> bool:
    from torch._higher_order_ops.effects import _get_effect

    return (
        torch.Tag.nondeterministic_seeded in op.tags
        or op is aten._local_scalar_dense.default
        or not (op._schema.returns or op._schema.is_mutable)
        or _get_effect(op) is not None
    )


def _is_copy_to_host(node: Node) -> bool:
    """A program may rely on one of these to finish an earlier non-blocking one."""
    values = [n.meta.get("val") for n in (node, *node.all_input_nodes)]
    on_host = [value.is_cpu for value in values if isinstance(value, torch.Tensor)]
    return bool(on_host) and on_host[0] and not all(on_host)


def written_inputs(node: Node) -> list[Node]:
    if _is_opaque(node):
        return node.all_input_nodes
    written: list[Node] = []
    if isinstance(node.target, OpOverload):
        for i, name in _written_arguments(node.target):
            argument = node.args[i] if i < len(node.args) else node.kwargs.get(name)
            map_arg(argument, written.append)
    return written


class Effects:
    """Finds aliases from schemas and from example values. Nodes may be added later."""

    def __init__(self, graph: Graph) -> None:
        self._storages: dict[Node, Storages] = {}
        self._writes: dict[Node, Storages] = {}
        for node in graph.nodes:  # In order, so that nothing recurses deeply.
            self.storages(node)

    def storages(self, node: Node) -> Storages:
        """The memory that the node's result may lie in."""
        if node not in self._storages:
            self._storages[node] = self._find_storages(node)
        return self._storages[node]

    def _find_storages(self, node: Node) -> Storages:
        if isinstance(node.meta.get("val"), _SCALARS):
            return frozenset()
        own = _example_storages(node)
        inputs = node.all_input_nodes
        if node.target is operator.getitem and inputs and own:
            return own | (self.storages(inputs[0]) - _example_storages(inputs[0]))
        if _is_opaque(node) or node.target is operator.getitem:
            aliased = [] if own else inputs
        elif is_view(node) or is_wait(node) or node.target is aten._unsafe_view.default:
            aliased = inputs[:1]
        elif isinstance(node.target, OpOverload) and node.target._schema.is_mutable:
            aliased = written_inputs(node)
        else:
            aliased = []
        return (own or frozenset([node])) | self._storages_of(aliased)

    def _storages_of(self, nodes: list[Node]) -> Storages:
        return frozenset().union(*map(self.storages, nodes))

    def reads(self, node: Node) -> Storages:
        inputs = node.all_input_nodes
        if is_wait(node):  # A collective reads its input until it is waited for.
            inputs = inputs + inputs[0].all_input_nodes
        return self._storages_of(inputs)

    def writes(self, node: Node) -> Storages:
        """Empty if computing its result is all that the node does."""
        if node not in self._writes:
            writes = self._storages_of(written_inputs(node))
            if _is_opaque(node) or (
                isinstance(node.target, OpOverload)
                and (_uses_global_state(node.target) or _is_copy_to_host(node))
            ):
                writes |= {_GLOBAL_STATE}
            self._writes[node] = writes
        return self._writes[node]

    def replace(self, old: Node, new: Node) -> None:
        """Records that ``new`` is now what the known views of ``old`` look at."""
        self._storages[new] = self.storages(old)

    def moving_with(self, node: Node, stop: Node) -> list[Node]:
        """The nodes that have to move, in graph order, for ``node`` to pass ``stop``.

        The list includes ``node``. If it includes ``stop``, the move is impossible.
        """
        upwards = stop < node
        group = NodeGroup(self)
        group.add(node)
        while node is not stop:
            node = node.prev if upwards else node.next
            if not group.commutes_with(node):
                group.add(node)
        return list(reversed(group.nodes) if upwards else group.nodes)


class NodeGroup:
    """Nodes that move as one."""

    def __init__(self, effects: Effects) -> None:
        self.nodes: dict[Node, None] = {}
        self.writes: set[Hashable] = set()
        self._reads: set[Hashable] = set()
        self._neighbors: set[Node] = set()
        self._effects = effects

    def add(self, node: Node) -> None:
        self.nodes[node] = None
        self.writes |= self._effects.writes(node)
        self._reads |= self._effects.reads(node)
        self._neighbors.update(node.all_input_nodes, node.users)

    def commutes_with(self, node: Node) -> bool:
        writes = self._effects.writes(node)
        return (
            node not in self._neighbors
            and self._reads.isdisjoint(writes)
            and self.writes.isdisjoint(writes)
            and (not self.writes or self.writes.isdisjoint(self._effects.reads(node)))
        )
