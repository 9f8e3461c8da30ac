"""Lowers FlexAttention's backward to the warp-specialized kernel for Hopper."""

import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy

import torch
from torch._inductor import config
from torch._inductor.codegen.gluon_template import GluonTemplate
from torch._inductor.ir import ExternKernel, FixedLayout, TensorBox
from torch._inductor.kernel.flex.common import (
    freeze_irnodes,
    infer_dense_strides,
    load_flex_template,
    maybe_realize,
)
from torch._inductor.lowering import empty_strided, lowerings, to_dtype
from torch._inductor.select_algorithm import SymbolicGridFn
from torch._inductor.virtualized import V

from .hopper_common import (
    block_tables,
    contiguous_copy,
    for_tma,
    HopperCall,
    load_template,
    MAX_REGISTERS,
)


aten = torch.ops.aten
log = logging.getLogger(__name__)


class _Config(NamedTuple):
    step: int  # queries
    stages: int


# By the head dimension of the query.
_CONFIGS = {64: _Config(128, 2), 128: _Config(64, 3), 192: _Config(64, 2)}


@SymbolicGridFn
def _prepare_grid(
    batch: Any, heads: Any, length: Any, meta: dict[str, Any], *, cdiv: Any
) -> tuple[Any, int, int]:
    return batch * heads * cdiv(length, meta["ROWS"]), 1, 1


_prepare_template = GluonTemplate(
    "flex_hopper_prepare", _prepare_grid, load_flex_template("hopper_prepare")
)
_template = load_template("hopper_backward")


def may_use_hopper_backward() -> bool:
    if torch.are_deterministic_algorithms_enabled() or config.deterministic:
        log.info(
            "FlexAttention's backward takes the Triton kernel: deterministic algorithms "
            "are on, and the Hopper kernel sums dQ in no fixed order"
        )
        return False
    return True


def _prepare(
    call: HopperCall, out: TensorBox, grad_out: TensorBox
) -> tuple[TensorBox, TensorBox, TensorBox]:
    """Delta, a float32 sum of dQ that is zero, and a tile counter that is zero."""
    device, size = out.get_device(), call.query.get_size()
    grad_query_sum = empty_strided(size, None, dtype=torch.float32, device=device)
    counter = empty_strided([1], None, dtype=torch.int32, device=device)
    delta = _prepare_template.lower(
        input_nodes=freeze_irnodes([out, grad_out, grad_query_sum, counter]),
        layout=FixedLayout(device, torch.float32, size[:3]),
        mutated_inputs=[grad_query_sum, counter],
        call_sizes=size[:3],
        num_warps=4,
        max_registers=MAX_REGISTERS,
        QK_DIM=call.head_dims[0],
        V_DIM=call.head_dims[1],
        ROWS=32,
    )
    return delta, grad_query_sum, counter


def lower_hopper_backward(
    call: HopperCall,
    grad_key_layout: FixedLayout,
    outputs: tuple[TensorBox, TensorBox],
    output_grads: tuple[TensorBox, TensorBox | None],
    q_tables: Sequence[TensorBox | None],
    joint: Any,
    captures: Sequence[Any],
) -> tuple[Any, ...]:
    """``outputs`` are the forward's output and logsumexp.

    ``captures`` are those of the score_mod, then those of the mask_mod.
    """
    call.check()
    tuning = _CONFIGS[call.head_dims[0]]
    query, key, value = call.query, call.key, call.value
    device, dtype = query.get_device(), query.get_dtype()
    out, logsumexp = freeze_irnodes(maybe_realize(list(outputs)))
    grad_out, grad_logsumexp = for_tma(output_grads[0]), output_grads[1]

    delta, grad_query_sum, counter = _prepare(call, for_tma(out), grad_out)
    if grad_logsumexp is not None:
        # The forward's logsumexp is in base 2.
        grad_logsumexp = lowerings[aten.mul](grad_logsumexp, 1 / math.log(2))
        delta = contiguous_copy(lowerings[aten.sub](delta, grad_logsumexp))
    value_size = [*grad_key_layout.size[:3], value.get_size()[3]]
    value_strides = infer_dense_strides(value_size, value.get_stride())
    grad_value = empty_strided(value_size, value_strides, dtype=dtype, device=device)
    written = [grad_query_sum, grad_value, counter]
    grad_key = _template.lower(
        input_nodes=[
            *map(for_tma, (query, key, value)),
            grad_out,
            logsumexp,
            delta,
            *written,
            *block_tables(q_tables),
        ],
        layout=grad_key_layout,
        subgraphs=[*call.mods, joint.grad_input, joint.captured_grads_compute],
        mutated_inputs=[*written, *joint.mutated_grads],
        call_sizes=grad_key_layout.size[:3],
        num_warps=4,
        max_registers=MAX_REGISTERS,
        **call.constants(),
        HELD_BLOCK=call.blocks[1],
        STREAMED_BLOCK=call.blocks[0],
        HAS_FULL_BLOCKS=q_tables[2] is not None,
        STEP=tuning.step,
        STAGES=tuning.stages,
        # Whether registers are too short to hold the scores and their gradient at once.
        LEAN=call.has_score_mod or call.head_dims[0] == 192,
    )
    # From these Inductor learns which symbols the kernel uses.
    grad_key.data.data.subgraph_inps = list(captures)
    grad_key.data.data.subgraph_outs = [
        *call.mods,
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
