"""Keeps the arithmetic of a compiled score_mod or mask_mod out of float8."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch.fx.experimental.proxy_tensor import get_proxy_mode, ProxyTorchDispatchMode
from torch.utils._python_dispatch import TorchDispatchMode


aten = torch.ops.aten

_KEEP_FLOAT8 = (
    aten.clone.default,
    # These round their number to float8, so that `x == 0.3` can hold.
    *(op.Scalar for op in (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)),
)


def _is_float8(dtype: torch.dtype | None) -> bool:
    return dtype is not None and dtype.is_floating_point and dtype.itemsize == 1


def _holds_float8(x: object) -> bool:
    return isinstance(x, torch.Tensor) and _is_float8(x.dtype)


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if _is_float8(dtype) else dtype


class _WidenFloat8(TorchDispatchMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        # Export recorded this dtype before anything was widened.
        if func is aten._assert_tensor_metadata.default:
            if _is_float8(kwargs.get("dtype")):
                return None
        operands = pytree.arg_tree_leaves(*args, **kwargs)
        if func.namespace != "aten" or not any(map(_holds_float8, operands)):
            return func(*args, **kwargs)
        # Autograd has done this already, except in inference mode.
        if torch._C._dispatch_has_kernel(func.name()) and func._can_decompose():
            with self:
                return func.decompose(*args, **kwargs)
        only_selects = func is aten.where.self and args[1].dtype == args[2].dtype
        if torch.Tag.pointwise not in func.tags or func in _KEEP_FLOAT8 or only_selects:
            return func(*args, **kwargs)
        written = args[:1] if func._schema.is_mutable else ()
        read = (x.float() if _holds_float8(x) else x for x in args[len(written) :])
        return func(*written, *read, **kwargs)


@contextmanager
def widen_float8(tracing: ProxyTorchDispatchMode | None = None) -> Iterator[None]:
    """Or else type promotion would round whatever meets a float8 value to float8.

    It must happen while a mod is traced, since decompositions and autograd turn the
    promoted type into casts. Eager calls and pre-dispatch graphs keep eager's types.
    """
    tracing = tracing or get_proxy_mode()
    with _WidenFloat8() if tracing and not tracing.pre_dispatch else nullcontext():
        yield
