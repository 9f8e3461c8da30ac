"""Which calls the Hopper kernels serve, and what their two lowerings share."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import sympy

import torch
from torch._inductor.codegen.gluon_template import GluonTemplate
from torch._inductor.ir import ComputedBuffer, ExternKernel, Loops, Subgraph, TensorBox
from torch._inductor.kernel.flex.common import (
    freeze_irnodes,
    load_flex_template,
    maybe_realize,
)
from torch._inductor.kernel.flex.flex_flash_attention import is_trivial_score_graph
from torch._inductor.utils import triton_type
from torch._inductor.virtualized import V


TILE = 128
# Three warpgroups share a multiprocessor's 65,536 registers.
MAX_REGISTERS = 168
_HEAD_DIMS = ((64, 64), (128, 128), (192, 128))
_TRITON_TILE_OPTIONS = ("BLOCK_", "num_stages", "num_warps")
_TMA_ALIGNMENT = 16
# The only GPU trial of these timed out, as did that of dynamic shapes. The cause is not known.
_UNPROVEN_OPS = frozenset(
    "exp2 log1p maximum minimum relu remainder sigmoid sqrt".split()
)


def load_template(name: str, grid: Any) -> GluonTemplate:
    source = load_flex_template("hopper_common") + load_flex_template(name)
    return GluonTemplate(name=f"flex_{name}", grid=grid, source=source)


def _is_hopper(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device) == (9, 0)


def _readable_by_tma(x: TensorBox) -> bool:
    sizevars = V.graph.sizevars
    multiple = _TMA_ALIGNMENT // x.get_dtype().itemsize
    *strides, last_stride = map(sizevars.simplify, x.get_stride())
    return (
        last_stride == 1
        and 0 not in strides
        and x.get_name() not in V.graph.unaligned_buffers
        and all(
            sizevars.statically_known_multiple_of(count, multiple)
            for count in [*strides, sizevars.simplify(x.get_layout().offset)]
        )
    )


def contiguous_copy(x: TensorBox) -> TensorBox:
    return freeze_irnodes(ExternKernel.copy_input(x))


def for_tma(x: TensorBox) -> TensorBox:
    """``x``, or a copy if the copy engine cannot be shown to take its layout."""
    return x if _readable_by_tma(freeze_irnodes(x)) else contiguous_copy(x)


def block_tables(tables: Sequence[TensorBox | None]) -> list[TensorBox]:
    """The counts and lists of partial, then full blocks. Absent ones get unread stand-ins."""
    tables = tables if tables[2] is not None else 2 * list(tables[:2])
    return freeze_irnodes(maybe_realize(list(tables)))


def _is_ragged(length: sympy.Expr, block_size: int) -> bool:
    """Whether a tile may reach past the end. It adds no guard, so lengths can change freely."""
    sizevars = V.graph.sizevars
    is_one_block = sizevars.statically_known_leq(length, block_size)
    unit = TILE if is_one_block else block_size
    return not sizevars.statically_known_multiple_of(length, unit)


def _unproven_ops(mods: Sequence[ComputedBuffer]) -> list[str]:
    bodies = [mod.data for mod in mods if isinstance(mod.data, Loops)]
    used = {op for body in bodies for op in body.inner_fn_opcount().used_ops}
    return sorted(used & _UNPROVEN_OPS)


@dataclasses.dataclass(frozen=True)
class HopperCall:
    query: TensorBox
    key: TensorBox
    value: TensorBox
    block_size: tuple[Any, Any]
    scale: float
    score_graph: Subgraph
    kernel_options: dict[str, Any]

    @property
    def head_dims(self) -> tuple[int, ...]:
        sizes = self.query.get_size()[3], self.value.get_size()[3]
        return tuple(map(V.graph.sizevars.guard_int, sizes))

    @property
    def blocks(self) -> tuple[int, ...]:
        return tuple(map(V.graph.sizevars.guard_int, self.block_size))

    @property
    def has_score_mod(self) -> bool:
        # Without one the kernels scale after taking the maximum, which needs a positive scale.
        is_identity = is_trivial_score_graph(self.score_graph.graph_module)
        return not is_identity or self.scale <= 0

    def refusal(self, mods: Sequence[ComputedBuffer]) -> str | None:
        """Why the kernels cannot serve this call, if they cannot."""
        dtypes = [x.get_dtype() for x in (self.query, self.key, self.value)]
        tile_options = [
            name
            for name in self.kernel_options
            if any(word in name for word in _TRITON_TILE_OPTIONS)
        ]
        if not _is_hopper(self.query.get_device()):
            return "it needs an NVIDIA GPU of compute capability 9.0"
        if dtypes not in (3 * [torch.bfloat16], 3 * [torch.float16]):
            return f"query, key and value must be all bfloat16 or all float16, not {dtypes}"
        if self.head_dims not in _HEAD_DIMS:
            return f"the head dimensions of query and value must be one of {_HEAD_DIMS}, not {self.head_dims}"
        if any(size % TILE for size in self.blocks):
            return (
                f"the mask's BLOCK_SIZE must be a multiple of {TILE}, not {self.blocks}"
            )
        if tile_options:
            return f"it sets its own tiles, but kernel_options has {tile_options}"
        if V.graph.cpp_wrapper:
            return "it does not support the C++ wrapper or AOTInductor"
        sizes = [*self.query.get_size(), *self.key.get_size()]
        if not all(V.graph.sizevars.simplify(size).is_number for size in sizes):
            return "it does not take dynamic shapes yet, so compile with dynamic=False"
        if unproven := _unproven_ops(mods):
            return f"it does not take {unproven} in a mask_mod or score_mod yet"
        return None

    def check(self, mods: Sequence[ComputedBuffer]) -> None:
        if reason := self.refusal(mods):
            raise NotImplementedError(
                f"BACKEND='HOPPER' cannot serve this call: {reason}. "
                "Leave BACKEND out to use the Triton kernels."
            )

    def constants(self) -> dict[str, Any]:
        """Those that the functions of hopper_common.py.jinja need in either direction."""
        return {
            "DTYPE": triton_type(self.query.get_dtype()),
            "QK_DIM": self.head_dims[0],
            "V_DIM": self.head_dims[1],
            "SM_SCALE": float(self.scale),
            "HAS_SCORE_MOD": self.has_score_mod,
            "RAGGED_Q": _is_ragged(self.query.get_size()[2], self.blocks[0]),
            "RAGGED_KV": _is_ragged(self.key.get_size()[2], self.blocks[1]),
        }
