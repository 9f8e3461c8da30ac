# Owner(s): ["module: inductor"]

import contextvars
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import triton
from triton.runtime import _allocation

from torch._inductor import config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.static_triton_launcher import StaticallyLaunchedCudaKernel
from torch._inductor.test_case import run_tests, TestCase


KERNEL = """
import triton
import triton.language as tl
from torch._inductor.runtime import triton_heuristics
from torch._inductor.runtime.hints import DeviceProperties

@triton_heuristics.template(
    num_stages=1,
    num_warps=4,
    triton_meta={
        "signature": {"out": "*fp32"},
        "device": DeviceProperties("cuda", 0, 132, 90, warp_size=32),
        "constants": {},
        "configs": [{}],
    },
    inductor_meta={"kernel_name": "clear"},
)
@triton.jit
def clear(out):
    descriptor = tl.make_tensor_descriptor(out, [64, 64], [64, 1], [64, 64])
    descriptor.store([0, 0], tl.zeros([64, 64], tl.float32))
"""


class TestLaunchScratch(TestCase):
    """The kernel is compiled for an H100, and only its launch is replaced."""

    @config.patch(use_static_triton_launcher=False)
    def compile(self):
        PyCodeCache.cache_clear()
        autotuner = PyCodeCache.load(KERNEL).clear
        with mock.patch.object(triton_helpers, "set_driver_to_gpu"):
            result = autotuner._precompile_config(autotuner.configs[0])
        autotuner.compile_results = [result]
        self.assertGreater(result.kernel.metadata.global_scratch_size, 0)
        return autotuner, result.kernel

    def test_static_launcher_passes_scratch_for_each_program(self):
        _, binary = self.compile()
        binary._cubin_path = "clear.cubin"
        kernel = StaticallyLaunchedCudaKernel(binary)
        kernel.function, kernel.C_impl = 1, mock.Mock()

        def launch():
            triton.set_allocator(lambda size, alignment, stream: f"{size} bytes")
            kernel.run(2, 3, 1, 0, "out")

        contextvars.copy_context().run(launch)
        size = 6 * binary.metadata.global_scratch_size
        arguments = kernel.C_impl._launch_kernel.call_args.args
        self.assertIn(("out", f"{size} bytes", None), arguments)

    def test_a_second_thread_has_an_allocator(self):
        autotuner, _ = self.compile()
        launcher = lambda *args, stream: _allocation._allocator.get()
        launcher.config, launcher.cache_hash = autotuner.configs[0], ""
        launcher.store_cubin = False
        autotuner.launchers = [launcher]
        for _ in range(2):
            with ThreadPoolExecutor() as thread:
                allocator = thread.submit(autotuner.run, "out", stream=0).result()
            self.assertNotIsInstance(allocator, _allocation.NullAllocator)


if __name__ == "__main__":
    run_tests()
