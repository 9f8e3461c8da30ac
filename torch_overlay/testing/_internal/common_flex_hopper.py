"""Reaches FlexAttention's Hopper kernels from tests, with and without a GPU."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch._inductor import graph
from torch._inductor.kernel.flex import flex_attention as lowering, hopper_common
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.utils import tensor_is_aligned
from torch.testing._internal.common_gluon import gluon_kernels


HOPPER = {"BACKEND": "HOPPER"}


@contextlib.contextmanager
def hopper_kernels(backend: str = "HOPPER") -> Iterator[list[Any]]:
    """As ``gluon_kernels``, as though each call asked for ``backend`` on an H100."""
    sanitize = lowering._sanitize_kernel_options_for_triton
    with (
        gluon_kernels() as kernels,
        mock.patch.object(hopper_common, "_is_hopper", return_value=True),
        mock.patch.object(graph, "should_assume_input_aligned", tensor_is_aligned),
        mock.patch.object(hopper_common.HopperCall, "multiprocessors", 132),
        mock.patch.object(
            lowering,
            sanitize.__name__,
            lambda options: sanitize(options | {"BACKEND": backend}),
        ),
    ):
        yield kernels


def run_and_count_kernels(function: Callable[[], Any]) -> tuple[Any, int]:
    """The result, and the launches of Hopper kernels: one a forward, and one a backward."""
    launches = 0
    run = CachingAutotuner.run

    def count(kernel: CachingAutotuner, *args: Any, **kwargs: Any) -> Any:
        nonlocal launches
        launches += {"arg_LSE", "arg_COUNTER"} <= set(kernel.triton_meta["signature"])
        return run(kernel, *args, **kwargs)

    with mock.patch.object(CachingAutotuner, "run", count):
        return function(), launches
