"""Separates a mask_mod or score_mod from the tensors that it captures.

    tensors, template = split_captures(mask_mod, kv_indices)
    same_function_of_other_tensors = template.fill([t.to("cuda") for t in tensors])

Both steps also work inside ``torch.compile``.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor
from torch.nn.attention._closure.rebuild import rebuild
from torch.nn.attention._closure.walk import walk
from torch.nn.attention._traced_mod import bind, Program, TracedMod


Mod: TypeAlias = Callable[..., Tensor]

_MAX_CACHED_PROGRAMS = 128
_programs: dict[Any, Program] = {}


class Template:
    """A function, as one of its tensors. Equal templates compute the same from the same tensors.

    With ``finds_hidden``, a function whose graph is opaque is called to find its other tensors.
    """

    def __init__(
        self, mod: Mod, score_dtype: torch.dtype | None, finds_hidden: bool
    ) -> None:
        self.mod = mod
        self.graph = walk(mod, 4 if score_dtype is None else 5)
        self.leaves = [node.value for node in self.graph.leaves]
        self._score_dtype = score_dtype
        self._needs_trace = finds_hidden and self.graph.is_opaque
        if self._needs_trace:
            from torch.nn.attention._mod_tracer import tensors_read

            leaves = [*self.leaves, *tensors_read(mod, score_dtype)]
            self.leaves = list({id(leaf): leaf for leaf in leaves}.values())
        self._count = len(self.leaves)

    def fill(self, leaves: Sequence[Any]) -> Mod:
        """The same function of other tensors: a copy where that is possible, or else its trace."""
        if torch.compiler.is_dynamo_compiling():
            return bind(_template_program(self, leaves), leaves)
        if all(new is old for new, old in zip(leaves, self.leaves)):
            return self.mod
        copy = rebuild(self.graph, leaves)
        if copy is not None and not self._needs_trace:
            return copy
        from torch.nn.attention._mod_tracer import UntraceableModError

        try:
            return bind(self.program(leaves), leaves)
        except UntraceableModError as error:
            if copy is not None and len(leaves) == len(self.graph.leaves):
                return copy
            if all(map(_has_same_values, leaves, self.leaves)):
                return self.mod  # flex_attention checks the device of its tensors
            return _unusable(str(error), self._score_dtype is not None)

    def program(self, leaves: Sequence[Any] | None = None) -> Program:
        """Raises UntraceableModError if the function is more than tensor operations."""
        from torch.nn.attention._mod_tracer import spec_of

        if self.is_traced():
            return self.mod.program  # type: ignore[attr-defined]
        specs = tuple(map(spec_of, self.leaves if leaves is None else leaves))
        if self.graph.is_opaque:
            return self._trace(specs)
        key = (self.graph.key, specs, self._score_dtype)
        if (program := _programs.get(key)) is None:
            if len(_programs) >= _MAX_CACHED_PROGRAMS:
                _programs.clear()
            program = _programs[key] = self._trace(specs)
        return program

    def _trace(self, specs: Sequence[Any]) -> Program:
        from torch.nn.attention._mod_tracer import (
            Substitution,
            trace_mod,
            UntraceableModError,
        )

        now = Template(self.mod, self._score_dtype, finds_hidden=False)
        if now.graph.key != self.graph.key:
            raise UntraceableModError("a value that it reads has changed since")
        old = [*now.leaves, *self.leaves[len(now) :]]
        count = 4 if self._score_dtype is None else 5

        def call(*args: Any) -> Tensor:
            arguments, new = args[:count], args[count:]
            copy = rebuild(now.graph, new)
            if copy is not None and not now.graph.is_opaque:
                return copy(*arguments)
            with Substitution(old, new) as substitution:
                return substitution.replace(self.mod(*arguments))

        return trace_mod(call, specs, self._score_dtype)

    def program_or_none(self) -> Program | None:
        from torch.nn.attention._mod_tracer import UntraceableModError

        try:
            return self.program()
        except UntraceableModError:
            return None

    def inputs_for(self, leaves: Sequence[Any]) -> Sequence[Any]:
        """What the program takes, given other leaves."""
        return leaves

    def is_traced(self) -> bool:
        """Whether the function is a program whose inputs are exactly the leaves."""
        mod: Any = self.mod
        is_program = issubclass(type(mod), TracedMod)
        return is_program and [*map(id, mod.inputs)] == [*map(id, self.leaves)]

    def __len__(self) -> int:
        return self._count

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Template) or len(self) != len(other):
            return False
        if self.graph.key == other.graph.key and not self.graph.is_opaque:
            return True
        program = self.program_or_none()
        return program is not None and program == other.program_or_none()

    def __hash__(self) -> int:
        return len(self)  # all that a function and its traced form share

    def __repr__(self) -> str:
        name = getattr(self.mod, "__name__", type(self.mod).__name__)
        if self.graph.is_opaque:
            return (
                f"<{name}, which cannot be looked into, so it equals no other mask's>"
            )
        return f"<{name} of {len(self)} tensors>"

    def __reduce__(self) -> tuple[Any, ...]:
        return template_of_program, (self.program(), len(self))


def template_of_program(
    program: Program, num_leaves: int, cls: type[Template] = Template
) -> Template:
    mod: Any = bind(program, [torch.empty(0, device="cpu") for _ in range(num_leaves)])
    return cls(mod, None, finds_hidden=False)


def _has_same_values(new: Any, old: Any) -> bool:
    return new is old or (
        {type(new), type(old)} <= {Tensor, torch.nn.Parameter}
        and not (new.is_meta or old.is_meta)
        and torch.equal(new.to(old.device), old)
    )


def _unusable(reason: str, is_score_mod: bool) -> Mod:
    """Stands for a function that could not take other tensors. Only its use is an error."""

    def fail(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> NoReturn:
        raise RuntimeError(
            "The tensors of this mask_mod or score_mod were to be replaced, but it can be "
            f"neither copied nor traced ({reason}). Hold them in its closure."
        )

    if is_score_mod:
        return lambda score, b, h, i, j: fail(b, h, i, j)
    return fail


class _CompiledTemplate:
    """A Template made inside ``torch.compile``, where Dynamo finds the captures."""

    def __init__(self, mod: Mod, program: Program | str, inputs: Sequence[Any]) -> None:
        self._mod = mod
        self._program = program  # or why there is none
        self._inputs = inputs

    def program(self, leaves: Sequence[Any] | None = None) -> Program:
        if isinstance(self._program, str):
            raise RuntimeError(
                "Inside torch.compile, the tensors of this mask_mod or score_mod cannot be "
                f"replaced, because {self._program}. Do that outside the compiled function."
            )
        return self._program

    def leaves(self) -> list[Tensor]:
        return [value for value in self._inputs if isinstance(value, Tensor)]

    def fill(self, leaves: Sequence[Any]) -> Mod:
        if all(new is old for new, old in zip(leaves, self.leaves())):
            return self._mod
        return bind(self.program(), self.inputs_for(leaves))

    def program_or_none(self) -> Program | None:
        return None if isinstance(self._program, str) else self._program

    def inputs_for(self, leaves: Sequence[Any]) -> Sequence[Any]:
        return [*leaves, *self._inputs[len(leaves) :]]

    def __len__(self) -> int:
        return len(self.leaves())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _CompiledTemplate) and (
            self._mod is other._mod
            or (
                self.program() == other.program()
                and self._inputs[len(self) :] == other._inputs[len(other) :]
            )
        )

    def __hash__(self) -> int:
        return len(self)


def _template_program(template: Template, leaves: Sequence[Any]) -> Program:
    """Dynamo evaluates this at compile time."""
    return template.program(leaves)


def _lift_captures(
    mod: Mod, like: Tensor, score_dtype: torch.dtype | None
) -> tuple[Program | str, tuple[Any, ...]]:
    """A program for ``mod``, and its inputs: tensors, then symbolic sizes."""
    raise NotImplementedError("only Dynamo implements this")


def split_captures(
    mod: Mod,
    like: Tensor,
    score_dtype: torch.dtype | None = None,
    finds_hidden: bool = True,
) -> tuple[list[Any], Any]:
    """The captured tensors and a template.

    ``like`` is any plain tensor on the device of the indices. ``score_dtype`` marks a score_mod.
    """
    if torch.compiler.is_dynamo_compiling():
        compiled = _CompiledTemplate(mod, *_lift_captures(mod, like, score_dtype))
        return compiled.leaves(), compiled
    template = Template(mod, score_dtype, finds_hidden)
    return list(template.leaves), template
