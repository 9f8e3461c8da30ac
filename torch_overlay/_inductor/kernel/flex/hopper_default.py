"""When FlexAttention takes the Hopper kernels without being asked."""

import logging
import math
from collections.abc import Sequence

from torch._inductor import config
from torch._inductor.ir import ComputedBuffer, Loops
from torch._inductor.virtualized import V
from torch.utils._triton import get_triton_version

from .hopper_common import HopperCall, readable_by_tma, TILE


log = logging.getLogger(__name__)

# Gluon is experimental, and changes from one release to the next.
_TRITON_RELEASES = ((3, 6), (3, 9))
# These say nothing of how to tile, or are promises that the Hopper kernels do without.
_NEUTRAL_OPTIONS = frozenset(
    """BLOCKS_ARE_CONTIGUOUS FLOAT32_PRECISION IS_DIVISIBLE OUTPUT_LOGSUMEXP OUTPUT_MAX
    PRESCALE_QK ROWS_GUARANTEED_SAFE WRITE_DQ""".split()
)
# Inductor's code for these is known to compile as Gluon.
_KNOWN_OPS = frozenset(
    """abs add atan bitwise_and bitwise_left_shift bitwise_not bitwise_or
    bitwise_right_shift bitwise_xor ceil constant cos eq erf exp exp2 expm1 floor
    floordiv fmod ge gt index_expr indirect_indexing isinf isnan le load log log10 log1p
    log2 logical_and logical_not logical_or logical_xor lt maximum minimum mod mul ne
    neg pow reciprocal relu remainder round rsqrt sigmoid sign signbit sin sqrt sub tanh
    to_dtype truediv trunc truncdiv where""".split()
)
# Pairs of a query and a key, over the batch and the heads. The Hopper kernels take two more
# launches, which a smaller call does not repay unless a CUDA graph makes them.
_MIN_PAIRS = 2**29
_MIN_PAIRS_IN_CUDA_GRAPH = 2**26


def _unknown_ops(subgraphs: Sequence[ComputedBuffer]) -> list[str]:
    bodies = [buffer.data for buffer in subgraphs if isinstance(buffer.data, Loops)]
    used = {op for body in bodies for op in body.inner_fn_opcount().used_ops}
    return sorted(used - _KNOWN_OPS)


def _too_small(call: HopperCall, is_backward: bool) -> str | None:
    # Either kernel is right at any size, so this adds no guard.
    hints = V.graph.sizevars.optimization_hints
    batch, heads, q_length, _ = hints(call.query.get_size())
    _, kv_heads, kv_length, _ = hints(call.key.get_size())
    held_heads, held = (kv_heads, kv_length) if is_backward else (heads, q_length)
    min_pairs = _MIN_PAIRS_IN_CUDA_GRAPH if config.triton.cudagraphs else _MIN_PAIRS
    if min(q_length, kv_length) < TILE:
        return f"there are fewer than {TILE} queries or keys"
    if batch * heads * q_length * kv_length < min_pairs:
        return "the call is too small to repay its extra launches"
    if batch * held_heads * math.ceil(held / TILE) < call.multiprocessors:
        return "it would leave multiprocessors idle"
    return None


def _objection(call: HopperCall, gradients: Sequence[ComputedBuffer]) -> str | None:
    if not config.flex_attention_hopper:
        return "torch._inductor.config.flex_attention_hopper is off"
    if refusal := call.refusal():
        return refusal
    if get_triton_version() not in _TRITON_RELEASES:
        return "it has not been tried with this release of Triton"
    if options := sorted(call.kernel_options.keys() - _NEUTRAL_OPTIONS):
        return f"kernel_options has {options}, which are for the Triton kernel"
    if too_small := _too_small(call, is_backward=bool(gradients)):
        return too_small
    if not all(map(readable_by_tma, (call.query, call.key, call.value))):
        return "the query, key or value is not aligned to 16 bytes, or repeats its rows"
    if len(gradients) > 1:
        return "a captured tensor needs a gradient, which it finds less accurately"
    if ops := _unknown_ops([*call.mods, *gradients]):
        return f"it has not been tried with {ops} in a mask_mod or score_mod"
    return None


def takes_hopper(
    call: HopperCall, backend: str, gradients: Sequence[ComputedBuffer] = ()
) -> bool:
    """``gradients`` are given for the backward: the score's, then the captured tensors'."""
    if backend == "AUTO":
        objection = _objection(call, gradients)
        reason = "it serves this call and is faster"
    else:
        objection = None if backend == "HOPPER" else f"BACKEND is {backend!r}"
        reason = "BACKEND asks for it"
    direction = "backward" if gradients else "forward"
    if objection:
        message = "FlexAttention's %s takes the Triton kernel, not the Hopper one: %s"
    else:
        message = "FlexAttention's %s takes the Hopper kernel: %s"
    log.info(message, direction, objection or reason)
    return not objection
