"""Separates a mask_mod or score_mod from the tensors that it captures.

    tensors, template = split_captures(mask_mod, kv_indices)
    same_function_of_other_tensors = template.fill([t.to("cuda") for t in tensors])

Both steps also work inside ``torch.compile``.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.attention._closure_walk import Rebuild, Walk
from torch.nn.attention._traced_mod import bind, Program


Mod: TypeAlias = Callable[..., Tensor]

_MAX_CACHED_PROGRAMS = 128
_programs: dict[Any, Program] = {}


class Template:
    """A function without its tensors. Equal templates compute the same from the same tensors."""

    def __init__(self, mod: Mod, walk: Walk, score_dtype: torch.dtype | None) -> None:
        self._skeleton = walk.skeleton
        self._originals = walk.originals
        self.has_shared_leaves = walk.has_shared_leaves
        self._score_dtype = score_dtype
        self._leaf_ids = tuple(map(id, walk.leaves))
        self._examples = [
            (leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf
            for leaf in walk.leaves
        ]
        try:
            self._source: Callable[[], Mod | None] = weakref.ref(mod)
        except TypeError:
            self._source = lambda: None

    def fill(self, leaves: Sequence[Any]) -> Mod:
        if torch.compiler.is_dynamo_compiling():
            return bind(_template_program(self, leaves), leaves)
        source = self._source()
        if source is not None and tuple(map(id, leaves)) == self._leaf_ids:
            return source
        if self.has_shared_leaves:
            # A function cannot be given globals of its own in a way that Dynamo respects.
            return bind(self.program(leaves), leaves)
        return Rebuild(leaves, self._originals, alter_shared=False)(self._skeleton)

    def program(self, leaves: Sequence[Any] | None = None) -> Program:
        """Raises UntraceableModError if the function is more than tensor operations."""
        from torch.nn.attention._mod_tracer import spec_of, trace_mod

        if self._is_traced():
            return self._skeleton[2]
        specs = tuple(map(spec_of, self._examples if leaves is None else leaves))
        key = (self._skeleton, specs, self._score_dtype)
        if (program := _programs.get(key)) is None:
            first_leaf = 4 if self._score_dtype is None else 5

            def call(*args: Any) -> Tensor:
                build = Rebuild(
                    args[first_leaf:], self._originals, self.has_shared_leaves
                )
                return build(self._skeleton)(*args[:first_leaf])

            program = trace_mod(call, specs, self._score_dtype)
            if len(_programs) >= _MAX_CACHED_PROGRAMS:
                _programs.clear()
            _programs[key] = program
        return program

    def program_or_none(self) -> Program | None:
        from torch.nn.attention._mod_tracer import UntraceableModError

        try:
            return self.program()
        except UntraceableModError:
            return None

    def inputs_for(self, leaves: Sequence[Any]) -> Sequence[Any]:
        """What the program takes, given other leaves."""
        return leaves

    def _is_traced(self) -> bool:
        """Whether the function is a program whose inputs are exactly the leaves."""
        return self._skeleton[0] == "traced" and all(
            item == ("leaf",) for item in self._skeleton[3][1]
        )

    def __len__(self) -> int:
        return len(self._leaf_ids)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Template) or len(self) != len(other):
            return False
        if self._skeleton == other._skeleton:
            return True
        if self._is_traced() == other._is_traced():
            return False
        program = self.program_or_none()
        return program is not None and program == other.program_or_none()

    def __hash__(self) -> int:
        return len(self)  # all that a function and its traced form share

    def __repr__(self) -> str:
        kind, detail, *_ = self._skeleton
        name = detail.co_name if kind == "function" else kind
        return f"<{name} of {len(self)} tensors>"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Template":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return template_of_program, (self.program(), len(self))


def template_of_program(program: Program, num_leaves: int) -> Template:
    mod: Any = bind(program, [torch.empty(0, device="cpu") for _ in range(num_leaves)])
    return Template(mod, Walk(mod), None)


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
    mod: Mod, like: Tensor, score_dtype: torch.dtype | None = None
) -> tuple[list[Any], Any]:
    """The captured tensors and a template.

    ``like`` is any plain tensor on the device of the indices. ``score_dtype`` marks a score_mod.
    """
    if torch.compiler.is_dynamo_compiling():
        template = _CompiledTemplate(mod, *_lift_captures(mod, like, score_dtype))
        return template.leaves(), template
    walk = Walk(mod)
    return walk.leaves, Template(mod, walk, score_dtype)
