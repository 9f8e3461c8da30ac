"""The tree spec of a BlockMask as JSON, in which an exported program stores it."""

import functools
import json
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.attention._captures import Template, template_of_program
from torch.nn.attention._program_check import (
    check_format,
    check_names,
    check_program,
    MAX_INPUTS,
    refuse,
)
from torch.nn.attention._traced_mod import Program


_FORMAT = 1
_MAX_DUMP_LENGTH = 2**22


class _LoadedTemplate(Template):
    """What a program allocates depends on its tensors, so it is checked again with them."""

    def fill(self, leaves: Sequence[Any]) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            self.program(leaves)
        return super().fill(leaves)

    def program(self, leaves: Sequence[Any] | None = None) -> Program:
        from torch.nn.attention._mod_tracer import spec_of

        program = super().program()
        if leaves is not None:
            _check_for(program, tuple(map(spec_of, leaves)))
        return program


@functools.lru_cache(maxsize=128)
def _check_for(program: Program, specs: tuple[Any, ...]) -> None:
    sizes = [math.prod(spec.shape) for spec in specs if hasattr(spec, "shape")]
    check_program(program, specs, max(sizes, default=0))


def dump_context(context: Any) -> str:
    from torch.nn.attention._mod_tracer import UntraceableModError

    try:
        mask_mod = [context.template.program(), len(context.template)]
    except UntraceableModError as error:
        raise TypeError(
            f"A BlockMask can be saved only if its mask_mod is plain tensor operations: {error}"
        ) from error
    return json.dumps(
        [_FORMAT, context.tables, list(context.settings.items()), mask_mod]
    )


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def load_context(cls: type, dumped: str) -> tuple[Any, Any, Template]:
    """The names of the tables, the settings and the template."""
    if type(dumped) is not str or len(dumped) > _MAX_DUMP_LENGTH:
        refuse(f"its tree spec is not a text of at most {_MAX_DUMP_LENGTH} characters")
    try:
        version, *fields = _as_tuples(json.loads(dumped))
    except (RecursionError, TypeError, ValueError):
        refuse("its tree spec is malformed")
    check_format(version, _FORMAT)
    try:
        tables, pairs, (program, count) = fields
        tables, settings = tuple(tables), dict(pairs)
        inputs = [None for _ in range(count)[: MAX_INPUTS + 1]]
    except (TypeError, ValueError):
        refuse("its tree spec is malformed")
    check_names(cls, [*tables, *settings])
    check_program(program, inputs, 0)
    template = template_of_program(program, len(inputs), _LoadedTemplate)
    return tables, settings, template
