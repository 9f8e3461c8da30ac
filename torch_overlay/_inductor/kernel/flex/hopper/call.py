"""Which calls the Hopper kernels serve, and what their two lowerings share."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import sympy

import torch
from torch import fx
from torch._inductor.codegen.gluon_template import GluonTemplate
from torch._inductor.ir import (
    ComputedBuffer,
    ExternKernel,
    NonOwningLayout,
    Subgraph,
    TensorBox,
)
from torch._inductor.kernel.flex.call_facts import hides_nothing, is_deterministic
from torch._inductor.kernel.flex.common import (
    freeze_irnodes,
    load_flex_template,
    maybe_realize,
)
from torch._inductor.kernel.flex.flex_flash_attention import is_trivial_score_graph
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.select_algorithm import SymbolicGridFn
from torch._inductor.virtualized import V

from .config import Config, LARGEST_HEAD, Problem, ROWS


aten = torch.ops.aten

_TRITON_TILE_OPTIONS = ("BLOCK_", "num_stages", "num_warps")
_TMA_ALIGNMENT = 16


@SymbolicGridFn
def _whole_grid(
    tiles: Any, steps: Any, meta: dict[str, Any], *, min: Any, max: Any
) -> tuple[Any, int, int]:
    """The resident programs, and a spare for each that may end early.

    ``steps`` bounds those of one tile.
    """
    resident = meta["RESIDENT"]
    # The last quarter of a lifetime is short enough to wait for.
    spare = max(tiles * steps // meta["LIFETIME"] - resident // 4, 0)
    return min(tiles, resident + spare), 1, 1


def grid(tiles: int, steps: int, meta: dict[str, Any]) -> tuple[int, int, int]:
    """Spare programs would fill the multiprocessors of a carveout, so then there are none."""
    if carveout := torch._C._get_sm_carveout_experimental():
        return max(min(tiles, meta["RESIDENT"] - carveout * meta["PROGRAMS"]), 1), 1, 1
    return _whole_grid(tiles, steps, meta)


# For the wrappers that cannot ask for the carveout.
grid.symbolic = _whole_grid  # type: ignore[attr-defined]


def load_template(name: str) -> GluonTemplate:
    source = load_flex_template("hopper_common") + load_flex_template(name)
    return GluonTemplate(name=f"flex_{name}", grid=grid, source=source)


def _only_looks_up(index: fx.Node) -> bool:
    sums = aten.add.Tensor, aten.sub.Tensor
    return bool(index.users) and all(
        user.target is aten.index.Tensor or user.target in sums and _only_looks_up(user)
        for user in index.users
    )


def launch_options(
    call: "HopperCall", config: Config, tiles: sympy.Expr, steps: sympy.Expr
) -> dict[str, Any]:
    """For ``GluonTemplate.lower``."""
    m, n = call.score_graph.graph_module.graph.find_nodes(op="placeholder")[3:5]
    return {
        "config": config,
        # In 64 bits, a thread's lookups are constant offsets from one address.
        "WIDE_SCORE_INDICES": _only_looks_up(m) and _only_looks_up(n),
        "call_sizes": [tiles, steps],
        "num_warps": 4,
        "max_registers": config.launch_registers,
        "STEP": config.step,
        "HAS_SINKS": config.has_sinks,
        "HAS_DROPOUT": config.dropout is not None,
        "RESIDENT": config.resident,
        "PROGRAMS": config.resident // config.multiprocessors,
        "LIFETIME": config.lifetime,
    }


def _is_hopper(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device) == (9, 0)


def readable_by_tma(x: TensorBox) -> bool:
    """Whether the copy engine can be shown to take the layout of ``x``, which this freezes."""
    sizevars = V.graph.sizevars
    multiple = _TMA_ALIGNMENT // x.get_dtype().itemsize
    *strides, last_stride = [
        sizevars.simplify(stride)
        for size, stride in zip(x.get_size(), freeze_irnodes(x).get_stride())
        if size != 1
    ]
    counts = [*strides, sizevars.simplify(x.get_layout().offset)]
    # A part of a concatenation has an offset that its own layout does not show.
    layout = getattr(V.graph.try_get_buffer(x.get_name()), "layout", None)
    if isinstance(layout, NonOwningLayout):
        counts.append(sizevars.simplify(layout.view.get_layout().offset))
    return (
        last_stride == 1
        and 0 not in strides
        and x.get_name() not in V.graph.unaligned_buffers
        and all(
            sizevars.statically_known_multiple_of(count, multiple) for count in counts
        )
    )


def contiguous_copy(x: TensorBox) -> TensorBox:
    return freeze_irnodes(ExternKernel.copy_input(x))


def for_tma(x: TensorBox) -> TensorBox:
    return x if readable_by_tma(x) else contiguous_copy(x)


def block_tables(tables: Sequence[TensorBox | None]) -> list[TensorBox]:
    """The counts and lists of partial, then full blocks. Absent ones get unread stand-ins."""
    tables = tables if tables[2] is not None else 2 * list(tables[:2])
    return freeze_irnodes(maybe_realize(list(tables)))


def _is_ragged(length: sympy.Expr, block_size: int) -> bool:
    """Whether a tile may reach past the end. It adds no guard, so lengths can change freely."""
    sizevars = V.graph.sizevars
    is_one_block = sizevars.statically_known_leq(length, block_size)
    unit = min(2 * ROWS, block_size) if is_one_block else block_size
    return not sizevars.statically_known_multiple_of(length, unit)


@dataclasses.dataclass(frozen=True)
class HopperCall:
    """``mods`` are the lowered mask_mod and score_mod."""

    query: TensorBox
    key: TensorBox
    value: TensorBox
    block_size: tuple[Any, Any]
    scale: float
    mask_graph: Subgraph
    score_graph: Subgraph
    mods: tuple[ComputedBuffer, ComputedBuffer]
    kernel_options: dict[str, Any]

    @property
    def head_dims(self) -> tuple[int, ...]:
        sizes = self.query.get_size()[3], self.value.get_size()[3]
        return tuple(map(V.graph.sizevars.guard_int, sizes))

    @property
    def blocks(self) -> tuple[int, ...]:
        return tuple(map(V.graph.sizevars.guard_int, self.block_size))

    @property
    def multiprocessors(self) -> int:
        return DeviceProperties.create(self.query.get_device()).multi_processor_count

    @property
    def is_deterministic(self) -> bool:
        return is_deterministic() or "DETERMINISTIC" in self.kernel_options

    @property
    def has_mask_mod(self) -> bool:
        return not hides_nothing(self.mask_graph)

    @property
    def has_score_mod(self) -> bool:
        # Without one the kernels scale after taking the maximum, which needs a positive scale.
        is_identity = is_trivial_score_graph(self.score_graph.graph_module)
        return not is_identity or self.scale <= 0

    def refusal(self, is_backward: bool = False) -> str | None:
        """Why the kernels cannot serve this call, if they cannot."""
        dtypes = [x.get_dtype() for x in (self.query, self.key, self.value)]
        tile_options = [
            name
            for name in self.kernel_options
            if any(word in name for word in _TRITON_TILE_OPTIONS)
        ]
        if not _is_hopper(self.query.get_device()):
            return "it needs an NVIDIA GPU of compute capability 9.0"
        is_fp8 = dtypes == 3 * [torch.float8_e4m3fn] and not is_backward
        if not is_fp8 and dtypes not in (3 * [torch.bfloat16], 3 * [torch.float16]):
            return (
                "query, key and value must be all bfloat16 or all float16, "
                f"or in the forward all float8_e4m3fn, not {dtypes}"
            )
        unit = _TMA_ALIGNMENT // dtypes[0].itemsize
        if any(dim % unit or not 0 < dim <= LARGEST_HEAD for dim in self.head_dims):
            return f"the head dimensions must be multiples of {unit} up to {LARGEST_HEAD}, not {self.head_dims}"
        if any(size % ROWS for size in self.blocks):
            return (
                f"the mask's BLOCK_SIZE must be a multiple of {ROWS}, not {self.blocks}"
            )
        if 0 in (*self.query.get_size(), *self.key.get_size()):
            return "the query or the key is empty"
        if tile_options:
            return f"it sets its own tiles, but kernel_options has {tile_options}"
        if V.graph.cpp_wrapper and is_backward:
            return "its backward does not support the C++ wrapper"
        return None

    def check(self, is_backward: bool = False) -> None:
        if reason := self.refusal(is_backward):
            raise NotImplementedError(
                f"BACKEND='HOPPER' cannot serve this call: {reason}. "
                "Leave BACKEND out to use the Triton kernels."
            )

    def problem(self, tables: Sequence[TensorBox | None]) -> Problem:
        options = self.kernel_options
        dropout = options.get("DROPOUT_THRESHOLD", 0), options.get("DROPOUT_SCALE", 1.0)
        return Problem(
            multiprocessors=self.multiprocessors,
            qk_dim=self.head_dims[0],
            v_dim=self.head_dims[1],
            scale=float(self.scale),
            item_bytes=self.query.get_dtype().itemsize,
            has_mask_mod=self.has_mask_mod,
            has_score_mod=self.has_score_mod,
            has_full_blocks=tables[2] is not None,
            q_block=self.blocks[0],
            kv_block=self.blocks[1],
            ragged_q=_is_ragged(self.query.get_size()[2], self.blocks[0]),
            ragged_kv=_is_ragged(self.key.get_size()[2], self.blocks[1]),
            has_sinks="SINKS" in options,
            dropout=dropout if "DROPOUT_KEYS" in options else None,
        )
