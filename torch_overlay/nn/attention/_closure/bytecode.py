"""What a piece of bytecode does with the values that it can reach.

A summary is a list of steps. Step ``k`` writes register ``k + 1``, and register 0 stands for
any value that the summary does not follow:

    ("variable", name)          ("attribute", register, name)
    ("global", name)            ("item", register, register)
    ("constant", int or str)    ("call", register, registers, keyword names)
    ("nested", code)            ("import", name)
    ("escape", register)        ("any_attribute",)

A value *escapes* where the summary loses sight of it. Whatever an unknown instruction finds on
the stack escapes, so a new version of Python makes a summary less exact, but not wrong.
"""

import collections
import dis
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any, NamedTuple


UNKNOWN = 0

_NO_EFFECT = frozenset(
    "RESUME NOP PRECALL PUSH_NULL EXTENDED_ARG COPY_FREE_VARS MAKE_CELL DELETE_FAST".split()
)
_OPERATORS = ("BINARY_", "INPLACE_", "UNARY_", "BUILD_", "COMPARE_OP", "IS_OP")
_SUBSCRIPT = ("BINARY_OP", "[]")
_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_METHOD")
_VARIABLE_OPCODES = frozenset([*dis.haslocal, *dis.hasfree])
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Summary(NamedTuple):
    steps: tuple[tuple[Any, ...], ...]
    result: int  # the register that the code returns


def _instructions(code: types.CodeType) -> Iterator[tuple[str, Any, Any]]:
    """Each one's name, value and stack effect, in terms that all versions of Python share."""
    for instruction in dis.get_instructions(code):
        name, value = instruction.opname, instruction.argval
        if instruction.is_jump_target:
            yield "JOIN", None, None
        if name in _NO_EFFECT:
            continue
        if instruction.opcode in _VARIABLE_OPCODES:
            # One instruction may be two, as in STORE_FAST_LOAD_FAST.
            verbs = [w for w in name.split("_") if w in ("LOAD", "STORE", "DELETE")]
            for verb, variable in zip(verbs, value if len(verbs) > 1 else [value]):
                yield verb, variable, None
        elif name == "KW_NAMES":
            yield name, code.co_consts[instruction.arg or 0], None
        elif name == "BINARY_SUBSCR" or (name, instruction.argrepr) == _SUBSCRIPT:
            yield "ITEM", None, None
        elif name.startswith(_OPERATORS):
            yield (
                "OPERATOR",
                None,
                dis.stack_effect(instruction.opcode, instruction.arg),
            )
        else:
            yield name, value, instruction.opcode in dis.hasname


class _Reader:
    def __init__(self, code: types.CodeType) -> None:
        self.steps: dict[tuple[Any, ...], int] = {}
        self.stack: list[int] = []  # the top of the real one
        self.returned: list[int] = []
        self.keywords: tuple[str, ...] = ()
        self.last_constant: Any = None

        instructions = list(_instructions(code))
        stores = collections.Counter(
            v for name, v, _ in instructions if name == "STORE"
        )
        inputs = [*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]]
        if "super" in code.co_names and inputs:
            self.escape(self.step("variable", inputs[0]))
        stores.update([*inputs, *code.co_freevars, *code.co_cellvars])
        # Only a variable that is assigned once stands for one value.
        self.rebound = {name for name, count in stores.items() if count > 1}
        self.variables: dict[str, int] = {}
        for name in (*inputs, *code.co_freevars):
            if name in self.rebound:
                self.escape(self.step("variable", name))
        self.inputs = {*inputs, *code.co_freevars}
        for instruction in instructions:
            self.read(*instruction)

    def step(self, *step: Any) -> int:
        return self.steps.setdefault(step, len(self.steps) + 1)

    def escape(self, *registers: int) -> None:
        for register in registers:
            if register != UNKNOWN:
                self.step("escape", register)

    def pop(self, count: int) -> list[int]:
        return [self.stack.pop() if self.stack else UNKNOWN for _ in range(count)][::-1]

    def load(self, name: str) -> int:
        if name in self.inputs and name not in self.rebound:
            return self.step("variable", name)
        if name not in self.variables:  # a loop may assign it further down
            self.rebound.add(name)
        return self.variables.get(name, UNKNOWN)

    def read(self, name: str, value: Any, detail: Any) -> None:
        push = self.stack.append
        if name == "LOAD":
            push(self.load(value))
        elif name == "STORE" and value not in self.rebound:
            (self.variables[value],) = self.pop(1)
        elif name in ("LOAD_GLOBAL", "LOAD_NAME"):
            push(self.step("global", value))
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            self.last_constant = value
            if isinstance(value, types.CodeType):
                self.step("nested", value)
            push(self.step("constant", value) if type(value) in (int, str) else UNKNOWN)
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            push(self.step("attribute", *self.pop(1), value))
        elif name == "ITEM":
            push(self.step("item", *self.pop(2)))
        elif name == "OPERATOR":
            self.escape(*self.pop(1 - detail))
            push(UNKNOWN)
        elif name == "KW_NAMES":
            self.keywords = value
        elif name in _CALLS:
            if name.endswith("_KW"):
                self.keywords = self.last_constant
                self.pop(1)
            function, *arguments = self.pop(1 + value)
            push(self.step("call", function, tuple(arguments), self.keywords))
            self.keywords = ()
        else:
            self.read_unfollowed(name, value, detail)

    def read_unfollowed(self, name: str, value: Any, names_something: Any) -> None:
        if name in ("RETURN_VALUE", "RETURN_CONST"):
            self.returned += self.pop(1) if name == "RETURN_VALUE" else [UNKNOWN]
        elif name == "POP_TOP" or name.endswith(("IF_NONE", "IF_NOT_NONE")):
            self.pop(1)
        elif name == "IMPORT_NAME":
            self.step("import", value)
        elif name == "MATCH_CLASS":
            self.step("any_attribute")
        elif names_something:
            self.step("attribute", UNKNOWN, value)
        self.escape(*self.pop(len(self.stack)))


@functools.lru_cache(maxsize=1024)
def summarize(code: types.CodeType) -> Summary:
    reader = _Reader(code)
    if len(reader.returned) == 1 and not code.co_flags & _SUSPENDS:
        return Summary(tuple(reader.steps), reader.returned[0])
    reader.escape(*reader.returned)
    return Summary(tuple(reader.steps), UNKNOWN)
