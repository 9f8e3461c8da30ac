"""A graph pass that frees gathered parameters after the forward."""

import operator
import warnings
from collections import defaultdict
from collections.abc import Hashable

import torch
from torch.fx import GraphModule, Node
from torch.fx.passes._effects import Effects, is_view, is_wait, phases


aten = torch.ops.aten
# Besides views, what may stand between a shard and its all-gather.
_PREPARATIONS = (
    aten._to_copy.default,
    aten.clone.default,
    aten.constant_pad_nd.default,
    torch.ops.prims.convert_element_type.default,
)


def _preparations(gather: Node) -> list[Node] | None:
    """The nodes from a graph input to ``gather``; None if it gathers an activation."""
    nodes = []
    node = gather.args[0]
    while node.op not in ("placeholder", "get_attr"):
        if not (is_view(node) or node.target in _PREPARATIONS):
            return None
        nodes.append(node)
        node = node.args[0]
    return nodes[::-1]


def _with_aliases(gather: Node, backward: set[Node]) -> list[Node]:
    """The gather, its wait, and every view that the forward takes of the result."""
    nodes = [gather]
    for node in nodes:
        nodes.extend(
            user
            for user in node.users
            if user not in backward
            and (is_view(user) or is_wait(user) or user.target is operator.getitem)
            and user.args[0] is node
        )
    return nodes


def _gather_again(recipe: list[Node], users: list[Node]) -> None:
    """Feeds ``users`` from a copy of what they need of ``recipe``."""
    needed = {node for user in users for node in user.all_input_nodes}
    for node in reversed(recipe):
        if node in needed:
            needed.update(node.all_input_nodes)
    graph = users[0].graph
    copies: dict[Node, Node] = {}
    with graph.inserting_before(min(users)):
        for node in filter(needed.__contains__, recipe):
            copies[node] = graph.node_copy(node, lambda n: copies.get(n, n))
            copies[node].meta["autograd_backward"] = True
    for user in users:
        for node in user.all_input_nodes:
            if node in copies:
                user.replace_input_with(node, copies[node])


def reshard_after_forward(gm: GraphModule) -> GraphModule:
    """Makes the backward gather parameters again, and not keep those of the forward.

    The all-gather, its wait and the views of the result are repeated just before their
    first use in the backward. What consumes them is not. A parameter stays gathered if
    it is written to, or if its shard is before that use.

    Args:
        gm: forward and backward as traced by ``make_fx``, before bucketing and regional
            compilation. It is changed in place.
    """
    graph = gm.graph
    phase_of = phases(graph)
    backward = {
        node for node, phase in phase_of.items() if phase % 2 and node.op != "output"
    }
    if not backward:
        warnings.warn(
            "reshard_after_forward found no backward in the graph, and changed nothing. "
            "Trace the call to torch.autograd.grad together with the forward.",
            stacklevel=2,
        )
    c10d = torch.ops._c10d_functional
    if graph.find_nodes(
        op="call_function", target=c10d.all_gather_into_tensor_out.default
    ):
        raise ValueError(
            "reshard_after_forward cannot repeat all-gathers that are bucketed. "
            "Call it before bucketing."
        )
    effects = Effects(graph)
    writers: dict[Hashable, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for storage in effects.writes(node):
            writers[storage].append(node)

    all_gather = c10d.all_gather_into_tensor.default
    for gather in graph.find_nodes(op="call_function", target=all_gather):
        preparations = None if gather in backward else _preparations(gather)
        if preparations is None:
            continue
        aliases = _with_aliases(gather, backward)
        if any(writers[s] for node in aliases for s in effects.storages(node)):
            continue
        start = (preparations or aliases)[0]
        sources = frozenset().union(*map(effects.reads, [*preparations, gather]))
        later_writes = [w for s in sources for w in writers[s] if start < w]

        users_by_phase: dict[int, list[Node]] = defaultdict(list)
        for user in sorted({user for node in aliases for user in node.users}):
            if user in backward:
                users_by_phase[phase_of[user]].append(user)
        for users in users_by_phase.values():
            if not any(write < users[0] for write in later_writes):
                _gather_again([*preparations, *aliases], users)
        for view in reversed(aliases):
            if not view.users and view is not gather and not is_wait(view):
                graph.erase_node(view)
    gm.recompile()
    return gm
