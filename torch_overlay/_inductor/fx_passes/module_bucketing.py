"""Buckets and prefetches parameters' collectives by module, keeping the graph's meaning.

The graph may hold forward and backward, and operations that write. Every step leaves it
in a valid order, and depends only on its structure, so that all ranks decide alike.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch._inductor.fx_passes.bucketing import (
    bucket_key,
    has_mergeable_all_gather_convert_dtype,
    merge_all_gather_bucket,
    merge_all_reduce_bucket,
    merge_reduce_scatter_bucket,
)
from torch._inductor.fx_passes.control_dependencies import preserve_node_ordering
from torch._inductor.fx_passes.graph_view import get_subgraph_by_path, make_graph_view
from torch._inductor.fx_passes.overlap_scheduling import is_compute_node
from torch._prims_common import is_contiguous_or_false
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.passes._effects import (
    Effects,
    is_backward,
    is_communication,
    is_wait,
    phases,
)
from torch.utils._ordered_set import OrderedSet


aten = torch.ops.aten
_ALL_GATHER = torch.ops._c10d_functional.all_gather_into_tensor.default
_REDUCE_SCATTER = torch.ops._c10d_functional.reduce_scatter_tensor.default
_ALL_REDUCE = torch.ops._c10d_functional.all_reduce.default
# In this order, since a hybrid gradient's all-reduce follows its reduce-scatter.
_MERGERS = {
    _ALL_GATHER: merge_all_gather_bucket,
    _REDUCE_SCATTER: merge_reduce_scatter_bucket,
    _ALL_REDUCE: merge_all_reduce_bucket,
}

_ModuleStackFn = Callable[[Node], list[tuple[str, type[Any]]]]


@dataclass
class _Bucket:
    phase: int
    start: Node
    waits: list[Node]


def bucket_by_module(
    gm: GraphModule,
    plan: Sequence[Any],
    insert_overlap_deps: bool,
    module_stack_fn: _ModuleStackFn | None,
    mode: str,
) -> GraphModule:
    graph = gm.graph
    phase_of = phases(graph)
    collectives = _parameter_collectives(graph, phase_of)
    groups: dict[Any, dict[Hashable, list[Node]]] = {
        kind: defaultdict(list) for kind in _MERGERS
    }
    for node, entry in _plan_entries(graph, plan, module_stack_fn).items():
        if node in collectives:
            key = entry, phase_of[node], node.meta["val"].device, bucket_key(node)
            groups[node.target][key].append(node)

    effects = Effects(graph)
    buckets: dict[Any, list[_Bucket]] = {kind: [] for kind in _MERGERS}
    for kind, groups_of_kind in groups.items():
        for group in groups_of_kind.values():
            phase = phase_of[group[0]]
            while group:
                members = _draw_together(group, effects)
                group = [node for node in group if node not in members]
                buckets[kind].append(_merge(members, phase, effects, mode))

    dependencies = _overlap(buckets, Effects(graph))
    graph.lint()
    if insert_overlap_deps:
        preserve_node_ordering(graph, dependencies)
    gm.recompile()
    return gm


def _names(entry: Any) -> Iterator[str]:
    if isinstance(entry, str):
        yield entry
    elif isinstance(entry, (list, tuple)):
        for item in entry:
            yield from _names(item)
    else:
        raise TypeError(
            f"A bucket plan holds module names and lists of them, but got {entry!r}."
        )


def _plan_entries(
    graph: Graph, plan: Sequence[Any], module_stack_fn: _ModuleStackFn | None
) -> dict[Node, int]:
    """For each node that the plan covers, the index of its entry."""
    if isinstance(plan, str):
        raise TypeError(f"A bucket plan is a list of module names: pass [{plan!r}].")
    plan = list(plan)
    view = make_graph_view(graph, module_stack_fn)
    entries: dict[Node, int] = {}
    unmatched = []
    for index, entry in enumerate(plan):
        for name in _names(entry):
            nodes = [] if view is None else get_subgraph_by_path(view, name)
            if not nodes:
                unmatched.append(name)
            for node in nodes:
                if entries.setdefault(node, index) != index:
                    raise ValueError(
                        f"The bucket plan's entries {plan[entries[node]]!r} and "
                        f"{entry!r} overlap. Put each module into one bucket only."
                    )
    if unmatched:
        warnings.warn(
            f"The bucket plan's names {unmatched} match no node of the graph, so nothing "
            "was bucketed for them. Check their spelling, and that the nodes carry "
            "module names.",
            stacklevel=4,
        )
    return entries


def _is_compute(node: Node) -> bool:
    return (
        is_compute_node(node)
        or node.target is aten._grouped_mm.default
        or isinstance(node.target, torch._ops.HigherOrderOperator)
    )


def _parameter_collectives(graph: Graph, phase_of: dict[Node, int]) -> OrderedSet[Node]:
    """Gathers that need no second input, and reductions that no computation is waiting for."""
    sources: dict[Node, list[Node]] = {}  # Two stand for any more.
    for node in graph.nodes:
        inherited = OrderedSet(s for n in node.all_input_nodes for s in sources[n])
        sources[node] = [node] if node.op == "placeholder" else list(inherited)[:2]
    feeds_compute: OrderedSet[Node] = OrderedSet()
    for node in reversed(graph.nodes):
        if _is_compute(node) or node in feeds_compute:
            phase = phase_of[node]
            feeds_compute.update(
                n for n in node.all_input_nodes if phase_of[n] == phase
            )

    def is_bucketable(node: Node) -> bool:
        if len(node.users) != 1 or not is_wait(next(iter(node.users))):
            return False
        if node.target is _ALL_GATHER:
            return len(sources[node]) < 2 and node.args[0].meta["val"].dim() > 0
        return node not in feeds_compute

    return OrderedSet(
        n for n in graph.nodes if n.target in _MERGERS and is_bucketable(n)
    )


def _first_reader(collective: Node) -> Node:
    """A merged all-gather takes over its input's cast, and so reads the cast's source."""
    if has_mergeable_all_gather_convert_dtype(collective):
        return collective.args[0]
    return collective


def _is_input_written(members: list[Node], effects: Effects) -> bool:
    """Whether merging would carry a collective past a write to its input."""
    readers = {_first_reader(member) for member in members}
    inputs: OrderedSet[Hashable] = OrderedSet()
    if members[0].target is _ALL_GATHER:  # These move up, and the others down.
        for reader in readers:
            inputs.update(effects.reads(reader))
    node, last = min(readers), max(members)
    while node is not last:
        if node in readers:
            inputs.update(effects.reads(node))
        if not inputs.isdisjoint(effects.writes(node)):
            return True
        node = node.next
    return False


def _try_move(node: Node, stop: Node, effects: Effects, pinned: list[Node]) -> bool:
    """Moves ``node`` just past ``stop``, unless computation or a pinned node would follow."""
    moving = effects.moving_with(node, stop)
    if any(n is stop or n in pinned or _is_compute(n) for n in moving):
        return False
    if stop < node:
        for n in moving:
            stop.prepend(n)
    else:
        for n in reversed(moving):
            stop.append(n)
    return True


def _draw_together(group: list[Node], effects: Effects) -> list[Node]:
    """Makes adjacent, and returns, those collectives of the group that form one bucket.

    Gathers move up to the first, and reductions down to the last.
    """
    upwards = group[0].target is _ALL_GATHER
    anchor, *candidates = sorted(group, reverse=not upwards)
    members = [anchor]
    for node in candidates:
        if _is_input_written([*members, node], effects):
            continue
        if _try_move(node, anchor, effects, members):
            (members[-1].append if upwards else members[-1].prepend)(node)
            members.append(node)
    return sorted(members)


def _contiguous_copy(node: Node) -> Node:
    value = node.meta["val"]
    copy = node.graph.call_function(
        aten.clone.default, (node,), {"memory_format": torch.contiguous_format}
    )
    with value.fake_mode:
        copy.meta["val"] = value.clone(memory_format=torch.contiguous_format)
    if is_backward(node):
        copy.meta["autograd_backward"] = True
    return copy


def _keep_layouts(members: list[Node], effects: Effects) -> None:
    """Collectives take any strides and return contiguous tensors. Buckets do neither."""
    graph = members[0].graph
    for member in members:
        source = member.args[0]
        (wait,) = member.users
        if member.target is not _ALL_GATHER:
            if not is_contiguous_or_false(source.meta["val"]):
                with graph.inserting_before(members[0]):
                    member.update_arg(0, _contiguous_copy(source))
        elif statically_known_true(source.meta["val"].size(0) == 1):
            # The rows of this result would stay spread over the bucket.
            with graph.inserting_after(wait):
                copy = _contiguous_copy(wait)
            wait.replace_all_uses_with(copy, lambda user, copy=copy: user is not copy)
            effects.replace(wait, copy)


def _merge(members: list[Node], phase: int, effects: Effects, mode: str) -> _Bucket:
    nodes = [*members, *(wait for member in members for wait in member.users)]
    if len(members) > 1:
        _keep_layouts(members, effects)
        backward = is_backward(members[0])
        nodes, replacements = _MERGERS[members[0].target](
            members[0].graph,
            members,
            mode=mode,
            insert_before=members[-1].next,
            wait_insertion_point=min(nodes[len(members) :]),
        )
        for old, new in replacements.items():
            effects.replace(old, new)
        if backward:
            for node in nodes:
                node.meta["autograd_backward"] = True
    for node in nodes:
        # A compiled region must not hold a collective whose wait lies outside it.
        if "compile_with_inductor" in (node.meta.get("custom") or {}):
            node.meta["custom"] = dict(node.meta["custom"])
            del node.meta["custom"]["compile_with_inductor"]
    (*_, start) = (
        node for node in nodes if is_communication(node) and not is_wait(node)
    )
    return _Bucket(phase, start, [node for node in nodes if is_wait(node)])


def _overlap(
    buckets: dict[Any, list[_Bucket]], effects: Effects
) -> dict[Node, OrderedSet[Node]]:
    """Starts each bucket before the wait for the one before it. Returns those pairs."""
    dependencies: dict[Node, OrderedSet[Node]] = {}
    for kind, buckets_of_kind in buckets.items():
        for bucket, following in pairwise(
            sorted(buckets_of_kind, key=lambda b: b.start)
        ):
            if bucket.phase != following.phase:
                continue
            start = following.start
            for wait in bucket.waits:
                node, stop = (start, wait) if kind is _ALL_GATHER else (wait, start)
                if start < wait or _try_move(node, stop, effects, []):
                    dependencies[wait] = OrderedSet([start])
    return {wait: starts for wait, starts in dependencies.items() if max(starts) < wait}
