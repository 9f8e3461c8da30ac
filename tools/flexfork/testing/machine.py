"""How many test processes this machine has room for."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from flexfork.errors import FlexforkError


# For a process, its compiler and its ranks, on the host and on the GPU.
_BYTES_A_WORKER = 3 * 2**30
_GPU_BYTES_A_WORKER = 4 * 2**30
_CGROUP = Path("/sys/fs/cgroup")
_PROBE = """
import importlib.util, json, torch
triton = importlib.import_module("triton").__version__ if importlib.util.find_spec("triton") else "none"
print("\\ngpu", json.dumps([torch.cuda.get_device_name(0), torch.cuda.mem_get_info(0)[0], triton]))
"""


@dataclass(frozen=True)
class Gpu:
    name: str
    free_bytes: int
    triton: str


def find_gpu(env: Mapping[str, str], device: str | None) -> Gpu | None:
    """The GPU that tests of this device will share."""
    # The probe imports torch, so it is saved where there is plainly no GPU.
    if device == "cpu" or (device is None and not shutil.which("nvidia-smi")):
        return None
    done = subprocess.run(
        [sys.executable, "-P", "-c", _PROBE],
        env=env,
        capture_output=True,
        errors="replace",
    )
    if answer := re.search(r"^gpu (\[.*)", done.stdout, re.MULTILINE):
        return Gpu(*json.loads(answer[1]))
    if device == "cuda":
        reason = (done.stderr.strip().splitlines() or [f"status {done.returncode}"])[-1]
        raise FlexforkError(
            f"--device cuda needs a GPU, and torch finds none ({reason}). Leave it out."
        )
    return None


def _container_limit(name: str) -> list[int]:
    path = _CGROUP / name
    words = path.read_text().split() if path.exists() else ["max"]
    return [] if words[0] == "max" else list(map(int, words))


def worker_limit(gpu: Gpu | None) -> int:
    limits = [len(os.sched_getaffinity(0))]
    if quota := _container_limit("cpu.max"):
        limits.append(quota[0] // quota[1])
    free = re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())
    for size in [int(kib) * 1024 for kib in free] + _container_limit("memory.max"):
        limits.append(size // _BYTES_A_WORKER)
    if gpu:
        limits.append(gpu.free_bytes // _GPU_BYTES_A_WORKER)
    return max(1, min(limits))
