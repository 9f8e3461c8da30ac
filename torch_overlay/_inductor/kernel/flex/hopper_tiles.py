"""Default tiles for the Triton FlexAttention templates on Hopper.

The generic defaults know only the query's head dimension, and must leave shared memory for any
score_mod. These tiles are tuned for a pair of head dimensions, and are used only where they are
known to fit.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._inductor import config
from torch._inductor.ir import Subgraph, TensorBox
from torch._inductor.runtime.runtime_utils import next_power_of_2
from torch._inductor.virtualized import V


_SHARED_MEMORY = 227 * 1024
_RESERVED_FOR_REDUCTIONS = 1024
# Shorter sequences need small tiles to keep every multiprocessor busy.
_MIN_LENGTH = 1024
_USER_TILE_OPTIONS = ("BLOCK_", "num_stages", "num_warps", "USE_TMA")


class _Loop(NamedTuple):
    """A kernel's main loop: it holds some rows, and streams blocks of the others past them."""

    q_rows: int
    kv_rows: int
    tile_bytes: int


class _Forward(NamedTuple):
    block_m: int
    block_n: int
    num_stages: int
    num_warps: int

    def loops(self, qk_bytes: int, v_bytes: int) -> list[_Loop]:
        streamed = self.num_stages * self.block_n * (qk_bytes + v_bytes)
        return [_Loop(self.block_m, self.block_n, self.block_m * qk_bytes + streamed)]


class _Backward(NamedTuple):
    block_m1: int
    block_n1: int
    block_m2: int
    block_n2: int
    num_stages: int
    num_warps: int

    def loops(self, qk_bytes: int, v_bytes: int) -> list[_Loop]:
        row = qk_bytes + v_bytes
        # A query row also brings its float32 logsumexp and delta.
        dkdv = self.block_n1 * row + self.num_stages * self.block_m1 * (row + 8)
        dq = self.block_m2 * row + self.num_stages * self.block_n2 * row
        return [
            _Loop(self.block_m1, self.block_n1, dkdv),
            _Loop(self.block_m2, self.block_n2, dq),
        ]


# For 16-bit inputs, by the head dimensions of the query and the value.
_FORWARD = {
    (128, 128): _Forward(128, 128, 3, 8),
    (192, 128): _Forward(128, 64, 3, 8),
    (256, 256): _Forward(128, 64, 2, 8),
}
_BACKWARD = {
    (64, 64): _Backward(64, 64, 64, 64, 3, 4),
    (192, 128): _Backward(32, 128, 128, 32, 3, 8),
    (256, 256): _Backward(64, 64, 128, 32, 2, 8),
}


def _lookup_bytes(graph: fx.Graph, q_position: int, loop: _Loop) -> int:
    """An upper bound on what one iteration loads from captured tensors."""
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


def _is_tuned_case(query: TensorBox, key: TensorBox, value: TensorBox) -> bool:
    from torch._inductor.choices import InductorChoices

    return (
        query.get_device().type == "cuda"
        and torch.version.hip is None
        and torch.cuda.get_device_capability(query.get_device()) == (9, 0)
        and type(V.choices) is InductorChoices
        and query.get_dtype() in (torch.bfloat16, torch.float16)
        and query.get_dtype() == key.get_dtype() == value.get_dtype()
        and not any(
            V.graph.sizevars.statically_known_lt(x.get_size()[2], _MIN_LENGTH)
            for x in (query, key)
        )
    )


def with_hopper_tiles(
    configs: list[Any],
    qkv: Sequence[TensorBox],
    block_size: tuple[int, int],
    kernel_options: dict[str, Any],
    score_mod: Subgraph,
    mask_mod: Subgraph,
    joint_graph: Subgraph | None = None,
) -> list[Any]:
    """Replaces the default in ``configs``; under max-autotune, adds a candidate.

    ``joint_graph`` is given for the backward.
    """
    table: Any = _FORWARD if joint_graph is None else _BACKWARD
    other_pass = "bwd_" if joint_graph is None else "fwd_"
    # A user's options were chosen to go with the generic defaults.
    if not _is_tuned_case(*qkv) or any(
        word in name and not name.startswith(other_pass)
        for name in kernel_options
        for word in _USER_TILE_OPTIONS
    ):
        return configs
    head_dims = tuple(V.graph.sizevars.guard_int(x.get_size()[-1]) for x in qkv[::2])
    tiles = table.get(head_dims)
    if tiles is None:
        return configs

    graphs = [(mask_mod, 2), (score_mod, 3)]
    if joint_graph is not None:
        graphs.append((joint_graph, 3))
        # Scattering a capture's gradient takes an unknown amount of shared memory.
        if any(joint_graph.graph_module.graph.output_node().args[0][1:]):
            return configs
    for loop in tiles.loops(*(2 * next_power_of_2(dim) for dim in head_dims)):
        lookups = sum(_lookup_bytes(g.graph_module.graph, q, loop) for g, q in graphs)
        needed = loop.tile_bytes + tiles.num_stages * lookups + _RESERVED_FOR_REDUCTIONS
        fits_blocks = block_size[0] % loop.q_rows == block_size[1] % loop.kv_rows == 0
        if needed > _SHARED_MEMORY or not fits_blocks:
            return configs

    tuned = dataclasses.replace(configs[-1], **tiles._asdict())
    if not config.max_autotune:
        return [tuned]
    return configs if tuned in configs else [*configs, tuned]
