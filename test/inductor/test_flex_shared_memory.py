# Owner(s): ["module: flex attention"]

import contextlib
from unittest import mock

import torch
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import (
    flex_attention,
)
from torch.testing._internal.common_device_type import (
    instantiate_device_type_tests,
)
from torch.testing._internal.common_flex_attention import (
    assert_near_with_grads,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.common_flex_triton import (
    triton_templates,
)
from torch.testing._internal.common_utils import (
    parametrize,
)


H100_SHARED_MEMORY = 227 * 1024


def biased_inputs(device, q_length, head_dim, value_dim, dtype):
    qkv = make_qkv(
        device,
        1,
        2,
        q_length,
        head_dim,
        kv_length=256,
        value_dim=value_dim,
        dtype=dtype,
    )
    bias = torch.randn(2, q_length, 256, device=device)
    return qkv, lambda score, b, h, i, j: score + bias[h, i, j]


def precompile_for_h100(kernel, *args, **kwargs):
    """Does what loading a kernel on an H100 does, with no GPU."""
    import triton
    from triton.backends.compiler import GPUTarget

    meta, (config,) = kernel.triton_meta, kernel.configs
    source = triton.compiler.ASTSource(
        kernel.fn, meta["signature"], meta["constants"], meta["configs"][0]
    )
    options = {"num_stages": config.num_stages, "num_warps": config.num_warps}
    shared = triton.compile(source, GPUTarget("cuda", 90, 32), options).metadata.shared
    if shared > H100_SHARED_MEMORY:
        raise RuntimeError(f"No valid triton configs. Required: {shared}")
    kernel.launchers = [mock.Mock()]


class TestForHopper(TestCase):
    def forward_kernel(self, head_dim, precompile, value_dim=None):
        from torch._inductor.async_compile import AsyncCompile

        def load(_, name, source, **kwargs):
            if "forward_inner" in source:
                kernels.append(getattr(PyCodeCache.load(source), name))
            return mock.Mock()

        kernels = []
        qkv, biased = biased_inputs(
            "cpu", 256, head_dim, value_dim or head_dim, torch.half
        )
        with contextlib.ExitStack() as stack:
            stack.enter_context(triton_templates())
            stack.enter_context(mock.patch.object(AsyncCompile, "triton", load))
            stack.enter_context(
                mock.patch.object(CachingAutotuner, "precompile", precompile)
            )
            with contextlib.suppress(AttributeError):
                limit = "torch._inductor.kernel.flex.triton_tiles.shared_memory_limit"
                stack.enter_context(mock.patch(limit, return_value=H100_SHARED_MEMORY))
            torch.compile(flex_attention)(*(x.detach() for x in qkv), biased)
        return kernels[0]

    def test_wide_head_with_a_bias_fits(self):
        precompile_for_h100(self.forward_kernel(192, precompile_for_h100))

    def test_value_head_wider_than_the_query_fits(self):
        precompile_for_h100(self.forward_kernel(64, precompile_for_h100, value_dim=512))

    def test_small_kernel_keeps_its_default_and_is_not_compiled_twice(self):
        precompile = mock.Mock()
        self.assertEqual(self.forward_kernel(32, precompile).configs[0].num_stages, 3)
        precompile.assert_not_called()


class TestOnDevice(TestCase):
    @parametrize(
        "q_length,head_dim,value_dim",
        [(256, 192, 192), (256, 64, 256), (100, 64, 512), (100, 576, 64)],
    )
    def test_wide_heads_with_a_bias(self, device, q_length, head_dim, value_dim):
        qkv, biased = biased_inputs(device, q_length, head_dim, value_dim, torch.half)
        out = torch.compile(flex_attention)(*qkv, biased)
        assert_near_with_grads(out, dense_attention(*qkv, score_mod=biased), qkv)


instantiate_device_type_tests(TestOnDevice, globals(), only_for=("cuda",))


if __name__ == "__main__":
    run_tests()
