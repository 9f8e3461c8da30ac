"""What the tiles of the Triton FlexAttention templates take of shared memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._inductor.ir import Subgraph, TensorBox
from torch._inductor.runtime.runtime_utils import next_power_of_2
from torch._inductor.virtualized import V


_BYTES_FOR_REDUCTIONS = 1024


class Loop(NamedTuple):
    """A kernel's main loop: it holds some rows, and streams blocks of the others past them."""

    q_rows: int
    kv_rows: int
    tile_bytes: int


class ForwardTiles(NamedTuple):
    block_m: int
    block_n: int
    num_stages: int
    num_warps: int

    def loops(self, qk_bytes: int, v_bytes: int) -> list[Loop]:
        streamed = self.num_stages * self.block_n * (qk_bytes + v_bytes)
        return [Loop(self.block_m, self.block_n, self.block_m * qk_bytes + streamed)]


class BackwardTiles(NamedTuple):
    block_m1: int
    block_n1: int
    block_m2: int
    block_n2: int
    num_stages: int
    num_warps: int

    def loops(self, qk_bytes: int, v_bytes: int) -> list[Loop]:
        row = qk_bytes + v_bytes
        # A query row also brings its float32 logsumexp and delta.
        dkdv = self.block_n1 * row + self.num_stages * self.block_m1 * (row + 8)
        dq = self.block_m2 * row + self.num_stages * self.block_n2 * row
        return [
            Loop(self.block_m1, self.block_n1, dkdv),
            Loop(self.block_m2, self.block_n2, dq),
        ]


def _loaded_bytes(
    graph: fx.Graph, q_position: int, loop: Loop, rows_have_heads: bool
) -> int:
    placeholders = graph.find_nodes(op="placeholder")
    head, q_index, kv_index = placeholders[q_position - 1 : q_position + 2]
    by_q, by_kv = {q_index, head} if rows_have_heads else {q_index}, {kv_index}
    total = 0
    for node in graph.nodes:
        for dependents in (by_q, by_kv):
            if not dependents.isdisjoint(node.all_input_nodes):
                dependents.add(node)
        # Everything else in these graphs is a scalar.
        if any(getattr(n.meta.get("val"), "ndim", 0) for n in node.all_input_nodes):
            rows = loop.q_rows if node in by_q else 1
            columns = loop.kv_rows if node in by_kv else 1
            value = node.meta.get("val")
            total += rows * columns * getattr(value, "itemsize", 8)
    return total


def needed_bytes(
    loop: Loop,
    num_stages: int,
    subgraphs: Sequence[Subgraph],
    rows_have_heads: bool = False,
) -> int:
    """An upper bound on a loop's tiles, and on what it loads from captured tensors.

    ``subgraphs`` are the mask_mod, the score_mod and, in the backward, its joint graph.
    """
    # Only the mask_mod has no score before its indices.
    lookups = sum(
        _loaded_bytes(subgraph.graph_module.graph, 3 if i else 2, loop, rows_have_heads)
        for i, subgraph in enumerate(subgraphs)
    )
    return loop.tile_bytes + num_stages * lookups + _BYTES_FOR_REDUCTIONS


def scatters_gradients(joint_graph: Subgraph) -> bool:
    """Whether the backward also sums the gradient of a captured tensor."""
    return any(joint_graph.graph_module.graph.output_node().args[0][1:])


def shared_memory_limit(device: torch.device) -> int | None:
    if device.type != "cuda" or torch.version.hip is not None:
        return None
    return torch.cuda.get_device_properties(device).shared_memory_per_block_optin


def decoding_tile_fits(query: TensorBox, group: Any) -> bool:
    """Whether a group's queries, which decoding holds at once, leave room for the keys."""
    limit = shared_memory_limit(query.get_device())
    length, dim, group = V.graph.sizevars.optimization_hints(
        [*query.get_size()[2:], group]
    )
    rows = min(next_power_of_2(length * group), max(128, group))
    tile_bytes = rows * next_power_of_2(dim) * query.get_dtype().itemsize
    return limit is None or tile_bytes <= limit * 2 // 3


def estimate_bytes(
    conf: Any, options: dict[str, Any], itemsize: int, subgraphs: Sequence[Subgraph]
) -> int:
    """An upper bound, in bytes."""
    is_backward = hasattr(conf, "block_m1")
    kind: Any = BackwardTiles if is_backward else ForwardTiles
    # The decoding kernel's rows are among its options.
    tiles = kind(*(getattr(conf, f, options.get("BLOCK_M")) for f in kind._fields))
    scatters = is_backward and scatters_gradients(subgraphs[-1])
    row_bytes = (itemsize * options[f"{x}_HEAD_DIM_ROUNDED"] for x in ("QK", "V"))

    def needed(loop: Loop) -> int:
        # Only Hopper's 16-bit products take the scores straight from registers.
        is_staged = scatters or itemsize != 2 or loop.q_rows < 64 or conf.num_warps < 4
        staged = 8 * loop.q_rows * loop.kv_rows if is_staged else 0
        return needed_bytes(loop, tiles.num_stages, subgraphs) + staged

    return max(map(needed, tiles.loops(*row_bytes)))
