# Owner(s): ["module: flex attention"]

from unittest import mock

import torch
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import flex_attention
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    assert_near_with_grads,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.common_flex_triton import triton_templates
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
)


BATCH = 66_000
each_backend = parametrize("backend", ["TRITON", "TRITON_DECODE"])


def attend(qkv, backend):
    return torch.compile(flex_attention)(*qkv, kernel_options={"BACKEND": backend})


@instantiate_parametrized_tests
class TestWithoutGpu(TestCase):
    @each_backend
    def test_grids_are_within_cudas_limits(self, backend):
        templates = []

        def load(_, name, source, **kwargs):
            kernel = mock.Mock()
            if "_tem_" in name:
                templates.append(kernel)
            return kernel

        qkv = make_qkv("cpu", BATCH, 1, 2, dtype=torch.half)
        with triton_templates(), mock.patch.object(AsyncCompile, "triton", load):
            attend(qkv, backend).backward(torch.empty_like(qkv[0]))
        self.assertEqual(len(templates), 2)
        for kernel in templates:
            self.assertLessEqual(max(kernel.run.call_args.args[-2:]), 65_535)


class TestOnDevice(TestCase):
    @each_backend
    def test_last_batches(self, device, backend):
        qkv = make_qkv(device, BATCH, 2, 20, dtype=torch.half)
        expected = dense_attention(*(x[-600:] for x in qkv))
        assert_near_with_grads(attend(qkv, backend)[-600:], expected, qkv)


instantiate_device_type_tests(TestOnDevice, globals(), only_for=("cuda",))

if __name__ == "__main__":
    run_tests()
