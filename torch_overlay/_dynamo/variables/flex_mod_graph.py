"""Rewrites the graph of a score_mod or mask_mod into forms that the kernels take."""

import operator
from collections.abc import Sequence
from typing import Any, TYPE_CHECKING

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import (
    free_unbacked_symbols,
    guard_scalar,
    statically_known_true,
)


if TYPE_CHECKING:
    from torch._dynamo.symbolic_convert import InstructionTranslator


def _value(arg: Any) -> Any:
    return arg.meta.get("example_value") if isinstance(arg, fx.Node) else arg


def _is_learned(node: fx.Node) -> bool:
    value = _value(node)
    return torch.is_grad_enabled() and getattr(value, "requires_grad", False)


def _scalar_indices(node: Any) -> tuple[Any, ...] | None:
    """Those of a lookup in a tensor. ``None`` for any other node."""
    if not isinstance(node, fx.Node) or node.target is not operator.getitem:
        return None
    table, index = node.args
    indices = index if isinstance(index, tuple) else (index,)

    def is_scalar(x: Any) -> bool:
        if isinstance(x, torch.Tensor):
            return x.ndim == 0 and x.dtype in (torch.int32, torch.int64)
        return type(x) is int

    is_lookup = isinstance(_value(table), torch.Tensor)
    return indices if is_lookup and all(is_scalar(_value(i)) for i in indices) else None


class _Mod:
    """A graph, whose last placeholders stand for ``captures`` in the graph around it."""

    def __init__(
        self,
        tx: "InstructionTranslator",
        graph: fx.Graph,
        captures: tuple[fx.Proxy, ...],
    ) -> None:
        self.tx, self.graph = tx, graph
        placeholders = graph.find_nodes(op="placeholder")
        own = placeholders[len(placeholders) - len(captures) :]
        self.captures = dict(zip(own, captures))

    def capture(self, outer: fx.Proxy) -> fx.Node:
        with self.graph.inserting_after(self.graph.find_nodes(op="placeholder")[-1]):
            placeholder = self.graph.placeholder(
                f"{outer.node.name}_{len(self.captures)}"
            )
        placeholder.meta["example_value"] = _value(outer.node)
        self.captures[placeholder] = outer
        return placeholder

    def compute_outside(self, op: str, target: Any, args: Any, kwargs: Any) -> fx.Node:
        from torch._dynamo.variables.builder import wrap_fx_proxy

        outer = self.tx.output.create_proxy(op, target, args, kwargs)
        return self.capture(wrap_fx_proxy(self.tx, outer).as_proxy())

    def erase(self, node: fx.Node) -> None:
        """Also erases the captured tensors that only ``node`` read."""
        sources = node.all_input_nodes
        self.graph.erase_node(node)
        self.captures.pop(node, None)
        for source in sources:
            is_tensor = isinstance(_value(source), torch.Tensor)
            if is_tensor and source in self.captures and not source.users:
                self.erase(source)

    def items(self) -> list[fx.Node]:
        return self.graph.find_nodes(op="call_method", target="item")

    def specialize_floats(self, nodes: Sequence[fx.Node]) -> None:
        for node in nodes:
            value = _value(node)
            if isinstance(value, torch.SymFloat) and not free_unbacked_symbols(value):
                numbers = {node: guard_scalar(value)}
                for user in list(node.users):
                    user.args, user.kwargs = fx.node.map_arg(
                        (user.args, user.kwargs),
                        lambda arg, numbers=numbers: numbers.get(arg, arg),
                    )
                self.erase(node)

    def join_lookups(self) -> None:
        """``table[h][j]`` becomes ``table[h, j]``."""
        for node in self.graph.nodes:
            if (last := _scalar_indices(node)) and (
                first := _scalar_indices(row := node.args[0])
            ):
                node.args = row.args[0], (*first, *last)
                if not row.users:
                    self.graph.erase_node(row)

    def hoist_tables(self) -> None:
        """Moves out a literal table, and what is derived from learned tables alone."""
        for node in list(self.graph.nodes):
            sources = node.all_input_nodes
            if node.op not in ("call_function", "call_method") or not all(
                source in self.captures for source in sources
            ):
                continue
            if node.target is torch.tensor:
                is_hoisted = _value(node).ndim > 0
            else:
                # A larger result, such as an outer product, is better left unmade.
                is_hoisted = (
                    _is_learned(node)
                    and _value(node)._version == 0  # A capture must not be written to.
                    and not (_scalar_indices(node) and _value(node).ndim == 0)
                    and any(
                        getattr(_value(source), "ndim", 0)
                        and statically_known_true(
                            _value(node).numel() <= _value(source).numel()
                        )
                        for source in sources
                    )
                )
            if is_hoisted:
                args, kwargs = fx.node.map_arg(
                    (node.args, node.kwargs), self.captures.get
                )
                node.replace_all_uses_with(
                    self.compute_outside(node.op, node.target, args, dict(kwargs))
                )
                self.erase(node)

    def separate_lookups(self) -> None:
        """Each lookup in a learned table gets its own gradient, and autograd adds them."""
        for table, outer in list(self.captures.items()):
            if _is_learned(table):
                lookups = [
                    u for u in table.users if _scalar_indices(u) and u.args[0] is table
                ]
                for lookup in lookups[1:]:
                    lookup.update_arg(0, self.capture(outer))


def normalize(
    tx: "InstructionTranslator", module: fx.GraphModule, captures: tuple[fx.Proxy, ...]
) -> tuple[fx.Proxy, ...]:
    """Changes ``module``, and returns its new captures."""
    mod = _Mod(tx, module.graph, captures)
    mod.specialize_floats(list(mod.captures))
    if getattr(tx.output.compiler_fn, "_compiler_name", None) == "inductor":
        mod.specialize_floats(mod.items())  # A kernel cannot read them either.
    mod.join_lookups()
    mod.hoist_tables()
    mod.separate_lookups()
    module.recompile()
    return tuple(mod.captures.values())


def specialize_for_training(
    tx: "InstructionTranslator",
    score_mod: fx.GraphModule,
    captures: tuple[fx.Proxy, ...],
    qkv: Sequence[fx.Proxy],
) -> tuple[fx.Proxy, ...]:
    """Dynamo reads a float that varies with ``item``, which a joint graph cannot hold."""
    if not any(_is_learned(x.node) for x in (*qkv, *captures)):
        return captures
    mod = _Mod(tx, score_mod.graph, captures)
    mod.specialize_floats(mod.items())
    score_mod.recompile()
    return tuple(mod.captures.values())


def take_over_scale(
    tx: "InstructionTranslator",
    score_mod: fx.GraphModule,
    captures: tuple[fx.Proxy, ...],
    scale: fx.Proxy,
) -> tuple[bool, tuple[fx.Proxy, ...]]:
    """A kernel's scale is a constant, so score_mod applies one that follows a dynamic size.

    Returns whether it does, and its captures.
    """
    value = _value(scale.node)
    is_symbolic = isinstance(value, (torch.SymFloat, torch.SymInt))
    if not is_symbolic or not any(x.is_integer for x in value.node.expr.free_symbols):
        return False, captures
    graph = score_mod.graph
    mod = _Mod(tx, graph, captures)
    score = graph.find_nodes(op="placeholder")[0]
    dtype = torch.promote_types(_value(score).dtype, torch.float32)
    options = {"dtype": dtype, "device": _value(score).device}
    factor = mod.compute_outside("call_function", torch.full, ((), scale), options)
    with graph.inserting_after(factor):
        scaled = graph.call_function(operator.mul, (score, factor))
    score.replace_all_uses_with(scaled, lambda user: user is not scaled)
    score_mod.recompile()
    return True, tuple(mod.captures.values())
