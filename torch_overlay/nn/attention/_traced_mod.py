"""A mask_mod or score_mod as data: a list of tensor operations, and the tensors they read.

A *program* is a tuple ``(num_arguments, steps, result)`` of nothing but tuples, strings,
integers and None, so it can be compared, guarded on and stored. Its registers are the
function's arguments, then the captured inputs, then the result of each step. A step is
``(operation, args, kwargs)``, where an argument is None, an integer or a tagged tuple:

    ("register", 3)     ("list", ...)       ("float", "0.5")    ("bool", 1)
    ("str", "floor")    ("torch", "int32")  ("device",)

Saved masks and exported programs hold programs, so the format can only be extended.
"""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor


Program: TypeAlias = tuple[int, tuple[Any, ...], Any]

LOOKUP = "aten.index.Tensor"
CONSTANT = "tensor"
SIZE = "aten.sym_size.int"
# For sizes, which are Python integers.
SCALAR_OPERATIONS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "truediv": operator.truediv,
    "mod": operator.mod,
    "neg": operator.neg,
    "getitem": operator.getitem,
    "sym_float": torch.sym_float,
    "sym_max": torch.sym_max,
    "sym_min": torch.sym_min,
}

# No other string is allowed, which rules out every operator that names a file.
_STRINGS = {"floor", "trunc", "left", "right", "none", "tanh"}
_PRIVATE_OPERATORS = {"_to_copy", "_unsafe_view", "_local_scalar_dense"}


class TracedMod:
    """Replays a program. Dynamo, vmap and autograd see the operations of the original."""

    def __init__(self, program: Program, inputs: Sequence[Any]) -> None:
        self.program = program
        self.inputs = tuple(inputs)

    def _lookup(
        self, source_register: int, source: Tensor, indices: list[Any]
    ) -> Tensor:
        # FlexAttention recognises a lookup by its __getitem__.
        return source[tuple([slice(None) if i is None else i for i in indices])]

    def replay(self, *arguments: Tensor) -> Tensor:
        _, steps, result = self.program
        registers = [*arguments, *self.inputs]
        device = arguments[-1].device
        for operation, encoded_args, encoded_kwargs in steps:
            args = [_decode(arg, registers, device) for arg in encoded_args]
            kwargs = {k: _decode(arg, registers, device) for k, arg in encoded_kwargs}
            if operation == LOOKUP:
                registers.append(self._lookup(encoded_args[0][1], *args))
            else:
                registers.append(_apply(operation, args, kwargs))
        return _decode(result, registers, device)


class TracedMaskMod(TracedMod):
    def __call__(self, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return self.replay(b, h, q_idx, kv_idx)


class TracedScoreMod(TracedMod):
    def __call__(
        self, score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor
    ) -> Tensor:
        return self.replay(score, b, h, q_idx, kv_idx)


def bind(program: Program, inputs: Sequence[Any]) -> TracedMod:
    return (TracedMaskMod if program[0] == 4 else TracedScoreMod)(program, inputs)


def _decode(arg: Any, registers: list[Any], device: torch.device) -> Any:
    if not isinstance(arg, tuple):
        return arg
    tag = arg[0]
    if tag == "register":
        return registers[arg[1]]
    if tag == "list":
        return [_decode(item, registers, device) for item in arg[1:]]
    if tag == "device":
        return device
    if tag == "torch":
        return getattr(torch, arg[1])
    if tag == "float":
        return float(arg[1])
    return bool(arg[1]) if tag == "bool" else arg[1]


def _aten_operator(operation: str) -> Any:
    _, name, overload = operation.split(".")
    return getattr(getattr(torch.ops.aten, name), overload)


def _apply(operation: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if operation == SIZE:
        return args[0].size(args[1])
    if operation == CONSTANT:
        is_scalar = not isinstance(args[0], list)
        return (
            torch.full((), *args, **kwargs)
            if is_scalar
            else torch.tensor(*args, **kwargs)
        )
    if operation in SCALAR_OPERATIONS:
        return SCALAR_OPERATIONS[operation](*args)
    return _aten_operator(operation)(*args, **kwargs)


def _flat_arguments(args: Sequence[Any]) -> Iterator[Any]:
    for arg in args:
        if isinstance(arg, tuple) and arg[0] == "list":
            yield from _flat_arguments(arg[1:])
        else:
            yield arg


def arguments_of(step: tuple[Any, ...]) -> list[Any]:
    """A step's encoded arguments, with lists and keywords flattened."""
    _, args, kwargs = step
    return list(_flat_arguments([*args, *[arg for _, arg in kwargs]]))


def _is_plain_operation(operation: str) -> bool:
    if operation == CONSTANT or operation in SCALAR_OPERATIONS:
        return True
    namespace, name, _ = operation.split(".")
    is_public = not name.startswith("_") or name in _PRIVATE_OPERATORS
    return (
        namespace == "aten"
        and is_public
        and isinstance(_aten_operator(operation), torch._ops.OpOverload)
    )


def _is_plain_argument(arg: Any, num_registers: int) -> bool:
    if arg is None or type(arg) is int or arg == ("device",):
        return True
    tag, value = arg
    if tag == "register":
        return type(value) is int and 0 <= value < num_registers
    if tag == "torch":
        kinds = (torch.dtype, torch.layout, torch.memory_format)
        return isinstance(vars(torch).get(value), kinds)
    return value in _STRINGS if tag == "str" else tag in ("float", "bool")


def check_program(program: Program, num_inputs: int) -> None:
    """Refuses anything but tensor arithmetic, so that a program from a file is harmless."""
    step: Any = program
    try:
        num_arguments, steps, result = program
        registers = num_arguments + num_inputs
        for step in (*steps, (CONSTANT, (result,), ())):
            if not _is_plain_operation(step[0]) or not all(
                _is_plain_argument(arg, registers) for arg in arguments_of(step)
            ):
                break
            registers += 1
        else:
            return
    except (AttributeError, IndexError, TypeError, ValueError):
        pass
    raise ValueError(
        f"{step!r:.200} is not a tensor operation that a mask_mod can hold"
    )


def reads_argument(program: Program, position: int) -> bool:
    """Whether the value of an argument matters, and not only its dtype and device."""
    _, steps, result = program
    register = ("register", position)
    return result == register or any(
        register in arguments_of(step)
        for step in steps
        if not (step[0].startswith("aten.new_") or "_like." in step[0])
    )


def indexed_dims(program: Program, input_index: int, position: int) -> list[int | None]:
    """For each use of an input, the dimension that it looks up by that very argument, or None."""
    source, index = ("register", program[0] + input_index), ("register", position)
    dims: list[int | None] = []
    for step in program[1]:
        if source in arguments_of(step):
            is_lookup = step[0] == LOOKUP and step[1][0] == source
            indices = step[1][1][1:] if is_lookup else ()
            is_direct = indices.count(index) == 1 and source not in indices
            dims.append(indices.index(index) if is_direct else None)
    return dims
