"""Keeps the arithmetic of a compiled score_mod or mask_mod out of float8."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch._ops import OpOverload
from torch.fx.experimental.proxy_tensor import get_proxy_mode, ProxyTorchDispatchMode
from torch.utils._python_dispatch import TorchDispatchMode


aten = torch.ops.aten

_KEEP_FLOAT8 = (
    aten.clone.default,
    # These round their number to float8, so that `x == 0.3` can hold.
    *(op.Scalar for op in (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)),
)
_POINTWISE_WITHOUT_TAG = (
    aten._prelu_kernel,
    aten.floor_divide,
    aten.hardswish,
    aten.leaky_relu,
    aten.log_sigmoid_forward,
    aten.mse_loss,
    aten.rsub,
    aten.smooth_l1_loss,
)


def _is_float8(dtype: torch.dtype | None) -> bool:
    return dtype is not None and dtype.is_floating_point and dtype.itemsize == 1


def _holds_float8(x: object) -> bool:
    return isinstance(x, torch.Tensor) and _is_float8(x.dtype)


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if _is_float8(dtype) else dtype


def _computes(func: OpOverload, args: Sequence[Any]) -> bool:
    if func is aten.where.self:
        return args[1].dtype != args[2].dtype
    if torch.Tag.pointwise in func.tags:
        return func not in _KEEP_FLOAT8
    return func.overloadpacket in _POINTWISE_WITHOUT_TAG


def _stays_float8(func: OpOverload, args: Sequence[Any]) -> bool:
    """Its result loses nothing in float8, whose bits a mod may go on to read."""
    if func is aten.masked_fill.Scalar:
        return isinstance(args[2], (int, float)) and args[2] == 0
    return func in (aten.abs.default, aten.neg.default)


class _WidenFloat8(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or else Dynamo would skip the branches of a ``torch.cond``."""
        return True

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
        if not _computes(func, args):
            return func(*args, **kwargs)
        written = args[:1] if func._schema.is_mutable else ()
        read = (x.float() if _holds_float8(x) else x for x in args[len(written) :])
        out = func(*written, *read, **kwargs)
        return out.to(args[0].dtype) if _stays_float8(func, args) else out


@contextmanager
def widen_float8(tracing: ProxyTorchDispatchMode | None = None) -> Iterator[None]:
    """Or else type promotion would round whatever meets a float8 value to float8.

    It must happen while a mod is traced, since decompositions and autograd turn the
    promoted type into casts. Eager calls and pre-dispatch graphs keep eager's types.
    """
    tracing = tracing or get_proxy_mode()
    with _WidenFloat8() if tracing and not tracing.pre_dispatch else nullcontext():
        yield


def refuse_e8m0_casts(graph: torch.fx.Graph) -> None:
    """Triton lacks the type, and would convert its bits as an integer."""
    cast = torch.ops.prims.convert_element_type.default
    for node in graph.find_nodes(op="call_function", target=cast):
        source = node.all_input_nodes[0].meta.get("val")
        if torch.float8_e8m0fnu in (getattr(source, "dtype", None), node.args[1]):
            raise NotImplementedError(
                "Compiled flex_attention cannot convert float8_e8m0fnu in a score_mod "
                "or mask_mod. Call .float() on the tensor outside of the mod."
            )
