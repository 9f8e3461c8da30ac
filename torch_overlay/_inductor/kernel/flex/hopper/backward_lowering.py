"""Lowers FlexAttention's backward to the warp-specialized kernel for Hopper."""

from collections.abc import Sequence
from typing import Any

import sympy

import torch
from torch._inductor.codegen.gluon_template import GluonTemplate
from torch._inductor.ir import ExternKernel, FixedLayout, Pointwise, Subgraph, TensorBox
from torch._inductor.kernel.flex.call_facts import extra_inputs
from torch._inductor.kernel.flex.common import (
    freeze_irnodes,
    infer_dense_strides,
    load_flex_template,
    maybe_realize,
)
from torch._inductor.lowering import empty_strided, lowerings, to_dtype
from torch._inductor.runtime.runtime_utils import next_power_of_2
from torch._inductor.select_algorithm import SymbolicGridFn
from torch._inductor.virtualized import ops, V
from torch.utils._sympy.functions import CeilDiv, FloorDiv, ModularIndexing

from .backward_config import backward_config, BackwardConfig
from .call import block_tables, for_tma, HopperCall, launch_options, load_template
from .diagonals import scatters_along_diagonals


aten = torch.ops.aten

_PREPARED_ROWS = 32
# The counter of tickets has a cache line to itself. Then come the states of dQ's rows, and the
# tiles' progress.
_COUNTER_WORDS = 32


@SymbolicGridFn
def _prepare_grid(programs: Any, meta: dict[str, Any]) -> tuple[Any, int, int]:
    return programs, 1, 1


_prepare_template = GluonTemplate(
    "flex_hopper_prepare", _prepare_grid, load_flex_template("hopper_prepare")
)
_template = load_template("hopper_backward")


def _config(
    call: HopperCall, q_tables: Sequence[TensorBox | None], learns: bool
) -> BackwardConfig:
    return backward_config(
        call.problem(q_tables),
        is_half=call.query.get_dtype() == torch.float16,
        ordered=call.is_deterministic,
        learns=learns,
    )


def _prepare(
    call: HopperCall,
    config: BackwardConfig,
    outputs: tuple[TensorBox, TensorBox],
    output_grads: tuple[TensorBox, TensorBox | None],
) -> tuple[TensorBox, TensorBox, TensorBox]:
    """Each query's logsumexp and delta; room for the sum of dQ; and the counters, as zeros."""
    (out, logsumexp), (grad_out, grad_logsumexp) = outputs, output_grads
    device = out.get_device()
    batch, heads, length, dim = call.query.get_size()
    _, kv_heads, kv_length, _ = call.key.get_size()
    steps = CeilDiv(length, config.step)
    rows = steps * config.step
    dq_sum = empty_strided(
        [batch, heads, rows, dim], None, dtype=torch.float32, device=device
    )
    progress = 2 * batch * kv_heads * (CeilDiv(kv_length, config.tile) + 1)
    words = _COUNTER_WORDS + batch * heads * steps + (progress if config.ordered else 0)
    counters = empty_strided([words], None, dtype=torch.int32, device=device)
    # An absent gradient gets an unread stand-in.
    row_inputs = [logsumexp, logsumexp if grad_logsumexp is None else grad_logsumexp]
    statistics = _prepare_template.lower(
        input_nodes=freeze_irnodes(
            [out, grad_out, *maybe_realize(row_inputs), counters]
        ),
        layout=FixedLayout(device, torch.float32, [batch, heads, 2, rows]),
        mutated_inputs=[counters],
        call_sizes=[batch * heads * steps * (config.step // _PREPARED_ROWS)],
        num_warps=4,
        max_registers=config.launch_registers,
        HAS_GRAD_LSE=grad_logsumexp is not None,
        ROWS=_PREPARED_ROWS,
        WIDTH=next_power_of_2(config.v_dim),
        P_SHIFT=config.p_shift,
    )
    return statistics, dq_sum, counters


def _round(
    call: HopperCall, step: int, dq_sum: TensorBox, counters: TensorBox
) -> TensorBox:
    """Also puts the rows back in order: see dq_sum.py. Consumers can fuse with this."""
    query, load = call.query, dq_sum.make_loader()
    _, heads, rows, _ = dq_sum.get_size()
    load_counter = counters.make_loader()

    def inner_fn(index: Sequence[sympy.Expr]) -> Any:
        b, h, m, column = index
        row = (
            8 * FloorDiv(m, 8) + 2 * ModularIndexing(m, 1, 4) + ModularIndexing(m, 4, 2)
        )
        total = load([b, h, row, column]) * ops.constant(call.scale, torch.float32)
        place = (b * heads + h) * FloorDiv(rows, step) + FloorDiv(m, step)
        state = load_counter([_COUNTER_WORDS + place])
        is_reached = ops.ne(state, ops.constant(0, torch.int32))
        total = ops.where(is_reached, total, ops.constant(0, torch.float32))
        return ops.to_dtype(total, query.get_dtype())

    grad_query = Pointwise.create(
        device=query.get_device(),
        dtype=query.get_dtype(),
        inner_fn=inner_fn,
        ranges=query.get_size(),
    )
    strides = infer_dense_strides(query.get_size(), query.get_stride())
    return ExternKernel.require_exact_strides(grad_query, strides)


def lower_hopper_backward(
    call: HopperCall,
    grad_key_layout: FixedLayout,
    outputs: tuple[TensorBox, TensorBox],
    output_grads: tuple[TensorBox, TensorBox | None],
    q_tables: Sequence[TensorBox | None],
    joint_graph: Subgraph,
    joint: Any,
    captures: Sequence[Any],
) -> tuple[Any, ...]:
    """``outputs`` are the forward's output and logsumexp.

    ``captures`` are those of the score_mod, then those of the mask_mod.
    """
    call.check(is_backward=True)
    config = _config(call, q_tables, learns=bool(joint.mutated_grads))
    query, key, value = call.query, call.key, call.value
    device, dtype = query.get_device(), query.get_dtype()
    grad_out = for_tma(output_grads[0])
    statistics, dq_sum, counters = _prepare(
        call, config, (for_tma(outputs[0]), outputs[1]), (grad_out, output_grads[1])
    )
    batch, kv_heads, kv_length, _ = grad_key_layout.size
    tiles = batch * kv_heads * CeilDiv(kv_length, config.tile)
    _, heads, length, _ = query.get_size()
    steps = FloorDiv(heads, kv_heads) * CeilDiv(length, config.step)
    if "DELTAS" in call.kernel_options:
        delta = lowerings[aten.slice](
            lowerings[aten.select](statistics, 2, 1), 2, 0, length
        )
        call.kernel_options["DELTAS"].append(
            lowerings[aten.mul](delta, 2.0**config.p_shift)
        )
    value_size = [*grad_key_layout.size[:3], value.get_size()[3]]
    value_strides = infer_dense_strides(value_size, value.get_stride())
    grad_value = empty_strided(value_size, value_strides, dtype=dtype, device=device)
    written = [dq_sum, grad_value, counters]
    grad_key = _template.lower(
        input_nodes=[
            *map(for_tma, (query, key, value)),
            grad_out,
            statistics,
            *written,
            *block_tables(q_tables),
            *extra_inputs(call.kernel_options),
        ],
        layout=grad_key_layout,
        subgraphs=[*call.mods, joint.grad_input, joint.captured_grads_compute],
        mutated_inputs=[*written, *joint.mutated_grads],
        COUNTER_WORDS=_COUNTER_WORDS,
        SUMS_DIAGONALS=scatters_along_diagonals(joint_graph.graph_module.graph),
        SUMS_ACROSS_WARPS=config.sums_across_warps,
        **launch_options(call, config, tiles, steps),
    )
    # From these Inductor learns which symbols the kernel uses.
    grad_key.data.data.subgraph_inps = list(captures)
    grad_key.data.data.subgraph_outs = [
        *call.mods,
        joint.grad_input,
        *joint.captured_grads_compute,
    ]

    if V.graph.sizevars.evaluate_expr(sympy.Ne(value_size[0], key.get_size()[0])):
        grad_key, grad_value = (
            lowerings[aten.sum](x, axis=0, keepdims=True)
            for x in (grad_key, grad_value)
        )
    captured_grads = tuple(
        None if grad is None else to_dtype(grad, capture.get_dtype())
        for grad, capture in zip(joint.captured_grads, captures)
    )
    return (
        _round(call, config.step, dq_sum, counters),
        grad_key,
        grad_value,
        captured_grads,
    )
