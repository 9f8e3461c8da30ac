"""How one parameter is spread over the data-parallel ranks, and gathered from them."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.fx.traceback as fx_traceback
from torch import Tensor
from torch._prims_common import make_contiguous_strides_for
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard


@dataclass(frozen=True)
class Layout:
    """Shards split dim 0 of what tensor or expert parallelism left on this rank."""

    shard_group: str | None
    shard_count: int
    replica_groups: tuple[str, ...]
    rows: int  # Of the gathered tensor.
    param_dtype: torch.dtype | None
    reduce_dtype: torch.dtype | None
    divide_factor: float
    model_mesh: DeviceMesh | None  # Of tensor or expert parallelism.
    model_placements: tuple[Placement, ...]

    @property
    def padded_shard_rows(self) -> int:
        return -(-self.rows // self.shard_count)

    @property
    def padding(self) -> int:
        return self.padded_shard_rows * self.shard_count - self.rows


def distribute(
    param: Tensor,
    mesh: DeviceMesh,
    sharded: bool,
    param_dtype: torch.dtype | None,
    reduce_dtype: torch.dtype | None,
    divide_factor: float,
) -> tuple[DTensor, Layout]:
    """Shards over the last dim of ``mesh`` if ``sharded``, and replicates over the rest."""
    local = param.detach()
    full_mesh, model_mesh, model_placements, model_splits = mesh, None, (), 1
    if isinstance(local, DTensor):
        model_mesh, model_placements = local.device_mesh, local.placements
        full_mesh = DeviceMesh._concatenate([mesh, model_mesh])
        model_splits = local._spec.num_shards_map[0] if local.dim() else 1
        local = local.to_local()
    rows = local.size(0) if local.dim() else 1

    placements: list[Placement] = [Replicate()] * mesh.ndim
    groups = [mesh.get_group(dim) for dim in range(mesh.ndim)]
    shard_group, shard_count = None, 1
    if sharded and local.dim() > 0:
        placements[-1] = (
            _StridedShard(0, split_factor=model_splits)
            if model_splits > 1
            else Shard(0)
        )
        shard_group, shard_count = groups.pop().group_name, mesh.size(mesh.ndim - 1)
        size = -(-rows // shard_count)
        first = size * mesh.get_local_rank(mesh.ndim - 1)
        local = local[first : first + size]
    if not local.is_meta:
        local = local.to(mesh.device_type)
    local = local.clone(memory_format=torch.contiguous_format)
    groups = [group for group in groups if group.size() > 1]
    if not local.is_meta:
        for group in groups:  # Replicas that start apart would never meet.
            dist.broadcast(local, group=group, group_src=0)

    layout = Layout(
        shard_group=shard_group if shard_count > 1 else None,
        shard_count=shard_count,
        replica_groups=tuple(group.group_name for group in groups),
        rows=rows,
        param_dtype=param_dtype if param.is_floating_point() else None,
        reduce_dtype=reduce_dtype if param.is_floating_point() else None,
        divide_factor=divide_factor,
        model_mesh=model_mesh,
        model_placements=model_placements,
    )
    shards = _from_local(
        local, full_mesh, (*placements, *model_placements), param.shape
    )
    return shards, layout


def gather(param: DTensor, layout: Layout, name: str) -> Tensor:
    """The parameter as it was before ``distribute``. Its gradient flows to the shards."""
    full = _Gather.apply(param.to_local(), layout, name)
    if layout.model_mesh is None:
        return full
    return _from_local(full, layout.model_mesh, layout.model_placements, param.shape)


def _from_local(
    local: Tensor,
    mesh: DeviceMesh,
    placements: tuple[Placement, ...],
    shape: torch.Size,
) -> DTensor:
    stride = make_contiguous_strides_for(shape)
    return DTensor.from_local(local, mesh, placements, shape=shape, stride=stride)


def _pad_rows(tensor: Tensor, count: int) -> Tensor:
    return torch.constant_pad_nd(tensor, [0, 0] * (tensor.dim() - 1) + [0, count])


class _Gather(torch.autograd.Function):
    # With uneven shards every rank pads and narrows, if only by nothing, so that all
    # ranks trace the same operators.

    @staticmethod
    def forward(ctx: Any, shard: Tensor, layout: Layout, name: str) -> Tensor:
        ctx.layout, ctx.name = layout, name
        ctx.dtype, ctx.shard_shape = shard.dtype, shard.shape
        c10d = torch.ops._c10d_functional
        with fx_traceback.annotate({"module_fqn": name}):
            if layout.padding:
                shard = _pad_rows(shard, layout.padded_shard_rows - shard.size(0))
            shard = shard.to(layout.param_dtype or shard.dtype)
            if layout.shard_group is None:
                return shard.view_as(shard)
            full = c10d.wait_tensor(
                c10d.all_gather_into_tensor(
                    shard, layout.shard_count, layout.shard_group
                )
            )
            return full.narrow(0, 0, layout.rows) if layout.padding else full

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        layout = ctx.layout
        c10d = torch.ops._c10d_functional
        with fx_traceback.annotate({"module_fqn": ctx.name}):
            grad = grad.to(layout.reduce_dtype or ctx.dtype).contiguous()
            if layout.padding:
                grad = _pad_rows(grad, layout.padding)
            # Gloo cannot average, so these sum.
            if layout.shard_group is not None:
                grad = c10d.wait_tensor(
                    c10d.reduce_scatter_tensor(
                        grad, "sum", layout.shard_count, layout.shard_group
                    )
                )
            for group in layout.replica_groups:
                grad = c10d.wait_tensor(c10d.all_reduce(grad, "sum", group))
            if layout.padding:
                grad = grad.narrow(0, 0, ctx.shard_shape[0])
            return grad.to(ctx.dtype) / layout.divide_factor, None, None
