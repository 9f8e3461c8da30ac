# Owner(s): ["module: flex attention"]


import dataclasses
import os

from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import allow_cpu_gradients
from torch.testing._internal.common_flex_drawn import check_case, draw_case
from torch.testing._internal.common_flex_triton import interpreted_triton
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
)


GPU_CASES = int(os.environ.get("FLEX_DRAWN_CASES", "12"))
CPU_CASES = int(os.environ.get("FLEX_DRAWN_CPU_CASES", "4"))


class TestDrawnOnGpu(TestCase):
    @parametrize("seed", range(GPU_CASES))
    def test_compiled_and_eager(self, device, seed):
        for backend in ("inductor", None):
            check_case(draw_case(seed), device, backend)


@instantiate_parametrized_tests
class TestDrawnOnCpu(TestCase):
    @parametrize("seed", range(4 * CPU_CASES))
    @allow_cpu_gradients()
    def test_eager(self, seed):
        check_case(draw_case(seed, small=True), "cpu", None)

    @parametrize("seed", range(CPU_CASES // 2))
    def test_interpreted_triton(self, seed):
        with interpreted_triton():
            check_case(draw_case(seed, small=True), "cpu", "inductor")

    @parametrize("seed", range(CPU_CASES // 4))
    def test_cpp_template(self, seed):
        case = dataclasses.replace(draw_case(seed, small=True), training=False)
        check_case(case, "cpu", "inductor", with_lse=False)


instantiate_device_type_tests(TestDrawnOnGpu, globals(), only_for=("cuda",))


if __name__ == "__main__":
    run_tests()
