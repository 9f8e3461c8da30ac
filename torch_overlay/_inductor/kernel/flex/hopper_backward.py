"""Lowers FlexAttention's backward to the warp-specialized kernel for Hopper."""

import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy

import torch
from torch._inductor.ir import (
    ComputedBuffer,
    ExternKernel,
    FixedLayout,
    Pointwise,
    TensorBox,
)
from torch._inductor.kernel.flex.common import infer_dense_strides
from torch._inductor.lowering import _full, empty_strided, lowerings, to_dtype
from torch._inductor.select_algorithm import SymbolicGridFn
from torch._inductor.virtualized import ops, V
from torch.utils._sympy.functions import CeilDiv, ModularIndexing

from .hopper_common import (
    block_tables,
    contiguous_copy,
    for_tma,
    HopperCall,
    load_template,
    MAX_REGISTERS,
    TILE,
)


aten = torch.ops.aten
log = logging.getLogger(__name__)


class _Config(NamedTuple):
    step: int  # queries
    stages: int
    split_keys: bool = False  # only for heads of 128 and steps of 64


# By the head dimension of the query, and whether a score_mod needs registers too.
_CONFIGS = {
    (64, False): _Config(128, 2),
    (64, True): _Config(64, 3),
    (128, False): _Config(64, 2, split_keys=True),
    (128, True): _Config(64, 2),
    (192, False): _Config(32, 4),
    (192, True): _Config(32, 4),
}


@SymbolicGridFn
def _grid(
    batch: Any, kv_heads: Any, length: Any, meta: dict[str, Any], *, cdiv: Any
) -> tuple[Any, int, int]:
    return batch * kv_heads * cdiv(length, TILE), 1, 1


_template = load_template("hopper_backward", _grid)


def may_use_hopper_backward() -> bool:
    if torch.are_deterministic_algorithms_enabled():
        log.info(
            "FlexAttention's backward takes the Triton kernel: deterministic algorithms "
            "are on, and the Hopper kernel sums dQ in no fixed order"
        )
        return False
    log.info("FlexAttention's backward takes the Hopper kernel, as BACKEND asks")
    return True


def _row_statistics(logsumexp: TensorBox, delta: TensorBox) -> TensorBox:
    """Both in one tensor, padded so that the copy engine finds each row aligned."""
    batch, heads, length = logsumexp.get_size()
    load_lse, load_delta = logsumexp.make_loader(), delta.make_loader()

    def statistic(index: Sequence[sympy.Expr]) -> Any:
        b, h, which, m = index
        row = [b, h, ModularIndexing(m, 1, length)]
        lse = load_lse(row)
        sees_nothing = ops.eq(lse, ops.constant(-math.inf, torch.float32))
        lse = ops.where(sees_nothing, ops.constant(0, torch.float32), lse)
        is_lse = ops.eq(
            ops.index_expr(which, torch.int32), ops.constant(0, torch.int32)
        )
        return ops.where(is_lse, lse, load_delta(row))

    statistics = Pointwise.create(
        device=logsumexp.get_device(),
        dtype=torch.float32,
        inner_fn=statistic,
        ranges=[batch, heads, sympy.Integer(2), TILE * CeilDiv(length, TILE)],
    )
    return contiguous_copy(statistics)


def lower_hopper_backward(
    call: HopperCall,
    grad_key_layout: FixedLayout,
    grad_out: TensorBox,
    row_inputs: tuple[TensorBox, TensorBox],
    q_tables: Sequence[TensorBox | None],
    mods: tuple[ComputedBuffer, ComputedBuffer],
    joint: Any,
    captures: Sequence[Any],
) -> tuple[Any, ...]:
    """``row_inputs`` are the logsumexp and delta; ``mods`` the mask_mod and score_mod.

    ``captures`` are those of the score_mod, then those of the mask_mod.
    """
    call.check(mods)
    config = _CONFIGS[call.head_dims[0], call.has_score_mod]
    query, key, value = call.query, call.key, call.value
    device, dtype = query.get_device(), query.get_dtype()

    grad_query_sum = contiguous_copy(_full(0, device, torch.float32, query.get_size()))
    value_size = [*grad_key_layout.size[:3], value.get_size()[3]]
    value_strides = infer_dense_strides(value_size, value.get_stride())
    grad_value = empty_strided(value_size, value_strides, dtype=dtype, device=device)
    grad_key = _template.lower(
        input_nodes=[
            *map(for_tma, (query, key, value, grad_out)),
            _row_statistics(*row_inputs),
            grad_query_sum,
            grad_value,
            *block_tables(q_tables),
        ],
        layout=grad_key_layout,
        subgraphs=[*mods, joint.grad_input, joint.captured_grads_compute],
        mutated_inputs=[grad_query_sum, grad_value, *joint.mutated_grads],
        call_sizes=grad_key_layout.size[:3],
        num_warps=4 if config.split_keys else 8,
        max_registers=MAX_REGISTERS,
        **call.constants(),
        HELD_BLOCK=call.blocks[1],
        STREAMED_BLOCK=call.blocks[0],
        HAS_FULL_BLOCKS=q_tables[2] is not None,
        STEP=config.step,
        STAGES=config.stages,
        SPLIT_KEYS=config.split_keys,
    )
    # From these Inductor learns which symbols the kernel uses.
    grad_key.data.data.subgraph_inps = list(captures)
    grad_key.data.data.subgraph_outs = [
        *mods,
        joint.grad_input,
        *joint.captured_grads_compute,
    ]

    grad_query = to_dtype(lowerings[aten.mul](grad_query_sum, call.scale), dtype)
    query_strides = infer_dense_strides(query.get_size(), query.get_stride())
    grad_query = ExternKernel.require_exact_strides(grad_query, query_strides)
    if V.graph.sizevars.evaluate_expr(sympy.Ne(value_size[0], key.get_size()[0])):
        grad_key, grad_value = (
            lowerings[aten.sum](x, axis=0, keepdims=True)
            for x in (grad_key, grad_value)
        )
    captured_grads = tuple(
        None if grad is None else to_dtype(grad, capture.get_dtype())
        for grad, capture in zip(joint.captured_grads, captures)
    )
    return grad_query, grad_key, grad_value, captured_grads
