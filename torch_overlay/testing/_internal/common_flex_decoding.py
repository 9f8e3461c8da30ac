"""Reaches FlexAttention's balanced decoding kernels from tests, with and without a GPU."""

import contextlib
from collections.abc import Iterator
from unittest import mock

import torch
from torch._inductor import graph

# Device code that is first imported in Triton's interpreter could not be compiled afterwards.
from torch._inductor.kernel.flex.decoding import attend, lowering, merge  # noqa: F401
from torch._inductor.utils import tensor_is_aligned
from torch.testing._internal.common_flex_triton import kernels_of


@contextlib.contextmanager
def as_on_gpu(multiprocessors: int, shared_bytes: int) -> Iterator[None]:
    gpu = lowering.Gpu(multiprocessors, shared_bytes)
    with (
        mock.patch.object(lowering, "gpu_of", return_value=gpu),
        mock.patch.object(graph, "should_assume_input_aligned", tensor_is_aligned),
    ):
        yield


@contextlib.contextmanager
def decoding_kernels_of(device: str, multiprocessors: int = 3) -> Iterator[None]:
    """Compiled on a GPU, and interpreted on the CPU. Each call must take them."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(kernels_of(device))
        if torch.device(device).type == "cpu":
            stack.enter_context(as_on_gpu(multiprocessors, 227 * 1024))
        stack.enter_context(
            mock.patch(
                "torch._inductor.kernel.flex.flex_attention._use_flex_decoding",
                side_effect=AssertionError("the call took another kernel"),
            )
        )
        yield
