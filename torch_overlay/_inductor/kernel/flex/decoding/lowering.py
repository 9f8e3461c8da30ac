"""Which calls the decoding kernels take, and their lowering."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy

import torch
from torch._inductor import config as inductor_config
from torch._inductor.codegen.module_template import ModuleTemplate
from torch._inductor.ir import ComputedBuffer, FixedLayout, Subgraph, TensorBox
from torch._inductor.kernel.flex.call_facts import (
    extra_inputs,
    hides_nothing,
    is_deterministic,
    NEUTRAL_OPTIONS,
)
from torch._inductor.kernel.flex.common import (
    freeze_irnodes,
    get_fwd_subgraph_outputs,
    infer_dense_strides,
    load_flex_template,
    maybe_realize,
)
from torch._inductor.kernel.flex.tile_memory import Loop, needed_bytes
from torch._inductor.lowering import empty_strided
from torch._inductor.runtime.runtime_utils import next_power_of_2
from torch._inductor.select_algorithm import SymbolicGridFn
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet
from torch.utils._sympy.functions import CeilDiv, FloorDiv, Max, Min

from .config import (
    candidates,
    Config,
    is_latent,
    merged_shape,
    Problem,
    registers,
    split_columns,
    tile_bytes,
    Tiles,
)


log = logging.getLogger(__name__)

_FEW_QUERIES = 128
_MANY_KEYS = 4096
# A unit of up to this many keys does not repay a second kernel.
_SHORT = 256
# Nor one of this many, if there are units for a third of the GPU.
_SHORT_AMONG_MANY = 1024
# Programs for each unit, where its result must not depend on the other units.
_OWN_SPLITS = 8


class Gpu(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # of one program


def gpu_of(device: torch.device) -> Gpu | None:
    if device.type != "cuda" or torch.version.hip is not None:
        return None
    properties = torch.cuda.get_device_properties(device)
    if properties.major < 8:
        return None
    return Gpu(
        properties.multi_processor_count, properties.shared_memory_per_block_optin
    )


@SymbolicGridFn
def _grid(programs: Any, parts: Any, meta: dict[str, Any]) -> tuple[Any, Any, int]:
    return programs, parts, 1


def _load_template(name: str) -> ModuleTemplate:
    source = load_flex_template("decoding_common") + load_flex_template(name)
    return ModuleTemplate(name=f"flex_{name}", grid=_grid, source=source)


_attend_template = _load_template("decoding_attend")
_merge_template = _load_template("decoding_merge")


@dataclasses.dataclass(frozen=True)
class DecodingCall:
    """``graphs`` are the mask_mod and the score_mod, and ``mods`` the same, lowered."""

    query: TensorBox
    key: TensorBox
    value: TensorBox
    tables: tuple[TensorBox, TensorBox, TensorBox | None, TensorBox | None]
    block_size: tuple[Any, Any]
    scale: float
    graphs: tuple[Subgraph, Subgraph]
    mods: tuple[ComputedBuffer, ComputedBuffer]
    captures: Sequence[Any]
    kernel_options: dict[str, Any]


def _objection(call: DecodingCall) -> str | None:
    sizevars = V.graph.sizevars
    query, key, value = call.query, call.key, call.value
    dtypes = [x.get_dtype() for x in (query, key, value)]
    options = OrderedSet(x for x in call.kernel_options if not x.startswith("bwd_"))
    if not inductor_config.flex_attention_balanced_decoding:
        return "torch._inductor.config.flex_attention_balanced_decoding is off"
    if others := sorted(options - NEUTRAL_OPTIONS - OrderedSet(["SINKS"])):
        return f"kernel_options has {others}, which are for the other kernels"
    if not all(dtype.is_floating_point and dtype.itemsize <= 4 for dtype in dtypes):
        return f"it does not take {dtypes}"
    if 0 in (*query.get_size(), *key.get_size()):
        return "the query or the key is empty"
    batch, kv_batch = query.get_size()[0], value.get_size()[0]
    if not sizevars.guard_or_false(sympy.Eq(batch, kv_batch) | sympy.Eq(kv_batch, 1)):
        return "the batches do not broadcast"
    return None


def _problem(call: DecodingCall, key: TensorBox, value: TensorBox) -> Problem:
    sizevars = V.graph.sizevars
    heads, qk_dim = map(sizevars.guard_int, call.query.get_size()[1::2])
    kv_heads, v_dim = map(sizevars.guard_int, value.get_size()[1::2])
    q_block, kv_block = map(sizevars.guard_int, call.block_size)
    tables = [table for table in call.tables if table is not None]
    heads_share_lists = all(table.get_size()[1] == 1 for table in tables)
    return Problem(
        qk_dim=qk_dim,
        v_dim=v_dim,
        scale=float(call.scale),
        uses_tf32="ieee" not in call.kernel_options["FLOAT32_PRECISION"],
        group=heads // kv_heads,
        packed=heads // kv_heads if heads_share_lists else 1,
        q_block=q_block,
        kv_block=kv_block,
        has_mask_mod=not hides_nothing(call.graphs[0]),
        has_full_blocks=call.tables[2] is not None,
        ragged_kv=not sizevars.statically_known_multiple_of(
            key.get_size()[2], kv_block
        ),
        may_share_rows=is_latent(qk_dim, v_dim)
        and key.get_dtype() == value.get_dtype()
        and key.get_stride()[2:] == value.get_stride()[2:],
        has_fp8_cache=key.get_dtype().itemsize == value.get_dtype().itemsize == 1,
        has_sinks="SINKS" in call.kernel_options,
        stores_lse=call.kernel_options["OUTPUT_LOGSUMEXP"],
        stores_max=call.kernel_options["OUTPUT_MAX"],
    )


def _rows_per_block(call: DecodingCall, problem: Problem) -> sympy.Expr:
    return Min(call.query.get_size()[2], problem.q_block) * problem.packed


def _units(call: DecodingCall) -> sympy.Expr:
    return call.query.get_size()[0] * call.key.get_size()[1]


def _splits(call: DecodingCall, gpu: Gpu) -> int:
    """See ``Config``."""
    sizevars, keys = V.graph.sizevars, call.key.get_size()[2]
    if sizevars.statically_known_leq(keys, _SHORT):
        return 1
    if is_deterministic():
        return _OWN_SPLITS
    are_many = sizevars.statically_known_geq(_units(call), gpu.multiprocessors // 3)
    return int(are_many and sizevars.statically_known_leq(keys, _SHORT_AMONG_MANY))


def choose_tiles(call: DecodingCall, problem: Problem, gpu: Gpu) -> Tiles | None:
    rows = V.graph.sizevars.optimization_hint(_rows_per_block(call, problem))
    q_bytes = max(call.query.get_dtype().itemsize, 2)
    kv_bytes = max(x.get_dtype().itemsize for x in (call.key, call.value))
    # Deterministic results must not depend on the sizes that choose the splits.
    whole_units = 0
    if not is_deterministic() and _splits(call, gpu):
        whole_units = V.graph.sizevars.optimization_hint(_units(call))
    for tiles in candidates(problem, rows, q_bytes, whole_units / gpu.multiprocessors):
        loop = Loop(
            tiles.rows, tiles.step, tile_bytes(problem, tiles, q_bytes, kv_bytes)
        )
        needed = needed_bytes(loop, tiles.stages, call.graphs, rows_have_heads=True)
        if needed * tiles.programs <= gpu.shared_bytes:
            return tiles
    return None


def _configure(call: DecodingCall, problem: Problem, tiles: Tiles, gpu: Gpu) -> Config:
    batches, heads, _ = call.tables[0].get_size()
    runs = V.graph.sizevars.optimization_hint(batches if heads == 1 else _units(call))
    qk_main, qk_tail = split_columns(problem.qk_dim)
    return Config(
        **dataclasses.asdict(problem),
        **dataclasses.asdict(tiles),
        qk_main=qk_main,
        qk_tail=qk_tail,
        v_columns=next_power_of_2(problem.v_dim),
        splits=_splits(call, gpu),
        # So a short unit is one piece however long the other units are.
        least_piece=_SHORT // tiles.step + 1,
        scanned=min(next_power_of_2(runs), 1024),
    )


def _count_tiles(call: DecodingCall, config: Config) -> sympy.Expr:
    """As ``layout.count_tiles``."""
    blocks = CeilDiv(call.query.get_size()[2], config.q_block)
    per_block = CeilDiv(_rows_per_block(call, config), config.rows)
    return blocks * per_block * (config.group // config.packed)


def _count_shares(call: DecodingCall, config: Config, gpu: Gpu) -> sympy.Expr:
    """The programs of each tile."""
    units, tiles = _units(call), _count_tiles(call, config)
    if config.splits:
        return units * config.splits
    resident = gpu.multiprocessors * config.programs
    # With many tiles, whole sets of them would fill one wave badly.
    waves = 4 if 4 * V.graph.sizevars.optimization_hint(tiles) > resident else 1
    shares = Max(FloorDiv(waves * resident, tiles), 1)
    if not (shares.is_number and units.is_number):
        return shares
    # If the units are equally long, this many shares cut them least.
    even = shares // units * units or CeilDiv(units, CeilDiv(units, shares))
    return even if 8 * even >= 7 * shares else shares


def _make_results(call: DecodingCall, config: Config, shares: Any) -> list[TensorBox]:
    """As ``layout.Results``."""
    query = call.query

    def empty(size: Any, dtype: torch.dtype, strides: Any = None) -> TensorBox:
        return empty_strided(size, strides, dtype=dtype, device=query.get_device())

    size = [*query.get_size()[:3], config.v_dim]
    rows = Min(_rows_per_block(call, config), config.rows)
    tiles = _count_tiles(call, config)
    programs, records = (
        (1, 1) if config.splits == 1 else (shares * tiles, _units(call) * tiles)
    )
    # A program of a unit's own has one piece. Four more columns keep the rows aligned.
    pieces = [1 if config.splits else 2, programs, rows, config.v_columns + 4]
    return [
        empty(size, query.get_dtype(), infer_dense_strides(size, query.get_stride())),
        empty(size[:3], torch.float32),
        empty(size[:3], torch.float32),
        empty(pieces, torch.float32),
        empty([records, 2], torch.int32),
    ]


def _no_output(call: DecodingCall) -> FixedLayout:
    """The kernels write to their inputs alone."""
    return FixedLayout(call.query.get_device(), torch.int32, [1])


def _merge(
    call: DecodingCall, config: Config, shares: sympy.Expr, results: list[TensorBox]
) -> None:
    hint, rows = V.graph.sizevars.optimization_hint, results[3].get_size()[2]
    pieces = config.splits or max(hint(CeilDiv(shares, _units(call))), 3)
    at_once, warp_rows, columns = merged_shape(config, hint(rows), pieces)
    parts = CeilDiv(rows, warp_rows) * (config.v_columns // columns)
    _merge_template.lower(
        input_nodes=[*results, *extra_inputs(call.kernel_options)],
        HAS_SINKS=config.has_sinks,
        layout=_no_output(call),
        mutated_inputs=results[:3],
        call_sizes=[results[4].get_size()[0], parts],
        config=config,
        num_warps=1,
        AT_ONCE=at_once,
        ROWS=warp_rows,
        COLUMNS=columns,
    )


def lower_decoding(call: DecodingCall) -> tuple[TensorBox, ...] | None:
    """The output, the logsumexp and the maxima, or ``None`` if another kernel must serve."""
    are_few = sympy.Lt(call.query.get_size()[2], _FEW_QUERIES)
    return _lower(call) if V.graph.sizevars.guard_or_false(are_few) else None


def lower_chunk(call: DecodingCall) -> tuple[TensorBox, ...] | None:
    """The same for more queries, if they would leave half of the GPU idle over many keys.

    It adds no guard: a dynamic query counts as large, and dynamic keys as many.
    """
    sizevars, gpu = V.graph.sizevars, gpu_of(call.query.get_device())
    batch, heads, length, _ = call.query.get_size()
    tiles, keys = batch * heads * CeilDiv(length, _FEW_QUERIES), call.key.get_size()[2]
    is_chunk = (
        gpu is not None
        and not is_deterministic()
        and sizevars.statically_known_geq(length, _FEW_QUERIES)
        and sizevars.statically_known_leq(2 * tiles, gpu.multiprocessors)
        and not sizevars.statically_known_lt(keys, Max(4 * length, _MANY_KEYS))
    )
    return _lower(call) if is_chunk else None


def _lower(call: DecodingCall) -> tuple[TensorBox, ...] | None:
    if (gpu := gpu_of(call.query.get_device())) is None:
        return None
    if objection := _objection(call):
        log.info(
            "FlexAttention does not take the balanced decoding kernel: %s", objection
        )
        return None
    qkv = freeze_irnodes(maybe_realize([call.query, call.key, call.value]))
    call = dataclasses.replace(call, query=qkv[0])
    problem = _problem(call, *qkv[1:])
    if (tiles := choose_tiles(call, problem, gpu)) is None:
        log.info("The balanced decoding kernel does not fit shared memory")
        return None
    log.info("FlexAttention takes the balanced decoding kernel: the queries are few")
    config = _configure(call, problem, tiles, gpu)
    shares = _count_shares(call, config, gpu)
    results = _make_results(call, config, shares)
    # Absent tables get unread stand-ins.
    tables = call.tables if config.has_full_blocks else 2 * call.tables[:2]
    captures = freeze_irnodes(maybe_realize(list(call.captures)))

    kernel = _attend_template.lower(
        input_nodes=[
            *qkv,
            *freeze_irnodes(maybe_realize(list(tables))),
            *results,
            *extra_inputs(call.kernel_options),
        ],
        HAS_SINKS=config.has_sinks,
        layout=_no_output(call),
        subgraphs=list(call.mods),
        mutated_inputs=results,
        call_sizes=[shares * _count_tiles(call, config), 1],
        config=config,
        num_warps=config.warps,
        max_registers=registers(config),
        ROWS=config.rows,
        STEP=config.step,
    ).data.data
    # From these Inductor learns which symbols the kernel uses.
    kernel.subgraph_inps = captures
    kernel.subgraph_outs = get_fwd_subgraph_outputs(*call.mods)
    if config.splits != 1:
        _merge(call, config, shares, results)
    return tuple(results[:3])
