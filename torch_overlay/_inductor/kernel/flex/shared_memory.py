"""Shrinks the default tiles of the Triton templates until they fit shared memory.

The defaults know nothing of a wide value head, or of the tables that a score_mod reads, which
Triton stages in shared memory too. A kernel that an estimate cannot clear is compiled to see.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._inductor.ir import Subgraph, TensorBox
from torch._inductor.runtime.runtime_utils import next_power_of_2
from torch._inductor.virtualized import V

from .tile_memory import (
    BackwardTiles,
    ForwardTiles,
    Loop,
    needed_bytes,
    scatters_gradients,
    user_chose_tiles,
)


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


def _estimate(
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


def _smaller(conf: Any) -> Any | None:
    """Gives up what costs least: a deep pipeline, large tiles, and only then the rest."""
    tiles = {k: v for k, v in vars(conf).items() if k.startswith("block_")}
    largest = max(tiles.values())
    if conf.num_stages > 2 or (conf.num_stages == 2 and largest <= 32):
        return dataclasses.replace(conf, num_stages=conf.num_stages - 1)
    if largest <= 16:
        return None
    halved = {name: min(size, largest // 2) for name, size in tiles.items()}
    return dataclasses.replace(conf, num_warps=min(conf.num_warps, 4), **halved)


def _compiles(choice: Any) -> bool:
    try:
        choice.precompile()
    except Exception as error:
        # Inductor passes on Triton's OutOfResources only as this text.
        if "No valid triton configs" not in str(error):
            raise
        return False
    return True


def until_one_fits(
    configs: list[Any],
    choices: list[Any],
    query: TensorBox,
    options: dict[str, Any],
    subgraphs: Sequence[Subgraph],
) -> Iterator[Any]:
    """Yields ``configs``, for each of which the caller appends a kernel to ``choices``.

    A lone default whose kernel does not fit is taken back, and followed by a smaller one.
    ``subgraphs`` are the mask_mod, the score_mod and, in the backward, its joint graph. The
    decoding kernel, which has no pipeline and sets its own BLOCK_M, passes none.
    """
    limit = shared_memory_limit(query.get_device())
    names = [name for name in options if subgraphs or name != "BLOCK_M"]
    is_pinned = user_chose_tiles(names, is_backward=len(subgraphs) == 3)
    if limit is None or is_pinned or len(configs) != 1:
        yield from configs
        return
    (conf,) = configs
    while True:
        yield conf
        if (
            not choices
            or _estimate(conf, options, query.get_dtype().itemsize, subgraphs) <= limit
            or (conf := _smaller(conf)) is None
            or _compiles(choices[-1])
        ):
            return
        choices.pop()
