"""Lowers FlexAttention's forward to the warp-specialized kernel for Hopper."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor.ir import FixedLayout, TensorBox
from torch._inductor.kernel.flex.common import get_fwd_subgraph_outputs
from torch._inductor.lowering import _full
from torch.utils._sympy.functions import CeilDiv

from .call import (
    block_tables,
    contiguous_copy,
    for_tma,
    HopperCall,
    launch_options,
    load_template,
)
from .config import forward_config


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
    options = call.kernel_options
    config = forward_config(
        call.problem(kv_tables), options["OUTPUT_LOGSUMEXP"], options["OUTPUT_MAX"]
    )
    batch, heads, length, _ = call.query.get_size()
    tiles = batch * heads * CeilDiv(length, config.tile)
    qkv = map(for_tma, (call.query, call.key, call.value))
    counter = contiguous_copy(_full(0, layout.device, torch.int32, [1]))
    out = _template.lower(
        input_nodes=[*qkv, *row_outputs, counter, *block_tables(kv_tables)],
        layout=layout,
        subgraphs=list(call.mods),
        mutated_inputs=[*row_outputs, counter],
        **launch_options(config, tiles, CeilDiv(call.key.get_size()[2], config.step)),
    )
    # From these Inductor learns which symbols the kernel uses.
    out.data.data.subgraph_inps = list(captures)
    out.data.data.subgraph_outs = get_fwd_subgraph_outputs(*call.mods)
    return out, *row_outputs
