"""Runs a function on several real ranks: gloo on the CPU, NCCL on however many GPUs there are."""

import multiprocessing
import os
import tempfile
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


_TIMEOUT = timedelta(minutes=5)
# Importing these takes longer than most tests. None of them initializes CUDA.
_PRELOADED = ["torch", "torch._dynamo", "torch.distributed.tensor"]
# These would initialize it, and forked ranks could then not even ask for its state.
_PRELOADED_WITHOUT_CUDA = [
    "torch._inductor.compile_fx",
    "torch.testing._internal.common_device_type",
]


def _rank_main(
    rank: int,
    world_size: int,
    device_type: str,
    store: str,
    function: Callable[..., None],
    args: tuple[Any, ...],
) -> None:
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if device_type == "cuda":
        if torch.cuda.device_count() < world_size:
            # NCCL lets two ranks use one GPU only if it takes them for separate hosts.
            os.environ.update(
                NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1"
            )
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group(
        "nccl" if device_type == "cuda" else "gloo",
        init_method=store,
        rank=rank,
        world_size=world_size,
        timeout=_TIMEOUT,
    )
    torch.manual_seed(0)
    function(device_type, *args)
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def run_on_ranks(
    world_size: int, device: str, function: Callable[..., None], *args: Any
) -> None:
    """Calls the module-level ``function(device_type, *args)`` on every rank.

    Each rank starts with the default process group and the same seed. If one raises, the
    others are stopped and its traceback is raised here.
    """
    device_type = torch.device(device).type
    extra = [] if torch.cuda.is_available() else _PRELOADED_WITHOUT_CUDA
    multiprocessing.set_forkserver_preload(_PRELOADED + extra)
    with tempfile.TemporaryDirectory() as folder:
        mp.start_processes(
            _rank_main,
            (world_size, device_type, f"file://{folder}/store", function, args),
            nprocs=world_size,
            start_method="forkserver" if device_type == "cpu" else "spawn",
        )
