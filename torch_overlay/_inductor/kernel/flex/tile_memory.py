"""What the tiles of the Triton FlexAttention templates take of shared memory."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import fx
from torch._inductor.ir import Subgraph


_BYTES_FOR_REDUCTIONS = 1024
_TILE_OPTIONS = ("BLOCK_", "num_stages", "num_warps", "USE_TMA")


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


def _loaded_bytes(graph: fx.Graph, q_position: int, loop: Loop) -> int:
    placeholders = graph.find_nodes(op="placeholder")
    q_index, kv_index = placeholders[q_position : q_position + 2]
    by_q, by_kv = {q_index}, {kv_index}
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


def needed_bytes(loop: Loop, num_stages: int, subgraphs: Sequence[Subgraph]) -> int:
    """An upper bound on a loop's tiles, and on what it loads from captured tensors.

    ``subgraphs`` are the mask_mod, the score_mod and, in the backward, its joint graph.
    """
    # Only the mask_mod has no score before its indices.
    lookups = sum(
        _loaded_bytes(subgraph.graph_module.graph, 3 if i else 2, loop)
        for i, subgraph in enumerate(subgraphs)
    )
    return loop.tile_bytes + num_stages * lookups + _BYTES_FOR_REDUCTIONS


def scatters_gradients(joint_graph: Subgraph) -> bool:
    """Whether the backward also sums the gradient of a captured tensor."""
    return any(joint_graph.graph_module.graph.output_node().args[0][1:])


def user_chose_tiles(option_names: Iterable[str], is_backward: bool) -> bool:
    other_pass = "fwd_" if is_backward else "bwd_"
    return any(
        word in name and not name.startswith(other_pass)
        for name in option_names
        for word in _TILE_OPTIONS
    )
