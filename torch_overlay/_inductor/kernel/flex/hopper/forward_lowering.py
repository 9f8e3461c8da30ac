"""Lowers FlexAttention's forward to the warp-specialized kernel for Hopper."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import sympy

import torch
from torch._inductor.ir import ExternKernel, FixedLayout, Pointwise, TensorBox
from torch._inductor.kernel.flex.call_facts import extra_inputs
from torch._inductor.kernel.flex.common import freeze_irnodes, get_fwd_subgraph_outputs
from torch._inductor.lowering import _full, empty_strided
from torch.utils._sympy.functions import CeilDiv

from . import fp8
from .call import (
    block_tables,
    contiguous_copy,
    for_tma,
    HopperCall,
    launch_options,
    load_template,
)
from .config import forward_config
from .split import count_splits, merge_splits


_template = load_template("hopper_forward")


def _transposed_values(value: TensorBox) -> TensorBox:
    """See fp8.py. Places past the last key repeat it, and get a weight of 0."""
    batch, heads, length, dim = value.get_size()
    load = value.make_loader()

    def inner_fn(index: Sequence[sympy.Expr]) -> Any:
        b, h, column, place = index
        return load([b, h, sympy.Min(fp8.key_at(place), length - 1), column])

    places = CeilDiv(length, fp8.KEYS_IN_ORDER) * fp8.KEYS_IN_ORDER
    transposed = Pointwise.create(
        device=value.get_device(),
        dtype=value.get_dtype(),
        inner_fn=inner_fn,
        ranges=[batch, heads, dim, places],
    )
    return freeze_irnodes(ExternKernel.require_contiguous(transposed))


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
    splits, out_layout = count_splits(call, config), layout
    batch, heads, length, _ = call.query.get_size()
    if splits > 1:
        config = dataclasses.replace(config, splits=splits, stores_lse=True)
        rows, device = [splits * batch, heads, length], layout.device
        out_layout = FixedLayout(device, torch.float32, [*rows, layout.size[3]])
        row_outputs = tuple(
            empty_strided(rows, None, dtype=torch.float32, device=device)
            for _ in row_outputs
        )
    tiles = splits * batch * heads * CeilDiv(length, config.tile)
    steps = CeilDiv(call.key.get_size()[2], splits * config.step)
    value = _transposed_values(call.value) if config.is_fp8 else for_tma(call.value)
    qkv = for_tma(call.query), for_tma(call.key), value
    counter = contiguous_copy(_full(0, layout.device, torch.int32, [1]))
    out = _template.lower(
        input_nodes=[
            *qkv,
            *row_outputs,
            counter,
            *block_tables(kv_tables),
            *extra_inputs(options),
        ],
        layout=out_layout,
        subgraphs=list(call.mods),
        mutated_inputs=[*row_outputs, counter],
        **launch_options(call, config, tiles, steps),
    )
    # From these Inductor learns which symbols the kernel uses.
    out.data.data.subgraph_inps = list(captures)
    out.data.data.subgraph_outs = get_fwd_subgraph_outputs(*call.mods)
    return (
        merge_splits(out, *row_outputs, layout) if splits > 1 else (out, *row_outputs)
    )
