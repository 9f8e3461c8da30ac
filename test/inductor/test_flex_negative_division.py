# Owner(s): ["module: flex attention"]


import re

import torch
from torch._inductor.codecache import PyCodeCache
from torch._inductor.codegen.triton import TritonOverrides
from torch._inductor.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing._internal.common_device_type import (
    instantiate_device_type_tests,
    onlyCUDA,
)
from torch.testing._internal.common_flex_attention import (
    assert_near,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.common_flex_triton import kernels_of
from torch.testing._internal.common_utils import parametrize


KERNEL = """
import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers

@triton.jit
def kernel(out):
    x = tl.program_id(0) * 512 + tl.arange(0, 512)
    a = x - 256
    b = 64
    tl.store(out + x, {})
"""

OPERATIONS = {
    "remainder": lambda x: x % 64,
    "floor": lambda x: x // 64,
    "fmod": lambda x: x.fmod(64),
    "trunc": lambda x: x.div(64, rounding_mode="trunc"),
}


class TestGeneratedCode(TestCase):
    def test_neighbours_do_not_share_a_result(self):
        import triton
        from triton.backends.compiler import GPUTarget

        for expression in [
            f"({TritonOverrides.mod('a', 'b')} < 0).to(tl.int32)",
            TritonOverrides.truncdiv("a", "b"),
            "triton_helpers.div_floor_integer(a, b)",
            "triton_helpers.remainder_integer(a, b) // b",
        ]:
            source = triton.compiler.ASTSource(
                PyCodeCache.load(KERNEL.format(expression)).kernel,
                {"out": "*i32"},
                attrs={(0,): [["tt.divisibility", 16]]},
            )
            ptx = triton.compile(source, GPUTarget("cuda", 90, 32)).asm["ptx"]
            (stored,) = re.findall(r"st\.global.*{(.*)}", ptx)
            self.assertGreater(len(set(stored.replace(",", "").split())), 1, expression)


class TestNegativeDivision(TestCase):
    @parametrize("name", OPERATIONS)
    def test_mask_mod(self, device, name):
        def mask_mod(b, h, i, j):
            return OPERATIONS[name](i - 128) >= OPERATIONS[name](j - 128)

        qkv = make_qkv(device, 1, 1, 128, dtype=torch.half, requires_grad=False)
        block_mask = create_block_mask(mask_mod, 1, 1, 128, 128, device)
        with kernels_of(device):
            out = torch.compile(flex_attention)(*qkv, block_mask=block_mask)
        assert_near(out, dense_attention(*qkv, mask_mod))

    @onlyCUDA
    @parametrize("name", OPERATIONS)
    def test_pointwise_kernel(self, device, name):
        def function():
            return OPERATIONS[name](torch.arange(2**16, device=device) - 2**15)

        self.assertEqual(torch.compile(function)(), function())


instantiate_device_type_tests(TestNegativeDivision, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
