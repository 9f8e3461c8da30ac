"""The operands whose values an operation ignores, for every analysis of a mask_mod or score_mod."""

from collections.abc import Sequence
from typing import Any


# These take the dtype, device or shape of their first operand.
FACTORIES = (
    *("new_empty", "new_full", "new_ones", "new_tensor", "new_zeros"),
    *("empty_like", "full_like", "ones_like", "zeros_like"),
)
# These give their first operand the dtype, device or shape of their second.
CASTS = ("to", "type_as")
_RESHAPES = ("expand_as", "reshape_as", "view_as")


def operands_read(operation: str, operands: Sequence[Any]) -> Sequence[Any]:
    """``operation`` is the bare name of a function, a method or an operator."""
    if operation in FACTORIES:
        return operands[1:]
    if operation in CASTS or operation in _RESHAPES:
        return [*operands[:1], *operands[2:]]
    return operands
