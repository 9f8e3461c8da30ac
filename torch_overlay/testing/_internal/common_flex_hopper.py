"""Reaches FlexAttention's Hopper kernels from tests, with and without a GPU."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._inductor.kernel.flex import flex_attention as lowering, hopper_common
from torch._inductor.utils import run_and_get_code
from torch.testing._internal.common_gluon import gluon_kernels


HOPPER = {"BACKEND": "HOPPER"}


@contextlib.contextmanager
def hopper_kernels() -> Iterator[list[Any]]:
    """As ``gluon_kernels``, as though each call asked for the backend on an H100."""
    sanitize = lowering._sanitize_kernel_options_for_triton
    with (
        gluon_kernels() as kernels,
        mock.patch.object(hopper_common, "_is_hopper", return_value=True),
        mock.patch.object(
            lowering, sanitize.__name__, lambda options: sanitize(options | HOPPER)
        ),
    ):
        yield kernels


def run_and_count_kernels(function: Callable[[], Any]) -> tuple[Any, int]:
    """The result, and the number of Gluon kernels that were compiled for it."""
    with torch._functorch.config.patch(enable_autograd_cache=False):
        result, sources = run_and_get_code(function)
    return result, sum(source.count("gl.warp_specialize(") for source in sources)
