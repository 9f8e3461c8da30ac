"""Default tiles for the Triton FlexAttention templates on Hopper.

The generic defaults know only the query's head dimension, and must leave shared memory for any
score_mod. These tiles are tuned for a pair of head dimensions, and are used only where they are
known to fit.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.ir import Subgraph, TensorBox
from torch._inductor.runtime.runtime_utils import next_power_of_2
from torch._inductor.virtualized import V

from .tile_memory import (
    BackwardTiles,
    ForwardTiles,
    needed_bytes,
    scatters_gradients,
    user_chose_tiles,
)


_SHARED_MEMORY = 227 * 1024
# Shorter sequences need small tiles to keep every multiprocessor busy.
_MIN_LENGTH = 1024

# For 16-bit inputs, by the head dimensions of the query and the value.
_FORWARD = {
    (128, 128): ForwardTiles(128, 128, 3, 8),
    (192, 128): ForwardTiles(128, 64, 3, 8),
    (256, 256): ForwardTiles(128, 64, 2, 8),
}
_BACKWARD = {
    (64, 64): BackwardTiles(64, 64, 64, 64, 3, 4),
    (192, 128): BackwardTiles(32, 128, 128, 32, 3, 8),
    (256, 256): BackwardTiles(64, 64, 128, 32, 2, 8),
}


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
    is_backward = joint_graph is not None
    table: Any = _BACKWARD if is_backward else _FORWARD
    # A user's options were chosen to go with the generic defaults.
    if not _is_tuned_case(*qkv) or user_chose_tiles(kernel_options, is_backward):
        return configs
    head_dims = tuple(V.graph.sizevars.guard_int(x.get_size()[-1]) for x in qkv[::2])
    tiles = table.get(head_dims)
    if tiles is None:
        return configs

    subgraphs = [mask_mod, score_mod]
    if joint_graph is not None:
        subgraphs.append(joint_graph)
        # Scattering a capture's gradient takes an unknown amount of shared memory.
        if scatters_gradients(joint_graph):
            return configs
    for loop in tiles.loops(*(2 * next_power_of_2(dim) for dim in head_dims)):
        needed = needed_bytes(loop, tiles.num_stages, subgraphs)
        fits_blocks = block_size[0] % loop.q_rows == block_size[1] % loop.kv_rows == 0
        if needed > _SHARED_MEMORY or not fits_blocks:
            return configs

    tuned = dataclasses.replace(configs[-1], **tiles._asdict())
    if not config.max_autotune:
        return [tuned]
    return configs if tuned in configs else [*configs, tuned]
