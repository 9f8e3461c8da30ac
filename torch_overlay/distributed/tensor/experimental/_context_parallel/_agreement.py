"""Checks that all ranks are about to make the same plan."""

import contextlib
import ctypes
import itertools
import zlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._python_dispatch import is_traceable_wrapper_subclass


_TOPICS = ("mask shapes", "block lists", "mask_mods", "options")


def _checksum(value: Any) -> int:
    # The shards of a DTensor do differ.
    if is_traceable_wrapper_subclass(value):
        value = value.shape
    if isinstance(value, Tensor):
        data = value.detach().to(
            "cpu", copy=True, memory_format=torch.contiguous_format
        )
        return zlib.crc32((ctypes.c_char * data.nbytes).from_address(data.data_ptr()))
    return zlib.crc32(repr(value).encode())


def _differing(mesh: DeviceMesh, sums: list[int]) -> list[bool]:
    bounds = torch.tensor([sums, [-x for x in sums]], device=mesh.device_type)
    for group in mesh.get_all_groups():
        dist.all_reduce(bounds, dist.ReduceOp.MAX, group=group)
    return [high != -low for high, low in zip(*bounds.tolist())]


@contextlib.contextmanager
def agreement(mesh: DeviceMesh) -> Iterator[dict[str, list[Any]]]:
    """Raises on every rank if the body raises on any, or if their values for a topic differ.

    The body enters each topic's values in the dictionary. This takes an all-reduce
    for each dimension of the mesh.
    """
    values: dict[str, list[Any]] = {}
    try:
        yield values
        sums = [_checksum([_checksum(x) for x in values[topic]]) for topic in _TOPICS]
    except Exception:
        _differing(mesh, [1] + [0] * len(_TOPICS))  # The others are waiting for it.
        raise
    another_failed, *differs = _differing(mesh, [0, *sums])
    if another_failed:
        raise ValueError(
            "ContextParallelPlan refused the mask of another rank. See that rank's error."
        )
    if any(differs):
        topics = " and ".join(itertools.compress(_TOPICS, differs))
        raise ValueError(
            f"The ranks gave ContextParallelPlan different {topics}. Pass the same mask "
            "of the whole sequence, and the same options, on every rank of the mesh."
        )
