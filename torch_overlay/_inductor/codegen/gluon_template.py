"""Templates in Gluon, Triton's dialect with explicit layouts, shared memory and warp roles."""

import re
from typing import Any

from torch._inductor.codegen.module_template import ModuleTemplate, ModuleTemplateKernel
from torch.utils._ordered_set import OrderedSet


_IMPORTS = """
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from torch._inductor.runtime import gluon_helpers
"""

_STAND_INS = {
    "libdevice.tanh(": "gluon_helpers.tanh(",
    "tl.atomic_add(": "gluon_helpers.atomic_add(",
    "tl.broadcast_to(": "gluon_helpers.broadcast_to(",
    "tl.full(": "gluon_helpers.full(",
    "tl.sum(": "gluon_helpers.sum_tile(",
    "triton_helpers.maximum(": "gluon_helpers.maximum(",
    "triton_helpers.minimum(": "gluon_helpers.minimum(",
}
_COMPARISON = re.compile(r"(tmp\d+) ([<>]=?|[=!]=) (tmp\d+)")
_LOGIC = re.compile(r"tmp\d+( [&|^] tmp\d+| == 0)?")


def _keep_in_predicates(code: str) -> str:
    """Rewrites the comparisons that logic alone joins into the result.

    The compiler can often drop the others, such as a lookup's checks of a clamped index.
    It also has shortcuts for equality with a constant, as in ``x % 3 == 0``.
    """
    lines = code.split("\n")
    constants = OrderedSet(re.findall(r"(tmp\d+) = gluon_helpers\.full\(", code))
    wanted = OrderedSet[str]()
    for number, line in reversed(list(enumerate(lines))):
        name, _, value = line.strip().partition(" = ")
        if name.startswith("tmp") and name not in wanted:
            continue
        if _LOGIC.fullmatch(value):
            wanted.update(re.findall(r"tmp\d+", value))
        elif match := _COMPARISON.fullmatch(value):
            a, symbol, b = match.groups()
            if symbol not in ("==", "!=") or constants.isdisjoint((a, b)):
                call = f'gluon_helpers.compare({a}, "{symbol}", {b})'
                lines[number] = line.replace(value, call)
    return "\n".join(lines)


class GluonTemplateKernel(ModuleTemplateKernel):
    def gen_common_triton_imports(self) -> str:
        return super().gen_common_triton_imports() + _IMPORTS

    def jit_lines(self) -> str:
        return super().jit_lines().replace("@triton.jit", "@gluon.jit")

    def modification(self, *args: Any, **kwargs: Any) -> str:
        code = super().modification(*args, **kwargs)
        for call, stand_in in _STAND_INS.items():
            code = code.replace(call, stand_in)
        return _keep_in_predicates(code)


class GluonTemplate(ModuleTemplate):
    kernel_type = GluonTemplateKernel
