# Owner(s): ["module: flex attention"]

from contextlib import nullcontext
from unittest import mock

import torch
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch.fx.passes.regional_inductor import regional_inductor
from torch.nn.attention.flex_attention import create_block_mask
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    assert_near,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.common_flex_triton import kernels_of
from torch.testing._internal.common_traced_graphs import (
    region,
    run,
    trace,
    with_gradients,
)
from torch.testing._internal.common_utils import run_tests, TestCase


def window(b, h, q, kv, size=20):
    return (q - kv).abs() < size


class TestCapturedInt(TestCase):
    def test_traced_step_with_a_captured_int(self, device):
        mask = create_block_mask(window, None, None, 128, 128, device)
        blocks = (*mask.as_tuple()[:-1], window)
        options = {
            "OUTPUT_LOGSUMEXP": True,
            "OUTPUT_MAX": False,
            "BACKEND": "TRITON",
            "PRESCALE_QK": False,
            "ROWS_GUARANTEED_SAFE": False,
            "BLOCKS_ARE_CONTIGUOUS": False,
            "WRITE_DQ": True,
        }

        def attention(q, k, v):
            with region():
                return torch.ops.higher_order.flex_attention(
                    q, k, v, lambda score, *_: score, blocks, 0.25, options, (), (20,)
                )[0]

        inputs = make_qkv(device, batch=1, heads=1, length=128)
        # Autotuning at compile time needs a GPU, and is not the subject.
        no_tuning = mock.patch.object(
            PythonWrapperCodegen, "generate_and_run_autotune_block"
        )
        with kernels_of(device), no_tuning if device == "cpu" else nullcontext():
            gm = regional_inductor(trace(with_gradients(attention), *inputs))
            actual = run(gm, *inputs)
        expected = with_gradients(lambda *qkv: dense_attention(*qkv, window))(*inputs)
        for pair in zip(actual, expected, strict=True):
            assert_near(*pair)


instantiate_device_type_tests(TestCapturedInt, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
