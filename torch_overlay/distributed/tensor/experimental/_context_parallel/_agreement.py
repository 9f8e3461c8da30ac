"""Checks that all ranks are about to make the same plan."""

import ctypes
import zlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._python_dispatch import is_traceable_wrapper_subclass


def _checksum(value: Any) -> int:
    if is_traceable_wrapper_subclass(
        value
    ):  # such as a DTensor, whose shards do differ
        value = value.shape
    if isinstance(value, Tensor):
        data = value.detach().to(
            "cpu", copy=True, memory_format=torch.contiguous_format
        )
        return zlib.crc32((ctypes.c_char * data.nbytes).from_address(data.data_ptr()))
    return zlib.crc32(repr(value).encode())


def check_agreement(mesh: DeviceMesh, topics: dict[str, Sequence[Any]]) -> None:
    """Raises on every rank if any holds other values for a topic. Takes one all-reduce."""
    sums = [_checksum([_checksum(x) for x in values]) for values in topics.values()]
    bounds = torch.tensor([sums, [-x for x in sums]], device=mesh.device_type)
    dist.all_reduce(bounds, dist.ReduceOp.MAX, group=mesh.get_group())
    differing = [
        topic for topic, high, low in zip(topics, *bounds.tolist()) if high != -low
    ]
    if differing:
        raise ValueError(
            f"The ranks gave ContextParallelPlan different {' and '.join(differing)}. Pass "
            "the same mask of the whole sequence, and the same options, on every rank of the mesh."
        )
