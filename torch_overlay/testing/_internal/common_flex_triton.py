"""Runs FlexAttention's Triton templates on CPU tensors, in Triton's interpreter.

Inductor generates the kernels as it would for an H100. The interpreter then shows what they
compute, though not what Triton's compiler makes of them. It has no bfloat16.
"""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np  # type: ignore[import-not-found]

import torch
from torch._inductor import config
from torch._inductor.choices import InductorChoices
from torch._inductor.fx_passes import post_grad
from torch._inductor.kernel.flex import flex_attention, flex_decoding
from torch._inductor.runtime import triton_helpers
from torch.nn.attention.flex_attention import _apply_kernel_options
from torch.testing._internal.common_flex_attention import allow_cpu_gradients


def _lower_with_triton(query: Any, *args: Any) -> Any:
    # The lowering picks its templates by the first answer.
    devices = itertools.chain(
        [torch.device("cuda")], itertools.repeat(query.get_device())
    )
    with mock.patch.object(query, "get_device", side_effect=devices):
        return flex_attention.flex_attention(query, *args)


def _options_for_training(query: Any, key: Any, value: Any, *args: Any) -> Any:
    options = _apply_kernel_options(query, key, value, *args)
    if query.requires_grad or key.requires_grad or value.requires_grad:
        options["OUTPUT_LOGSUMEXP"] = (
            options["OUTPUT_LOGSUMEXP"] or torch.is_grad_enabled()
        )
    return options


@contextlib.contextmanager
def triton_templates() -> Iterator[None]:
    """Makes Inductor generate an H100's Triton kernels for CPU tensors."""
    heuristics = InductorChoices().get_config_heuristics("cuda")
    with (
        config.patch(cpu_backend="triton", fx_graph_cache=False, compile_threads=1),
        torch._functorch.config.patch(enable_autograd_cache=False),
        mock.patch.object(flex_attention, "lower_cpu", _lower_with_triton),
        allow_cpu_gradients(),
        mock.patch(
            "torch.nn.attention.flex_attention._apply_kernel_options",
            _options_for_training,
        ),
        # A torch that can train on the CPU would replace the call before it is lowered.
        mock.patch.object(
            post_grad, "decompose_cpu_flex_attention", lambda gm: None, create=True
        ),
        mock.patch.object(flex_decoding, "get_split_k", return_value=3),
        mock.patch.object(
            InductorChoices, "get_config_heuristics", return_value=heuristics
        ),
        mock.patch.object(triton_helpers, "set_driver_to_cpu"),
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        mock.patch("torch.utils._triton.triton_hash_with_backend", return_value=""),
    ):
        yield


def _numpy_libdevice() -> SimpleNamespace:
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            if len(args) == 2:
                args = tl.broadcast(*args)
            data = function(*(arg.handle.data for arg in args))
            dtype = tl.int1 if data.dtype == bool else args[0].dtype
            shape = list(args[0].shape)
            return tl.tensor(
                TensorHandle(data, dtype),
                tl.block_type(dtype, shape) if shape else dtype,
            )

        return call

    names = "ceil exp exp2 floor fmod isinf isnan log1p log2 signbit tanh trunc".split()
    return SimpleNamespace(**{name: wrap(getattr(np, name)) for name in names})


@contextlib.contextmanager
def interpreted_triton() -> Iterator[None]:
    """As ``triton_templates``, and runs the kernels."""
    # Gluon copies Triton's builtins when it is imported, so it must not meet the patched ones.
    import triton.experimental.gluon.language.nvidia.hopper  # noqa: F401
    import triton.language as tl
    from triton.language.semantic import TritonSemantic
    from triton.runtime import interpreter, JITFunction

    @functools.cache
    def rewrite(fn: Callable[..., Any]) -> Callable[..., Any]:
        return interpreter.InterpretedFunction(fn).rewrite()

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        return rewrite(function.fn)(*args, **kwargs)

    def patch_tensor(tensor: Any, scope: Any) -> None:
        # Its own __index__ takes int() of a 1-D array, which NumPy 2.4 refuses.
        stock_patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    stock_patch_tensor = interpreter._patch_lang_tensor
    with (
        triton_templates(),
        mock.patch.object(interpreter, "_patch_lang_tensor", patch_tensor),
        mock.patch.dict(os.environ, TRITON_INTERPRET="1"),
        mock.patch.object(triton_helpers, "libdevice", _numpy_libdevice()),
        # Triton's library was imported for compiling, and a stock call would patch it for good.
        mock.patch.object(JITFunction, "__call__", call),
        mock.patch.object(interpreter.InterpretedFunction, "__call__", call),
        # Its overflow checks are slow, and only report in debug mode.
        mock.patch.object(
            TritonSemantic, "binary_op_sanitize_overflow_impl", lambda *_: None
        ),
        contextlib.ExitStack() as stack,
        np.errstate(all="ignore"),
    ):
        stack.callback(interpreter._patch_lang(tl.zeros.fn).restore)
        yield


def kernels_of(device: str) -> contextlib.AbstractContextManager[None]:
    """Triton's kernels on any device: compiled on a GPU, and interpreted on the CPU."""
    if torch.device(device).type == "cpu":
        return interpreted_triton()
    return contextlib.nullcontext()
