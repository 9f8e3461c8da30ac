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
from torch.nn.attention._mod_reads import operands_read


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
        tensors = [x for x in (*self.inputs, *arguments) if isinstance(x, Tensor)]
        device = tensors[-1].device if tensors else torch.device("cpu")
        # A function can also be asked about one pair, by Python integers.
        registers = [
            x if isinstance(x, Tensor) else torch.full((), x, device=device)
            for x in arguments
        ]
        registers += self.inputs
        for operation, encoded_args, encoded_kwargs in steps:
            args = [decode(arg, registers, device) for arg in encoded_args]
            kwargs = {k: decode(arg, registers, device) for k, arg in encoded_kwargs}
            if operation == LOOKUP:
                registers.append(self._lookup(encoded_args[0][1], *args))
            else:
                registers.append(apply(operation, args, kwargs))
        return decode(result, registers, device)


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


def decode(arg: Any, registers: list[Any], device: torch.device) -> Any:
    if not isinstance(arg, tuple):
        return arg
    tag = arg[0]
    if tag == "register":
        return registers[arg[1]]
    if tag == "list":
        return [decode(item, registers, device) for item in arg[1:]]
    if tag == "device":
        return device
    if tag == "torch":
        return getattr(torch, arg[1])
    if tag == "float":
        return float(arg[1])
    return bool(arg[1]) if tag == "bool" else arg[1]


def aten_operator(operation: str) -> Any:
    _, name, overload = operation.split(".")
    return getattr(getattr(torch.ops.aten, name), overload)


def apply(operation: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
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
    return aten_operator(operation)(*args, **kwargs)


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


def reads_argument(program: Program, position: int) -> bool:
    """Whether the value of an argument matters, and not only its dtype and device."""
    _, steps, result = program
    register = ("register", position)
    for operation, args, kwargs in steps:
        name = operation.split(".")[1] if "." in operation else operation
        if register in arguments_of((operation, operands_read(name, args), kwargs)):
            return True
    return result == register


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


def without_last_inputs(program: Program, kept: int, dropped: int) -> Program | None:
    """The program of the first ``kept`` inputs alone, or None if it reads one of the others."""
    first = program[0] + kept
    read = [arg for step in program[1] for arg in arguments_of(step)]
    if any(("register", first + k) in read for k in range(dropped)):
        return None

    def renumber(part: Any) -> Any:
        if not isinstance(part, tuple):
            return part
        if part[:1] == ("register",) and part[1] >= first:
            return "register", part[1] - dropped
        return tuple(map(renumber, part))

    return renumber(program)
