"""When FlexAttention takes the Hopper kernels without being asked."""

import logging
from collections.abc import Sequence

from torch._inductor import config
from torch._inductor.ir import ComputedBuffer, Loops
from torch._inductor.kernel.flex.call_facts import (
    EXTRA_OPTIONS,
    NEUTRAL_OPTIONS,
)
from torch._inductor.virtualized import V
from torch.utils._triton import get_triton_version

from .call import HopperCall, readable_by_tma


log = logging.getLogger(__name__)

# Gluon is experimental, and changes from one release to the next.
_TRITON_RELEASES = ((3, 6), (3, 9))
# Inductor's code for these is known to compile as Gluon.
_KNOWN_OPS = frozenset(
    """abs add atan bitwise_and bitwise_left_shift bitwise_not bitwise_or
    bitwise_right_shift bitwise_xor ceil constant cos eq erf exp exp2 expm1 floor
    floordiv fmod ge gt index_expr indirect_indexing isinf isnan le load log log10 log1p
    log2 logical_and logical_not logical_or logical_xor lt maximum minimum mod mul ne
    neg pow reciprocal relu remainder round rsqrt sigmoid sign signbit sin sqrt sub tanh
    to_dtype truediv trunc truncdiv where""".split()
)
# Roles get each argument through shared memory, of which the backward has little left.
_MAX_CAPTURES = 16
_MIN_LENGTH = 128
# Pairs of a query and a key, over the batch and the heads.
_MIN_PAIRS = 2**26


def _unknown_ops(subgraphs: Sequence[ComputedBuffer]) -> list[str]:
    bodies = [buffer.data for buffer in subgraphs if isinstance(buffer.data, Loops)]
    used = {op for body in bodies for op in body.inner_fn_opcount().used_ops}
    return sorted(used - _KNOWN_OPS)


def _count_captures(call: HopperCall) -> int:
    graphs = (mod.graph_module.graph for mod in (call.mask_graph, call.score_graph))
    # The others are the score, and each mod's four indices.
    return sum(len(graph.find_nodes(op="placeholder")) for graph in graphs) - 9


def _too_small(call: HopperCall) -> str | None:
    """Goes by static sizes alone: a cached graph serves every value of a symbolic one."""
    batch, heads, q_length, _ = call.query.get_size()
    kv_length = call.key.get_size()[2]
    is_less = V.graph.sizevars.statically_known_lt
    if is_less(q_length, _MIN_LENGTH) or is_less(kv_length, _MIN_LENGTH):
        return f"there are fewer than {_MIN_LENGTH} queries or keys"
    if call.is_deterministic:
        return None  # A row's result must not depend on the size of its batch.
    if is_less(batch * heads * q_length * kv_length, _MIN_PAIRS):
        return "the call is too small to repay its extra launches"
    keys = call.key.get_size()[0] * kv_length
    if call.key.get_dtype().itemsize == 1 and is_less(16 * batch * q_length, keys):
        return "float8 values are transposed first, which so few queries do not repay"
    return None


def _objection(call: HopperCall, gradients: Sequence[ComputedBuffer]) -> str | None:
    if not config.flex_attention_hopper:
        return "torch._inductor.config.flex_attention_hopper is off"
    if refusal := call.refusal(is_backward=bool(gradients)):
        return refusal
    if get_triton_version() not in _TRITON_RELEASES:
        return "it has not been tried with this release of Triton"
    if options := sorted(call.kernel_options.keys() - NEUTRAL_OPTIONS - EXTRA_OPTIONS):
        return f"kernel_options has {options}, which are for the Triton kernel"
    if too_small := _too_small(call):
        return too_small
    is_fp8 = call.value.get_dtype().itemsize == 1  # Its values are copied anyway.
    if not all(map(readable_by_tma, (call.query, call.key, call.value)[: 3 - is_fp8])):
        return "the query, key or value is not aligned to 16 bytes, or repeats its rows"
    if len(gradients) > 1 and min(call.head_dims) > 192:
        return (
            "heads this wide leave no shared memory to sum a captured tensor's gradient"
        )
    if gradients and _count_captures(call) > _MAX_CAPTURES:
        return f"the mods capture over {_MAX_CAPTURES} tensors and sizes"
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
