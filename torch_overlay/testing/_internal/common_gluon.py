"""Compiles Inductor's Gluon kernels for an H100, with no GPU."""

import contextlib
import re
import subprocess
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime import triton_helpers
from torch.testing._internal.common_flex_triton import triton_templates


H100_SHARED_MEMORY = 227 * 1024


class Binary(NamedTuple):
    ptx: str
    shared_bytes: int
    spilled_bytes: int
    # The assembler gave up on overlapping the products with other work.
    is_serialized: bool


@contextlib.contextmanager
def gluon_kernels(marked_by: str = "@gluon.jit") -> Iterator[list[Any]]:
    """Collects the kernels with that text that Inductor generates for CPU tensors. None runs."""
    kernels = []

    def load(_: Any, name: str, source: str, **kwargs: Any) -> mock.Mock:
        if marked_by in source:
            kernels.append(getattr(PyCodeCache.load(source), name))
        return mock.Mock()

    with triton_templates(), mock.patch.object(AsyncCompile, "triton", load):
        yield kernels


def compile_for_h100(kernel: Any) -> Binary:
    return compile_for(kernel, 90)


def compile_for(kernel: Any, capability: int) -> Binary:
    from triton.backends.nvidia.compiler import get_ptxas

    kernel.device_props = kernel.device_props._replace(
        type="cuda", cc=capability, warp_size=32
    )
    with mock.patch.object(triton_helpers, "set_driver_to_gpu"):
        binary = kernel._precompile_config(kernel.configs[0]).kernel
    ptx = binary.asm["ptx"]
    with tempfile.TemporaryDirectory() as folder:
        target = re.findall(r"\.target (\w+)", ptx)[0]
        command = [get_ptxas(90).path, "-v", f"-arch={target}", "-o", "out", "in.ptx"]
        with open(f"{folder}/in.ptx", "w") as file:
            file.write(ptx)
        log = subprocess.check_output(
            command, cwd=folder, stderr=subprocess.STDOUT, text=True
        )
    spilled = sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
    return Binary(ptx, binary.metadata.shared, spilled, "serialized" in log)
