"""Reaches FlexAttention's Hopper kernels from tests, with and without a GPU."""

import contextlib
import importlib
import itertools
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch._inductor import graph
from torch._inductor.kernel.flex import flex_attention as lowering, hopper
from torch._inductor.kernel.flex.hopper import call, config
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.utils import tensor_is_aligned
from torch.testing._internal.common_gluon import gluon_kernels


HOPPER = {"BACKEND": "HOPPER"}


def every_problem() -> Iterator[config.Problem]:
    """Each pair of head dimensions, under blocks of 64 and of 128."""
    dims, blocks = range(8, config.LARGEST_HEAD + 1, 8), (64, 128)
    for qk, v, *sizes in itertools.product(dims, dims, blocks, blocks):
        yield config.Problem(
            132, qk, v, 1.0, 2, True, False, True, *sizes, False, False, False, None
        )


@contextlib.contextmanager
def _as_on_hopper(backend: str, multiprocessors: int) -> Iterator[None]:
    sanitize = lowering._sanitize_kernel_options_for_triton
    asked = {} if backend == "AUTO" else {"BACKEND": backend}
    with (
        mock.patch.object(call, "_is_hopper", return_value=True),
        mock.patch.object(graph, "should_assume_input_aligned", tensor_is_aligned),
        mock.patch.object(call.HopperCall, "multiprocessors", multiprocessors),
        mock.patch.object(
            lowering,
            sanitize.__name__,
            lambda options: sanitize(options | asked),
        ),
    ):
        yield


@contextlib.contextmanager
def hopper_kernels(backend: str = "HOPPER") -> Iterator[list[Any]]:
    """As ``gluon_kernels``, as though each call asked for ``backend`` on an H100."""
    with gluon_kernels() as kernels, _as_on_hopper(backend, 132):
        yield kernels


def _ptx_stand_ins(gpu: Any) -> dict[str, Any]:
    import triton.language as tl

    def bits(x: Any, dtype: Any) -> Any:
        return x.to(dtype).to(tl.uint16, bitcast=True).to(tl.int32)

    def split(pair: Any) -> tuple[Any, Any]:
        return pair.to(tl.int16), (pair >> 16).to(tl.int16)

    def load_acquire(pointer: Any) -> Any:
        gpu.pause()
        return tl.load(pointer)

    return {
        "opaque": lambda x: x,
        "opaque_zero": lambda count: 0,
        "round_pair": lambda even, odd, dtype: bits(even, dtype)
        | bits(odd, dtype) << 16,
        "split_pair": split,
        "widen_pair": lambda pair, dtype: [
            half.to(dtype, bitcast=True).to(tl.float32) for half in split(pair)
        ],
        "keep_if": lambda x, condition, other: tl.where(condition != 0, x, other),
        "zero_where_zero": lambda pair, weights, dtype: (
            tl.where((weights & 0x7FFF) != 0, pair & 0xFFFF, 0)
            | tl.where((weights & 0x7FFF0000) != 0, pair & ~0xFFFF, 0)
        ),
        "wait_for_tma_writes": gpu.wait_for_tma_writes,
        "fence_before_tma": gpu.pause,
        "load_acquire": load_acquire,
    }


@contextlib.contextmanager
def emulated_hopper(seed: int = 0) -> Iterator[None]:
    """Runs every call in the Hopper kernels, on the CPU, with three multiprocessors."""
    from torch.testing._internal.common_gluon_emulator import emulated_gluon

    modules = [
        importlib.import_module(f"{hopper.__name__}.{module.name}")
        for module in pkgutil.iter_modules(hopper.__path__)
    ]
    with (
        emulated_gluon(modules, resident=3, seed=seed) as gpu,
        mock.patch.multiple(hopper.ptx, **_ptx_stand_ins(gpu)),
        _as_on_hopper("HOPPER", 3),
        # So that programs end early even in small calls.
        mock.patch.object(config, "_LIFETIME_MICROSECONDS", 20),
    ):
        yield


def run_and_count_kernels(function: Callable[[], Any]) -> tuple[Any, int]:
    """The result, and the launches of Hopper kernels: one a forward, and one a backward."""
    launches = 0
    run = CachingAutotuner.run

    def count(kernel: CachingAutotuner, *args: Any, **kwargs: Any) -> Any:
        nonlocal launches
        launches += "arg_COUNTER" in kernel.triton_meta["signature"]
        return run(kernel, *args, **kwargs)

    with mock.patch.object(CachingAutotuner, "run", count):
        return function(), launches
