# Owner(s): ["module: flex attention"]

from unittest import mock

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import AuxRequest, flex_attention
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    allow_cpu_gradients,
    assert_near,
    assert_near_with_grads,
    dense_attention_with_lse,
    make_qkv,
)
from torch.testing._internal.common_utils import parametrize


def attend(*qkv):
    out, aux = flex_attention(
        *qkv, return_aux=AuxRequest(lse=True), kernel_options={"BACKEND": "FLASH"}
    )
    return out, aux.lse


@allow_cpu_gradients()
class TestFlashOptionWithoutTheKernel(TestCase):
    @parametrize("backend", [None, "eager", "aot_eager"])
    def test_logsumexp_is_natural(self, device, backend):
        qkv = make_qkv(device, length=16)
        function = torch.compile(attend, backend=backend) if backend else attend
        assert_near_with_grads(function(*qkv), dense_attention_with_lse(*qkv), qkv)

    def test_logsumexp_is_natural_when_debugging(self, device):
        qkv = make_qkv(device, length=16, requires_grad=False)
        flag = "torch.nn.attention.flex_attention._FLEX_ATTENTION_DISABLE_COMPILE_DEBUG"
        with mock.patch(flag, True):
            assert_near(attend(*qkv)[1], dense_attention_with_lse(*qkv)[1])


instantiate_device_type_tests(
    TestFlashOptionWithoutTheKernel, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
