"""flex_attention on DTensors: each rank attends over its own batch rows and heads.

The mask's tables are cut to match, and mask_mod and score_mod are given global indices. Dynamo
traces all of this, so eager, compiled and exported calls share it.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.nn.attention._block_mask_pytree import assemble, attributes_of
from torch.nn.attention._captures import split_captures
from torch.nn.attention._mask_cuts import covers, cut, rebuilt
from torch.nn.attention._mask_shard import MaskShard
from torch.nn.attention._traced_mod import indexed_dims, Program, TracedScoreMod
from torch.nn.attention.flex_attention import (
    AuxOutput,
    AuxRequest,
    BlockMask,
    flex_attention,
)


_BATCH, _HEADS = 0, 1


class _Span(NamedTuple):
    start: Any
    size: Any


def _sharded_dim(placement: Placement) -> int | None:
    # With dynamic=True, Dynamo makes the attribute symbolic.
    return operator.index(placement.dim) if isinstance(placement, Shard) else None


def _placements(dims: Sequence[int | None]) -> list[Placement]:
    return [Replicate() if dim is None else Shard(dim) for dim in dims]


def _local_span(
    size: Any, dim: int, dims: Sequence[int | None], mesh: DeviceMesh
) -> _Span:
    """This rank's part of a dimension, cut as ``Shard`` cuts it."""
    start = 0
    for mesh_dim, coordinate in enumerate(mesh.get_coordinate()):
        if dims[mesh_dim] == dim:
            chunk = (size + mesh.size(mesh_dim) - 1) // mesh.size(mesh_dim)
            first = min(chunk * coordinate, size)
            start, size = start + first, min(chunk, size - first)
    return _Span(start, size)


class _Plan:
    """For each mesh dimension, the tensor dimension that it splits, or None."""

    def __init__(self, query: DTensor, key: DTensor) -> None:
        self.mesh = query.device_mesh
        self.query_dims: list[int | None] = []
        self.key_dims: list[int | None] = []
        is_grouped, kv_heads = query.size(_HEADS) != key.size(_HEADS), key.size(_HEADS)
        for mesh_dim, (ours, theirs) in enumerate(
            zip(query.placements, key.placements)
        ):
            dim = _sharded_dim(ours)
            if dim not in (_BATCH, _HEADS):
                dim = (
                    _sharded_dim(theirs)
                    if _sharded_dim(theirs) in (_BATCH, _HEADS)
                    else None
                )
            self.query_dims.append(dim)
            # Keys stay whole where their shards would not be those that the queries read.
            follows = dim == _BATCH and key.size(_BATCH) == query.size(_BATCH)
            if dim == _HEADS:
                follows = not is_grouped or (
                    kv_heads > 0 and kv_heads % self.mesh.size(mesh_dim) == 0
                )
                kv_heads = kv_heads // self.mesh.size(mesh_dim) if follows else 0
            self.key_dims.append(dim if follows else None)
        self.rows = _local_span(query.size(_BATCH), _BATCH, self.query_dims, self.mesh)
        self.heads = _local_span(query.size(_HEADS), _HEADS, self.query_dims, self.mesh)
        self.shard = MaskShard(self.rows.start, self.heads.start)

    def to_local(self, tensor: DTensor, dims: Sequence[int | None]) -> Tensor:
        """Where ranks do different work on the same copy, its gradient is their sum."""
        placements = _placements(dims)
        grad_placements = [
            Partial() if dim is None and work is not None else placement
            for dim, work, placement in zip(dims, self.query_dims, placements)
        ]
        if list(tensor.placements) != placements:
            tensor = tensor.redistribute(placements=placements)
        return tensor.to_local(grad_placements=grad_placements)

    def to_global(self, local: Tensor | None, query: DTensor) -> Tensor | None:
        if local is None:
            return None
        # flex_attention makes the heads and the head dimension static, so the same here.
        static = [
            operator.index(size) for size in (query.size(_HEADS), *local.shape[3:])
        ]
        shape = torch.Size([query.size(_BATCH), static[0], query.size(2), *static[1:]])
        # The strides must have one order on all ranks, however few rows or heads one holds.
        is_bshd = local.dim() == 4 and query.stride(_HEADS) < query.stride(2)
        order = [0, 2, 1, 3] if is_bshd else list(range(local.dim()))
        strides, stride = [0] * local.dim(), 1
        for dim in reversed(order):
            strides[dim], stride = stride, stride * shape[dim]
        return DTensor.from_local(
            local.permute(order).contiguous().permute(order),
            self.mesh,
            _placements(self.query_dims),
            shape=shape,
            stride=tuple(strides),
        )


def _local_keys(plan: _Plan, tensor: DTensor, query_heads: int) -> Tensor:
    local = plan.to_local(tensor, plan.key_dims)
    held = _local_span(tensor.size(_HEADS), _HEADS, plan.key_dims, plan.mesh)
    group = query_heads // tensor.size(_HEADS)
    start, size = plan.heads.start - held.start * group, plan.heads.size
    if size == held.size * group or size == 0:
        return local
    first, last = start // group, (start + size - 1) // group
    if first == last or (start % group == 0 and size % group == 0):
        return local.narrow(_HEADS, first, last - first + 1)
    # This rank's heads cut through groups, so each gets a copy of its key head.
    heads = torch.arange(start, start + size, device=local.device)
    return local.index_select(_HEADS, heads // group)


class _ScoreModOnShards(TracedScoreMod):
    """Some inputs are shards; ``origins`` has the global index of their first element."""

    def __init__(
        self,
        program: Program,
        inputs: Sequence[Any],
        origins: dict[int, dict[int, Any]],
    ) -> None:
        super().__init__(program, inputs)
        self.origins = origins

    def _lookup(
        self, source_register: int, source: Tensor, indices: list[Any]
    ) -> Tensor:
        origin = self.origins.get(source_register - self.program[0], {})
        local = [
            i - origin[dim] if dim in origin else i for dim, i in enumerate(indices)
        ]
        return super()._lookup(source_register, source, local)


def _dims_to_keep(
    plan: _Plan, query: DTensor, capture: DTensor, program: Program, index: int
) -> tuple[list[int | None], dict[int, Any]]:
    """A capture stays sharded where it is cut as the queries are, and read only by b or h."""
    kept: list[int | None] = [None] * plan.mesh.ndim
    origin = {}
    for dim, span in ((_BATCH, plan.rows), (_HEADS, plan.heads)):
        mesh_dims = [i for i, work in enumerate(plan.query_dims) if work == dim]
        own_dim = _sharded_dim(capture.placements[mesh_dims[0]]) if mesh_dims else None
        if (
            own_dim is not None
            and capture.size(own_dim) == query.size(dim)
            and mesh_dims
            == [
                i
                for i, p in enumerate(capture.placements)
                if _sharded_dim(p) == own_dim
            ]
            and all(used == own_dim for used in indexed_dims(program, index, 1 + dim))
        ):
            origin[own_dim] = span.start
            for mesh_dim in mesh_dims:
                kept[mesh_dim] = own_dim
    return kept, origin


def _is_sharded(value: Any) -> bool:
    return isinstance(value, DTensor) and any(p.is_shard() for p in value.placements)


def _whole(plan: _Plan, capture: Any) -> Any:
    """A capture as a plain tensor of its global shape. A plain one counts as replicated."""
    if isinstance(capture, DTensor) and capture.device_mesh != plan.mesh:
        capture = capture.full_tensor()
    if not isinstance(capture, DTensor):
        if not (isinstance(capture, Tensor) and capture.requires_grad):
            return capture
        capture = DTensor.from_local(capture, plan.mesh, [Replicate()] * plan.mesh.ndim)
    return plan.to_local(capture, [None] * plan.mesh.ndim)


def _local_score_mod(
    plan: _Plan, score_mod: Callable[..., Tensor], query: DTensor, like: Tensor
) -> tuple[Callable[..., Tensor], list[Any]]:
    captures, template = split_captures(score_mod, like, query.dtype)
    program = template.program_or_none() if any(map(_is_sharded, captures)) else None
    local, origins = [], {}
    for i, capture in enumerate(captures):
        if (
            program is not None
            and _is_sharded(capture)
            and capture.device_mesh == plan.mesh
        ):
            dims, origin = _dims_to_keep(plan, query, capture, program, i)
            local.append(plan.to_local(capture, dims))
            if origin:
                origins[i] = origin
        else:
            local.append(_whole(plan, capture))
    if origins:
        mod: Any = _ScoreModOnShards(program, template.inputs_for(local), origins)
    else:
        mod = template.fill(local)
    return plan.shard.globalized(mod), local


def _local_mask(
    plan: _Plan, mask: BlockMask, query: DTensor, like: Tensor
) -> BlockMask:
    attributes = attributes_of(mask)
    for name in mask._TENSOR_ATTRS:
        attributes[name] = _whole(plan, attributes[name])
    captures, template = split_captures(mask.mask_mod, like)
    attributes["mask_mod"] = template.fill([_whole(plan, x) for x in captures])
    whole = assemble(type(mask), attributes)
    if any(1 < whole.shape[dim] < query.size(dim) for dim in (_BATCH, _HEADS)):
        raise ValueError(
            f"block_mask has shape {mask.shape}, but the DTensor query has the global "
            f"shape {tuple(query.shape)}. Build the mask for all rows and heads."
        )
    sizes = plan.rows.size, plan.heads.size
    local = cut(whole, plan.shard, *sizes)
    # Lists that were computed for index 0 alone would pass for those of a one-row shard.
    for dim in (_BATCH, _HEADS) if sizes[0] > 0 and sizes[1] > 0 else ():
        if sizes[dim] == 1 and not covers(whole, dim, query.size(dim)):
            return rebuilt(local, *sizes)
    return local


def _attend_to_nothing(
    query: Tensor, value: Tensor, inputs: Sequence[Any], request: AuxRequest
) -> tuple[Tensor, AuxOutput]:
    """Empty results that depend on all inputs, so that this rank joins the backward's collectives."""
    link = sum(x.sum() for x in inputs if isinstance(x, Tensor) and x.requires_grad)
    out = (query.new_zeros(*query.shape[:3], value.size(-1)) + link).to(query.dtype)
    stats = out.sum(-1, dtype=torch.promote_types(query.dtype, torch.float32))
    return out, AuxOutput(
        stats if request.lse else None, stats.detach() if request.max_scores else None
    )


def _check_inputs(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    meshes = [x.device_mesh for x in (query, key, value) if isinstance(x, DTensor)]
    if len(meshes) < 3 or meshes[0] != meshes[1] or meshes[0] != meshes[2]:
        raise ValueError(
            "flex_attention needs query, key and value to be DTensors on one mesh, or none of "
            "them. Use DTensor.from_local or distribute_tensor for the others."
        )
    if query.device_mesh.get_coordinate() is None:
        raise ValueError(
            "This rank is not in the query's mesh. Call flex_attention only on those that are."
        )
    if any(x.dim() != 4 for x in (query, key, value)):
        raise NotImplementedError("NYI: query, key, and value must be 4D tensors")
    # Local shapes can fit where the global ones do not.
    heads, kv_heads = query.size(_HEADS), key.size(_HEADS)
    if key.size(_BATCH) not in (1, query.size(_BATCH)) or (
        heads % kv_heads if enable_gqa else heads != kv_heads
    ):
        raise ValueError(
            f"A key of shape {tuple(key.shape)} does not fit a query of shape {tuple(query.shape)}. "
            "It needs the same batch size or 1, and the same heads or, with enable_gqa=True, a divisor."
        )


def flex_attention_on_dtensors(
    query: Any,
    key: Any,
    value: Any,
    score_mod: Callable[..., Tensor] | None,
    block_mask: BlockMask | None,
    scale: float | None,
    enable_gqa: bool,
    return_lse: bool,
    kernel_options: Any,
    return_aux: AuxRequest | None,
) -> Any:
    _check_inputs(query, key, value, enable_gqa)
    if return_lse and return_aux is not None:
        raise ValueError("Cannot specify both return_lse and return_aux.")
    plan = _Plan(query, key)
    q = plan.to_local(query, plan.query_dims)
    k, v = (_local_keys(plan, x, query.size(_HEADS)) for x in (key, value))
    if key.size(_BATCH) != query.size(_BATCH):
        k, v = (x.expand(q.size(_BATCH), -1, -1, -1) for x in (k, v))
    captures: list[Any] = []
    if score_mod is not None:
        score_mod, captures = _local_score_mod(plan, score_mod, query, q)
    if block_mask is not None:
        block_mask = _local_mask(plan, block_mask, query, q)

    request = AuxRequest(lse=return_lse) if return_aux is None else return_aux
    if plan.rows.size == 0 or plan.heads.size == 0:
        out, aux = _attend_to_nothing(q, v, [q, k, v, *captures], request)
    else:
        out, aux = flex_attention(
            q,
            k,
            v,
            score_mod,
            block_mask,
            scale,
            enable_gqa,
            False,
            kernel_options,
            return_aux=request,
        )

    out, lse, max_scores = (
        plan.to_global(x, query) for x in (out, aux.lse, aux.max_scores)
    )
    if return_aux is not None:
        return out, AuxOutput(lse, max_scores)
    return (out, lse) if return_lse else out
