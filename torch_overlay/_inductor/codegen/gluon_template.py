"""Templates in Gluon, Triton's dialect with explicit layouts, shared memory and warp roles."""

import re
from typing import Any

from torch._inductor.codegen.module_template import ModuleTemplate, ModuleTemplateKernel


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
_COMPARISON = re.compile(r"= (tmp\d+) ([<>]=?|[=!]=) (tmp\d+)$", re.MULTILINE)


class GluonTemplateKernel(ModuleTemplateKernel):
    def gen_common_triton_imports(self) -> str:
        return super().gen_common_triton_imports() + _IMPORTS

    def jit_lines(self) -> str:
        return super().jit_lines().replace("@triton.jit", "@gluon.jit")

    def modification(self, *args: Any, **kwargs: Any) -> str:
        code = super().modification(*args, **kwargs)
        for call, stand_in in _STAND_INS.items():
            code = code.replace(call, stand_in)
        return _COMPARISON.sub(r'= gluon_helpers.compare(\1, "\2", \3)', code)


class GluonTemplate(ModuleTemplate):
    kernel_type = GluonTemplateKernel
