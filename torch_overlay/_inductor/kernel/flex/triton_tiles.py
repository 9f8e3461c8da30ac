"""Chooses the default tiles of FlexAttention's Triton templates.

The generic defaults know only the query's head dimension. They give way to tiles that are tuned
for both head dimensions, if those are known to fit. The result shrinks to divide the mask's
blocks, and then until it fits shared memory beside the tables that the mods read.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.ir import Subgraph, TensorBox
from torch._inductor.runtime.runtime_utils import next_power_of_2
from torch._inductor.virtualized import V

from .tile_memory import (
    BackwardTiles,
    estimate_bytes,
    ForwardTiles,
    needed_bytes,
    scatters_gradients,
    shared_memory_limit,
)


_TILE_OPTIONS = ("BLOCK_", "num_stages", "num_warps", "USE_TMA")
_SMALLEST_TILE = 16  # of tl.dot
# Shorter sequences need small tiles to keep every multiprocessor busy.
_MIN_LENGTH = 1024

# For Hopper and 16-bit inputs, by the head dimensions of the query and the value.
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


def _user_chose_tiles(options: dict[str, Any], subgraphs: Sequence[Subgraph]) -> bool:
    other_pass = "fwd_" if len(subgraphs) == 3 else "bwd_"
    return any(
        word in name and not name.startswith(other_pass)
        for name in options
        if subgraphs or name != "BLOCK_M"
        for word in _TILE_OPTIONS
    )


def _with_tuned(
    configs: list[Any],
    qkv: Sequence[TensorBox],
    block_size: tuple[int, int],
    subgraphs: Sequence[Subgraph],
    limit: int,
) -> list[Any]:
    """Replaces the default; under max-autotune, adds a candidate."""
    is_backward = len(subgraphs) == 3
    table: Any = _BACKWARD if is_backward else _FORWARD
    head_dims = tuple(V.graph.sizevars.guard_int(x.get_size()[-1]) for x in qkv[::2])
    tiles = table.get(head_dims)
    # Scattering a capture's gradient takes an unknown amount of shared memory.
    if tiles is None or (is_backward and scatters_gradients(subgraphs[-1])):
        return configs
    for loop in tiles.loops(*(2 * next_power_of_2(dim) for dim in head_dims)):
        fits_blocks = block_size[0] % loop.q_rows == block_size[1] % loop.kv_rows == 0
        if needed_bytes(loop, tiles.num_stages, subgraphs) > limit or not fits_blocks:
            return configs

    tuned = dataclasses.replace(configs[-1], **tiles._asdict())
    if not config.max_autotune:
        return [tuned]
    return configs if tuned in configs else [*configs, tuned]


def _tiles(conf: Any) -> dict[str, int]:
    return {k: size for k, size in vars(conf).items() if k.startswith("block_")}


def _dividing(configs: list[Any], block_size: tuple[int, int]) -> list[Any]:
    """If no config's tiles divide the mask's blocks, shrinks those of the last, the default."""

    def shrink(conf: Any) -> Any:
        tiles = {
            name: math.gcd(size, block_size[0 if "_m" in name else 1])
            for name, size in _tiles(conf).items()
        }
        if "block_m1" in tiles:
            # Each backward loop steps by a divisor of the rows that it holds.
            tiles["block_m1"] = min(tiles["block_m1"], tiles["block_n1"])
            tiles["block_n2"] = min(tiles["block_n2"], tiles["block_m2"])
        return dataclasses.replace(conf, **tiles)

    if not configs or any(shrink(conf) == conf for conf in configs):
        return configs
    conf = shrink(configs[-1])
    if min(_tiles(conf).values()) < _SMALLEST_TILE:
        return configs  # The caller explains.
    return [dataclasses.replace(conf, num_warps=min(conf.num_warps, 4))]


def _smaller(conf: Any) -> Any | None:
    """Gives up what costs least: a deep pipeline, large tiles, and only then the rest."""
    tiles = _tiles(conf)
    largest = max(tiles.values())
    if conf.num_stages > 2 or (conf.num_stages == 2 and largest <= 32):
        return dataclasses.replace(conf, num_stages=conf.num_stages - 1)
    if largest <= _SMALLEST_TILE:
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


def choose_tiles(
    configs: list[Any],
    choices: list[Any],
    qkv: Sequence[TensorBox],
    block_size: tuple[int, int],
    options: dict[str, Any],
    subgraphs: Sequence[Subgraph],
) -> tuple[list[Any], Iterator[Any]]:
    """The configs, and the attempts, for each of which the caller appends a kernel to ``choices``.

    A lone default that an estimate cannot clear is compiled. If it does not fit, its kernel is
    taken back, and a smaller one is attempted. ``subgraphs`` are the mask_mod, the score_mod
    and, in the backward, its joint graph. The decoding kernel, which has no pipeline and sets
    its own BLOCK_M, passes none.
    """
    limit = shared_memory_limit(qkv[0].get_device())
    # A user's options were chosen to go with the generic defaults.
    if limit is None or _user_chose_tiles(options, subgraphs):
        configs = _dividing(configs, block_size)
        return configs, iter(configs)
    if subgraphs and _is_tuned_case(*qkv):
        configs = _with_tuned(configs, qkv, block_size, subgraphs, limit)
    configs = _dividing(configs, block_size)
    itemsize = qkv[0].get_dtype().itemsize

    def until_one_fits(conf: Any) -> Iterator[Any]:
        while True:
            yield conf
            if (
                not choices
                or estimate_bytes(conf, options, itemsize, subgraphs) <= limit
                or (conf := _smaller(conf)) is None
                or _compiles(choices[-1])
            ):
                return
            choices.pop()

    return configs, until_one_fits(*configs) if len(configs) == 1 else iter(configs)
