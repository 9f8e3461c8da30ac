"""Fits a mask's block lists to the batches and heads of a FlexAttention call.

The kernels expect lists for one batch or for each, and likewise for heads.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, Tensor
from torch.nn.attention._mod_reads import operands_read
from torch.utils._python_dispatch import is_traceable_wrapper_subclass


# A kernel option that says that the lists only summarize mask_mod. It ends here.
FROM_MASK_MOD = "FROM_MASK_MOD"

_AXES = (("batches", "b", "B"), ("heads", "h", "H"))


def _reads(mask_mod: Callable[..., Tensor], position: int) -> bool:
    """Whether the result may depend on that argument."""
    if not isinstance(mask_mod, fx.GraphModule):
        return True
    graph = mask_mod.graph
    dependents = {graph.find_nodes(op="placeholder")[position]}
    for node in graph.nodes:
        name = str(getattr(node.target, "__name__", node.target)).partition(".")[0]
        sources: list[fx.Node] = []
        fx.node.map_arg((operands_read(name, node.args), node.kwargs), sources.append)
        if not dependents.isdisjoint(sources):
            dependents.add(node)
    return graph.output_node() in dependents


def _map_lists(
    function: Callable[[Tensor], Tensor], block_mask: tuple[Any, ...]
) -> tuple[Any, ...]:
    return tuple(function(x) if isinstance(x, Tensor) else x for x in block_mask)


def _list_every_block(
    block_mask: tuple[Any, ...], query: Tensor, key: Tensor
) -> tuple[Any, ...]:
    """Lists all blocks as partial, which leaves every decision to mask_mod."""
    q_block_size, kv_block_size = block_mask[-3:-1]
    rows = (query.size(2) + q_block_size - 1) // q_block_size
    cols = (key.size(2) + kv_block_size - 1) // kv_block_size

    def lists(rows: int, cols: int) -> tuple[Tensor | None, ...]:
        indices = torch.arange(cols, dtype=torch.int32, device=query.device)
        counts = indices.new_full((1, 1, rows), cols)
        return counts, indices.repeat(1, 1, rows, 1), None, None

    tables = *lists(rows, cols), *lists(cols, rows)
    unused = (None,) * (len(block_mask) - len(tables) - 5)
    return *block_mask[:2], *tables, *unused, *block_mask[-3:]


def _assert_all_alike(block_mask: tuple[Any, ...], dim: int, message: str) -> None:
    for counts, indices in (block_mask[2:4], block_mask[4:6]):
        if counts is not None:
            entries = torch.arange(indices.size(-1), device=indices.device)
            listed = torch.where(entries < counts.unsqueeze(-1), indices, -1)
            listed = listed.sort().values
            torch._assert_async((listed == listed.narrow(dim, 0, 1)).all(), message)


def _fit_axis(
    block_mask: tuple[Any, ...], query: Tensor, key: Tensor, dim: int, is_derived: bool
) -> tuple[Any, ...]:
    from torch.fx.experimental.symbolic_shapes import (
        guard_or_false,
        guard_or_true,
        statically_known_true,
    )

    have, need = block_mask[2].size(dim), query.size(dim)
    things, index, size = _AXES[dim]
    is_broadcast = guard_or_false(have == 1)
    if is_broadcast:
        if statically_known_true(need <= 1):
            return block_mask
    elif guard_or_true(have == need):
        return block_mask
    elif have > need:
        return _map_lists(lambda x: x.narrow(dim, 0, need), block_mask)

    if is_derived and _reads(block_mask[-1], dim):
        warnings.warn(
            f"block_mask was created for fewer {things} than the query has, and its mask_mod "
            f"reads {index}, so no block can be skipped. For speed, pass the query's number "
            f"of {things} to create_block_mask as {size}.",
            stacklevel=2,
        )
        return _list_every_block(block_mask, query, key)
    if is_broadcast:
        return block_mask
    if not is_derived:
        if dim == 1 and have == key.size(1):
            return _map_lists(
                lambda x: x.repeat_interleave(need // have, 1), block_mask
            )
        _assert_all_alike(
            block_mask,
            dim,
            f"block_mask has different lists for fewer {things} than the query has. "
            f"Give it lists for each of the {things}, or one for all.",
        )
    return _map_lists(lambda x: x.narrow(dim, 0, 1), block_mask)


def without_idle_flag(
    kernel_options: dict[str, Any],
    query: fx.Proxy,
    block_mask: tuple[Any, ...],
    mask_mod: fx.GraphModule,
) -> dict[str, Any]:
    """For Dynamo's graph, which backends read: it has the flag only if the lists may not fit."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    if FROM_MASK_MOD not in kernel_options:
        return kernel_options
    needs, counts = (x.node.meta["example_value"] for x in (query, block_mask[2]))
    for dim, have in enumerate((1, 1, *counts.shape[:-1])[-2:]):
        serves_all = guard_or_false(have == 1) and not _reads(mask_mod, dim)
        if not serves_all and not guard_or_false(have == needs.size(dim)):
            return kernel_options
    return {k: v for k, v in kernel_options.items() if k != FROM_MASK_MOD}


def fit_block_lists(
    query: Tensor,
    key: Tensor,
    block_mask: tuple[Any, ...],
    kernel_options: dict[str, Any],
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns the mask and the options for the kernels. A second call changes nothing."""
    # A subclass calls again with its inner tensors, and a graph recorder passes proxies.
    if not isinstance(query, Tensor) or is_traceable_wrapper_subclass(query):
        return block_mask, kernel_options
    is_derived = FROM_MASK_MOD in kernel_options
    if is_derived:
        kernel_options = {k: v for k, v in kernel_options.items() if k != FROM_MASK_MOD}
    for _ in range(3 - block_mask[2].dim()):
        block_mask = _map_lists(lambda x: x.unsqueeze(0), block_mask)
    for dim in (0, 1):
        block_mask = _fit_axis(block_mask, query, key, dim, is_derived)
    return block_mask, kernel_options
