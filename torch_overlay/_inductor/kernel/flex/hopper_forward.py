"""Lowers FlexAttention's forward to the warp-specialized kernel for Hopper."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch._inductor.ir import FixedLayout, TensorBox
from torch._inductor.kernel.flex.common import get_fwd_subgraph_outputs
from torch._inductor.lowering import _full

from .hopper_common import (
    block_tables,
    contiguous_copy,
    for_tma,
    HopperCall,
    load_template,
    MAX_REGISTERS,
    TILE,
)


class _Config(NamedTuple):
    stages: int
    q_stages: int
    # Whether to hold the warpgroups, and the products and softmax in each, to a fixed overlap.
    staggered: bool


# By the head dimension of the query.
_CONFIGS = {
    64: _Config(4, 2, False),
    128: _Config(2, 2, True),
    192: _Config(2, 1, True),
}

_template = load_template("hopper_forward")


def lower_hopper_forward(
    call: HopperCall,
    layout: FixedLayout,
    row_outputs: tuple[TensorBox, TensorBox],
    kv_tables: Sequence[TensorBox | None],
    captures: Sequence[Any],
) -> tuple[TensorBox, ...]:
    """``row_outputs`` are the logsumexp and the maxima."""
    call.check()
    config = _CONFIGS[call.head_dims[0]]
    qkv = map(for_tma, (call.query, call.key, call.value))
    counter = contiguous_copy(_full(0, layout.device, torch.int32, [1]))
    out = _template.lower(
        input_nodes=[*qkv, *row_outputs, counter, *block_tables(kv_tables)],
        layout=layout,
        subgraphs=list(call.mods),
        mutated_inputs=[*row_outputs, counter],
        call_sizes=call.query.get_size()[:3],
        num_warps=4,
        max_registers=MAX_REGISTERS,
        **call.constants(),
        HELD_BLOCK=call.blocks[0],
        STREAMED_BLOCK=call.blocks[1],
        HAS_FULL_BLOCKS=kv_tables[2] is not None,
        STEP=TILE,
        STAGES=config.stages,
        Q_STAGES=config.q_stages,
        STAGGERED=config.staggered,
        OUTPUT_LOGSUMEXP=call.kernel_options["OUTPUT_LOGSUMEXP"],
        OUTPUT_MAX=call.kernel_options["OUTPUT_MAX"],
    )
    # From these Inductor learns which symbols the kernel uses.
    out.data.data.subgraph_inps = list(captures)
    out.data.data.subgraph_outs = get_fwd_subgraph_outputs(*call.mods)
    return out, *row_outputs
