"""Lets torch.export record each of DTensor's autograd functions as one graph node."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch._library.fake_class_registry import FakeScriptObject
from torch.distributed.tensor._dtensor_spec import DTensorSpec


_GRAPH_VALUES = (torch.Tensor, torch.SymInt, FakeScriptObject)


@dataclass(frozen=True)
class _Constant:
    value: Any

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Constant":
        # Export copies its graphs, and the copies must run on the caller's mesh.
        return self


pytree.register_constant(_Constant)


def _replay(function: _Constant, size_args: _Constant, args: list[Any]) -> Any:
    args = pytree.tree_map_only(
        _Constant, lambda c: c.value, args, is_leaf=lambda x: isinstance(x, _Constant)
    )
    for index in size_args.value:
        args[index] = torch.Size(args[index])
    return function.value.apply(*args)


def _record(tracer: Any, function: type, args: tuple[Any, ...], result: Any) -> None:
    from torch._export.wrappers import _emit_flat_apply_call

    # A torch.Size is taken apart, because its elements may be symbolic.
    size_args = tuple(i for i, arg in enumerate(args) if isinstance(arg, torch.Size))
    graph_args = pytree.tree_map(
        lambda x: x if isinstance(x, _GRAPH_VALUES) else _Constant(x),
        [tuple(arg) if i in size_args else arg for i, arg in enumerate(args)],
    )
    _emit_flat_apply_call(
        tracer=tracer,
        spec_name=f"dtensor_{function.__name__.strip('_').lower()}",
        const_target_for_apply=_replay,
        graphable_args=((_Constant(function), _Constant(size_args), graph_args), {}),
        track_value=result,
        call_spec_cache_key="dtensor_function",
    )


@dataclass
class _TracedCall:
    function: type
    args: tuple[Any, ...]
    result: torch.Tensor
    node: torch.fx.Node

    def replace_with_node(self, tracer: Any) -> None:
        with tracer.graph.inserting_before(self.node.next):
            _record(tracer, self.function, self.args, self.result)
        self.node.replace_all_uses_with(tracer.unwrap_proxy(self.result).node)


def _export_tracer() -> Any:
    mode = torch._ops._get_dispatch_mode_pre_dispatch(
        torch._C._TorchDispatchModeKey.PROXY
    )
    # Whoever registers the spec as a pytree asks for the traced constructor.
    if mode is None or DTensorSpec in pytree.SUPPORTED_NODES:
        return None
    return mode.tracer


class _ExportableFunction(torch.autograd.Function):
    """An autograd function that an exported program calls, and so can differentiate."""

    # Export can trace into a function that builds no DTensor, and can then save the program
    # as it is. So calls of such a function become nodes only once their graph has another.
    builds_dtensor = True

    @classmethod
    def apply(cls, *args: Any) -> Any:
        tracer = _export_tracer() if torch.compiler.is_exporting() else None
        if tracer is None:
            return super().apply(*args)

        # None once the graph has a node.
        traced_calls = vars(tracer).setdefault("_dtensor_traced_calls", [])
        if traced_calls is not None and not cls.builds_dtensor:
            result = super().apply(*args)
            proxy = tracer.unwrap_proxy(result)
            if isinstance(proxy, torch.fx.Proxy):
                traced_calls.append(_TracedCall(cls, args, result, proxy.node))
            return result
        for call in traced_calls or ():
            call.replace_with_node(tracer)
        tracer._dtensor_traced_calls = None

        from torch.fx.experimental.proxy_tensor import (
            _temp_remove_pre_dispatch_torch_function_mode,
            disable_proxy_modes_tracing,
        )

        with (
            _temp_remove_pre_dispatch_torch_function_mode(),
            disable_proxy_modes_tracing(),
        ):
            result = super().apply(*args)
        _record(tracer, cls, args, result)
        return result
