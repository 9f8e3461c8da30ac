"""Replaces a module's parameters by shards, and gathers each when the forward reads it."""

import functools
import threading
from typing import Any, Literal, TypeVar

import torch
import torch.nn as nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.simple_fsdp._layout import distribute, gather, Layout
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary


_ModuleT = TypeVar("_ModuleT", bound=nn.Module)

_MESH_DIMS = {"replicate": 1, "fully_shard": 1, "hybrid_shard": 2}
# What checkpoint_wrapper and torch.compile add to a parameter's name.
_WRAPPER_NAMES = ("_checkpoint_wrapped_module", "_orig_mod")
# What each original parameter became, so that ties hold across calls.
_replacements = WeakIdKeyDictionary()


class _Calls(threading.local):
    depth = 0


_calls = _Calls()


def _is_computing() -> bool:
    """Elsewhere a parameter is its shards, so that initializing it has an effect."""
    return (
        torch.compiler.is_dynamo_compiling()
        or _calls.depth > 0
        or torch._C._current_graph_task_id() != -1  # A checkpoint is recomputing.
    )


def _gathered_on_use(name: str) -> property:
    def get(module: nn.Module) -> torch.Tensor:
        param = module._parameters[name]
        if not _is_computing():
            return param
        return gather(
            param,
            module._data_parallel_layouts[name],
            module._data_parallel_names[name],
        )

    return property(get)


@functools.cache
def _data_parallel_class(base: type, names: tuple[str, ...]) -> type:
    def __call__(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return base.__call__(module, *args, **kwargs)
        _calls.depth += 1
        try:
            return base.__call__(module, *args, **kwargs)
        finally:
            _calls.depth -= 1

    members = {name: _gathered_on_use(name) for name in names}
    return type(
        f"DataParallel{base.__name__}", (base,), {"__call__": __call__, **members}
    )


def _check_arguments(
    module: nn.Module, mesh: DeviceMesh, mode: str, divide_factor: float | None
) -> None:
    if mode not in _MESH_DIMS:
        raise ValueError(f"mode must be one of {list(_MESH_DIMS)}, but got {mode!r}.")
    if mesh.ndim != _MESH_DIMS[mode]:
        raise ValueError(
            f"mode={mode!r} needs a {_MESH_DIMS[mode]}-D mesh, but got {mesh}. Pass only "
            "the data-parallel dims, as in mesh['dp'] or mesh['replicate', 'shard']."
        )
    if divide_factor is not None and not divide_factor > 0:
        raise ValueError(f"gradient_divide_factor must be positive: {divide_factor}")
    for prefix, owner in module.named_modules():
        for name, param in owner.named_parameters(prefix, recurse=False):
            if not isinstance(param, DTensor) or _is_managed(owner, name):
                continue
            names, own_names = mesh.mesh_dim_names, param.device_mesh.mesh_dim_names
            if not names or not own_names or set(names) & set(own_names):
                raise ValueError(
                    f"{name} is a DTensor on {param.device_mesh}, which cannot be "
                    f"combined with {mesh}. Slice both from one mesh with named dims, "
                    "and give data parallelism the dims that the parameter does not use."
                )


def _is_managed(owner: nn.Module, name: str) -> bool:
    return name.rpartition(".")[2] in getattr(owner, "_data_parallel_layouts", ())


def data_parallel(
    module: _ModuleT,
    mesh: DeviceMesh,
    mode: Literal["replicate", "fully_shard", "hybrid_shard"] = "fully_shard",
    *,
    param_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
    gradient_divide_factor: float | None = None,
) -> _ModuleT:
    """Makes ``module`` data-parallel in place, in a way that graphs can capture.

    Parameters become DTensors. While the module runs, reading one all-gathers it, and
    its gradient is reduce-scattered. Apply tensor and expert parallelism first.
    Parameters that an earlier call has taken stay as they are: call this on the
    submodules that need a mesh of their own, and on the whole model last.

    Args:
        module: its parameters must have the same values on all ranks of a shard group.
        mesh: the data-parallel ranks; for ``"hybrid_shard"``, (replicate, shard).
        mode: whether to replicate parameters, to shard their dim 0, or both.
        param_dtype: the dtype of the gathered parameters. Inputs are not cast.
        reduce_dtype: the dtype in which gradients are summed; the shards' by default.
        gradient_divide_factor: divides the summed gradients; ``mesh.size()`` by default.
            Experts receive tokens from all data-parallel ranks, so pass the number of
            those for them.
    """
    _check_arguments(module, mesh, mode, gradient_divide_factor)
    divide_factor = gradient_divide_factor or mesh.size()

    def replacement(param: nn.Parameter) -> tuple[nn.Parameter, Layout]:
        if param not in _replacements:
            shards, layout = distribute(
                param,
                mesh,
                mode != "replicate",
                param_dtype,
                reduce_dtype,
                divide_factor,
            )
            _replacements[param] = nn.Parameter(shards, param.requires_grad), layout
        return _replacements[param]

    for prefix, owner in module.named_modules():
        names = tuple(name for name, p in owner._parameters.items() if p is not None)
        if not names and owner is not module:
            continue
        layouts = owner.__dict__.get("_data_parallel_layouts")
        added = tuple(name for name in names if name not in (layouts or ()))
        if added or layouts is None:
            owner.__class__ = _data_parallel_class(owner.__class__, added)
            owner._data_parallel_layouts = dict(layouts or {})
        for name in added:
            owner._parameters[name], owner._data_parallel_layouts[name] = replacement(
                owner._parameters[name]
            )
        path = [part for part in prefix.split(".") if part not in ("", *_WRAPPER_NAMES)]
        owner._data_parallel_names = {name: ".".join([*path, name]) for name in names}
    return module
