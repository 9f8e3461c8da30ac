# Owner(s): ["module: fx"]

from functools import partial

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    allow_cpu_gradients,
    assert_near,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.common_traced_graphs import (
    calls,
    run,
    trace,
    with_gradients,
)
from torch.testing._internal.common_utils import run_tests, TestCase
from torch.utils.checkpoint import checkpoint


def causal(b, h, q, kv):
    return q >= kv


@allow_cpu_gradients()
class TestMakeFxCompiledFunctions(TestCase):
    def test_compiled_attention_is_traced_through(self, device):
        mask = create_block_mask(causal, None, None, 32, 32, device=device)
        attention = partial(torch.compile(flex_attention), block_mask=mask)
        inputs = make_qkv(device, length=32)
        expected = with_gradients(partial(dense_attention, mask_mod=causal))(*inputs)
        recomputed = partial(checkpoint, attention, use_reentrant=False)
        for forward, count in ((attention, 1), (recomputed, 2)):
            gm = trace(with_gradients(forward), *make_qkv(device, length=32))
            self.assertEqual(
                len(calls(gm, torch.ops.higher_order.flex_attention)), count
            )
            for pair in zip(run(gm, *inputs), expected, strict=True):
                assert_near(*pair)

    def test_symbolic_trace_still_refuses(self, device):
        compiled = torch.compile(lambda x: x.sin(), backend="eager")
        with self.assertRaisesRegex(RuntimeError, "using FX to symbolically trace"):
            torch.fx.symbolic_trace(lambda x: compiled(x))


instantiate_device_type_tests(
    TestMakeFxCompiledFunctions, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
