"""Recognises a score_mod that was written for the local positions of a shard.

Context parallelism once gave it no others, so correct code made up for that by itself.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn.attention._traced_mod import arguments_of, LOOKUP, Program


QUERY_ARGUMENT, KEY_ARGUMENT = 3, 4  # of a score_mod

_SHIFTS = ("aten.add.", "aten.sub.", "aten.rsub.")
_KEEP_A_POSITION = (*_SHIFTS, "aten.neg.", "aten._to_copy.")


def looks_up_shard(program: Program, inputs: Sequence[Any], length: int) -> bool:
    """Whether the query's position indexes a captured dimension of ``length`` entries."""
    shapes = {
        program[0] + k: tuple(x.shape)
        for k, x in enumerate(inputs)
        if isinstance(x, Tensor)
    }
    for register, (operation, args, _) in enumerate(
        program[1], program[0] + len(inputs)
    ):
        if operation == LOOKUP and args[0][1] in shapes:
            shape, indices = shapes[args[0][1]], args[1][1:]
            for index, size in zip(indices, shape):
                if index == ("register", QUERY_ARGUMENT) and size == length:
                    return True
            shapes[register] = shape[len(indices) :]
    return False


def offsets_of(program: Program, inputs: Sequence[Any]) -> list[Any]:
    """The numbers and captured scalars that are added to a position, or taken from one."""
    positions = [("register", QUERY_ARGUMENT), ("register", KEY_ARGUMENT)]
    offsets: list[Any] = []
    for register, step in enumerate(program[1], program[0] + len(inputs)):
        if not step[0].startswith(_KEEP_A_POSITION):
            continue
        if not any(arg in positions for arg in arguments_of(step)):
            continue
        positions.append(("register", register))
        for arg in step[1][:2] if step[0].startswith(_SHIFTS) else ():
            if isinstance(arg, int):
                offsets.append(arg)
            elif arg[0] == "float":
                offsets.append(float(arg[1]))
            elif arg[0] == "register" and 0 <= arg[1] - program[0] < len(inputs):
                offsets.append(inputs[arg[1] - program[0]])
    return offsets
