"""Lowers FlexAttention's forward to the warp-specialized kernel for Hopper."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch._inductor.ir import ComputedBuffer, FixedLayout, TensorBox
from torch._inductor.kernel.flex.common import get_fwd_subgraph_outputs
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.select_algorithm import SymbolicGridFn

from .hopper_common import (
    block_tables,
    for_tma,
    HopperCall,
    load_template,
    MAX_REGISTERS,
    TILE,
)


log = logging.getLogger(__name__)


class _Config(NamedTuple):
    stages: int
    take_turns: bool


# By the head dimension of the query.
_CONFIGS = {64: _Config(3, False), 128: _Config(2, True), 192: _Config(2, True)}


@SymbolicGridFn
def _grid(
    batch: Any, heads: Any, length: Any, meta: dict[str, Any], *, cdiv: Any, min: Any
) -> tuple[Any, int, int]:
    return min(batch * heads * cdiv(length, TILE), meta["MULTIPROCESSORS"]), 1, 1


_template = load_template("hopper_forward", _grid)


def lower_hopper_forward(
    call: HopperCall,
    layout: FixedLayout,
    row_outputs: tuple[TensorBox, TensorBox],
    kv_tables: Sequence[TensorBox | None],
    mods: tuple[ComputedBuffer, ComputedBuffer],
    captures: Sequence[Any],
) -> tuple[TensorBox, ...]:
    """``row_outputs`` are the logsumexp and the maxima; ``mods`` the mask_mod and score_mod."""
    call.check(mods)
    log.info("FlexAttention's forward takes the Hopper kernel, as BACKEND asks")
    config = _CONFIGS[call.head_dims[0]]
    qkv = map(for_tma, (call.query, call.key, call.value))
    out = _template.lower(
        input_nodes=[*qkv, *row_outputs, *block_tables(kv_tables)],
        layout=layout,
        subgraphs=list(mods),
        mutated_inputs=list(row_outputs),
        call_sizes=call.query.get_size()[:3],
        num_warps=4,
        max_registers=MAX_REGISTERS,
        **call.constants(),
        HELD_BLOCK=call.blocks[0],
        STREAMED_BLOCK=call.blocks[1],
        HAS_FULL_BLOCKS=kv_tables[2] is not None,
        STEP=TILE,
        STAGES=config.stages,
        TAKE_TURNS=config.take_turns,
        MULTIPROCESSORS=DeviceProperties.create(layout.device).multi_processor_count,
        OUTPUT_LOGSUMEXP=call.kernel_options["OUTPUT_LOGSUMEXP"],
        OUTPUT_MAX=call.kernel_options["OUTPUT_MAX"],
    )
    # From these Inductor learns which symbols the kernel uses.
    out.data.data.subgraph_inps = list(captures)
    out.data.data.subgraph_outs = get_fwd_subgraph_outputs(*mods)
    return out, *row_outputs
