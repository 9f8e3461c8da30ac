# Owner(s): ["module: inductor"]

import re
import subprocess
import sys
from unittest import mock

import torch
from torch._inductor import config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.lowering import lowerings, register_lowering
from torch._inductor.runtime import triton_helpers
from torch._inductor.select_algorithm import SymbolicGridFn
from torch._inductor.test_case import run_tests, TestCase
from torch._inductor.utils import run_and_get_code


SOURCE = """
{{def_kernel("X")}}
    double({{tensor("X")}}, {{tensor(None)}})

{{global_constants()}}

@gluon.jit
def double(x, size, stride, out, out_size, out_stride):
    i = gl.arange(0, LENGTH, gl.BlockedLayout([1], [32], [4], [0]))
    gl.store(out + i, 2 * gl.load(x + i * stride[0]))
"""

PLAIN_KERNEL = """
import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from torch._inductor.runtime import triton_heuristics
from torch._inductor.runtime.hints import DeviceProperties

@triton_heuristics.template(
    num_stages=1,
    num_warps=4,
    triton_meta={
        "signature": {"out": "*i32"},
        "device": DeviceProperties("cuda", 0, 132, 90, warp_size=32),
        "constants": {},
        "configs": [{}],
        "maxnreg": 40,
    },
    inductor_meta={"kernel_name": "count"},
)
@gluon.jit
def count(out):
    i = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    gl.store(out + i, i)
"""


class TestGluonTemplate(TestCase):
    @config.patch(use_static_triton_launcher=False)
    def test_gluon_kernel_compiles_with_its_register_cap(self):
        kernel = PyCodeCache.load(PLAIN_KERNEL).count
        with mock.patch.object(triton_helpers, "set_driver_to_gpu"):
            binary = kernel._precompile_config(kernel.configs[0]).kernel
        self.assertRegex(binary.asm["ptx"], r"\.maxnreg\s+40")

    def test_device_code_imports_without_triton(self):
        script = (
            "import sys; sys.modules['triton'] = None\n"
            "import torch._inductor.runtime.gluon_helpers"
        )
        subprocess.run([sys.executable, "-c", script], check=True)

    def test_consumer_is_not_fused_into_the_template(self):
        from torch._inductor.codegen.gluon_template import GluonTemplate
        from torch.testing._internal.common_gluon import compile_for_h100, gluon_kernels

        grid = SymbolicGridFn(lambda length, meta: (1, 1, 1))
        template = GluonTemplate("gluon_double", grid, SOURCE)

        @torch.library.custom_op("test_gluon::double", mutates_args=())
        def double(x: torch.Tensor) -> torch.Tensor:
            return 2 * x

        double.register_fake(torch.empty_like)
        target = torch.ops.test_gluon.double.default
        self.addCleanup(lowerings.pop, target)

        @register_lowering(target)
        def _(x):
            return template.lower(
                input_nodes=[x],
                layout=x.get_layout(),
                num_warps=4,
                max_registers=64,
                LENGTH=128,
            )

        function = torch.compile(lambda x: double(x).cos())
        with gluon_kernels() as kernels:
            _, (code,) = run_and_get_code(function, torch.ones(128))
        self.assertEqual(len(re.findall(r"triton_\w+\.run\(", code)), 2)
        self.assertIn("st.global", compile_for_h100(*kernels).ptx)


if __name__ == "__main__":
    run_tests()
