# Owner(s): ["module: flex attention"]

import inspect
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import config
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.test_case import run_tests, TestCase
from torch.fx.passes.regional_inductor import regional_inductor
from torch.nn.attention.flex_attention import (
    AuxRequest,
    create_block_mask,
    flex_attention,
)
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    assert_near_with_grads,
    dense_attention,
    dense_attention_with_lse,
    make_qkv,
)
from torch.testing._internal.common_flex_hopper import (
    HOPPER,
    hopper_kernels,
    run_and_count_kernels,
)
from torch.testing._internal.common_gluon import compile_for_h100
from torch.testing._internal.common_utils import DeterministicGuard


LOGGER = "torch._inductor.kernel.flex"


def causal(b, h, i, j):
    return i >= j


def every_known_op(score, b, h, i, j):
    """On the queries alone, which keeps the kernel small, and on the head, which is a scalar."""
    total = score
    for n in (i - 100, h - 1):
        x = n / 77
        positive = x.abs() + 1
        floats = (
            *(x.sin(), x.cos(), x.atan(), x.erf(), x.exp(), x.exp2(), x.expm1()),
            *(positive.log(), positive.log2(), positive.log10(), positive.log1p()),
            *(positive.sqrt(), positive.rsqrt(), 1 / positive, positive**0.7),
            *(x.sigmoid(), x.tanh(), x.relu(), x.clamp(-1, 1), -x, F.softplus(x)),
            *((n / 4).floor(), (n / 4).ceil(), (n / 4).round(), (n / 4).trunc()),
            *(x.sign(), (n / 4) % 2, (n / 4).fmod(2), x / positive),
        )
        integers = (
            *(n // 3, n % 3, n.fmod(3), n.div(3, rounding_mode="trunc")),
            *(n >> 2, n << 1, n & 5, n | 5, n ^ 5, ~n, n.clamp(0, 9)),
        )
        flags = (
            *(x.isnan(), x.isinf(), x.signbit(), n == 1, n != 2, n <= 3, n >= 4),
            *((n > 0).logical_xor(n < 9), (n > 0).logical_and(n < 9)),
            *((n > 9).logical_or(n < 0), (n > 0).logical_not()),
        )
        total = total + (sum(floats) + sum(integers) + sum(flags)) / 100
    return total


def large_inputs(batch=8, heads=16, length=2048, kv_heads=16, dtype=torch.half):
    shapes = [(batch, n, length, 64) for n in (heads, kv_heads, kv_heads)]
    return [torch.empty(shape, dtype=dtype) for shape in shapes]


class TestWithoutGpu(TestCase):
    def choose(self, qkv, score_mod=None, enabled=True, **options):
        """The Gluon kernels, and the log."""
        torch._dynamo.reset()
        with (
            self.assertLogs(LOGGER, "INFO") as logs,
            config.patch(flex_attention_hopper=enabled),
            hopper_kernels(options.pop("BACKEND", "AUTO")) as kernels,
        ):
            out = torch.compile(flex_attention)(
                *qkv, score_mod, enable_gqa=True, kernel_options=options
            )
            if out.requires_grad:
                out.backward(torch.empty_like(out))
        return kernels, "\n".join(logs.output)

    def test_has_a_switch(self):
        kernels, log = self.choose(large_inputs(), enabled=False)
        self.assertEqual(kernels, [])
        self.assertIn("flex_attention_hopper is off", log)

    def test_the_backward_follows_the_settings_of_its_forward(self):
        def backward_after(setting):
            torch._dynamo.reset()
            with hopper_kernels("AUTO") as kernels:
                with setting:
                    out = torch.compile(flex_attention)(*qkv, block_mask=mask)
                out.backward(torch.empty_like(out))
            return [Path(inspect.getfile(x.fn.fn)).read_text() for x in kernels]

        qkv = [x.requires_grad_() for x in large_inputs()]
        mask = create_block_mask(causal, None, None, 2048, 2048, "cpu")
        self.assertEqual(backward_after(config.patch(flex_attention_hopper=False)), [])
        self.assertIn("ordered=True", backward_after(DeterministicGuard(True))[-1])

    @config.patch({"triton.autotune_at_compile_time": True})
    def test_tuning_while_compiling_takes_them_too(self):
        """standalone_compile sets this, and so does regional_inductor."""
        with mock.patch.object(PythonWrapperCodegen, "generate_and_run_autotune_block"):
            kernels, log = self.choose([x.requires_grad_() for x in large_inputs()])
        self.assertEqual(len(kernels), 3, log)

    def test_a_large_call_takes_them_in_both_directions(self):
        kernels, log = self.choose([x.requires_grad_() for x in large_inputs()])
        self.assertEqual(len(kernels), 3, log)
        self.assertIn("forward takes the Hopper kernel", log)
        self.assertIn("backward takes the Hopper kernel", log)

    def test_the_first_of_dynamic_sizes_does_not_decide(self):
        qkv = large_inputs(batch=2, length=300)
        for x in qkv:
            torch._dynamo.mark_dynamic(x, 2)
        kernels, log = self.choose(qkv)
        self.assertEqual(len(kernels), 1, log)

    def test_a_learned_capture_takes_them_too(self):
        qkv = [x.requires_grad_() for x in large_inputs()]
        bias = torch.zeros(2048, requires_grad=True)
        kernels, log = self.choose(qkv, lambda s, b, h, i, j: s + bias[j])
        self.assertEqual(len(kernels), 3, log)

    def test_many_captures_keep_the_triton_backward(self):
        qkv = [x.requires_grad_() for x in large_inputs()]
        biases = [torch.zeros(2048) for _ in range(17)]
        _, log = self.choose(qkv, lambda s, b, h, i, j: s + sum(x[j] for x in biases))
        self.assertRegex(log, "backward takes the Triton kernel.*over 16")

    def test_a_key_that_lies_unaligned_in_a_concatenation_takes_triton(self):
        @torch.compile
        def attend(q, x, v, edge):
            k = F.rms_norm(x, (64,))
            joined = torch.cat([edge, k, edge], -1)
            return flex_attention(q * joined.mean(-1, keepdim=True), k, v), joined

        q, k, v = large_inputs()
        with (
            self.assertLogs(LOGGER, "INFO") as logs,
            hopper_kernels("AUTO") as kernels,
        ):
            attend(q, k, v, q[..., :4].clone())
        self.assertEqual(kernels, [])
        self.assertIn("not aligned", logs.output[-1])

    def test_other_calls_take_triton_and_say_why(self):
        q, k, v = large_inputs()
        for reason, qkv, options in [
            ("all bfloat16 or all float16", large_inputs(dtype=torch.float), {}),
            ("too small", large_inputs(batch=1, length=512), {}),
            ("decoding kernel", (q[:, :, :4], k, v), {}),
            ("not aligned", (q, k, torch.empty(8, 16, 2048, 68).half()[..., :64]), {}),
            ("SM_SCALE", (q, k, v), {"SM_SCALE": 1.0}),
            ("BACKEND is 'TRITON'", (q, k, v), {"BACKEND": "TRITON"}),
        ]:
            kernels, log = self.choose(qkv, **options)
            self.assertEqual(kernels, [])
            self.assertIn(reason, log)

    def test_only_ops_that_are_known_to_compile_are_taken(self):
        from torch._inductor.kernel.flex.hopper import default

        kernels, log = self.choose(large_inputs(), every_known_op)
        self.assertEqual(len(kernels), 1, log)
        # What Gluon cannot take fails before LLVM, which would take long over this one.
        with mock.patch(
            "triton.backends.nvidia.compiler.CUDABackend.make_llir",
            side_effect=InterruptedError,
        ):
            self.assertRaises(InterruptedError, compile_for_h100, *kernels)
        with mock.patch.object(default, "_KNOWN_OPS", frozenset()):
            kernels, log = self.choose(large_inputs(), lambda s, *_: s.tanh())
        self.assertEqual(kernels, [])
        self.assertIn("'tanh'", log)


class TestOnDevice(TestCase):
    def test_a_large_call_needs_no_option(self, device):
        qkv = make_qkv(device, 2, 64, 2048, 64, dtype=torch.half)
        mask = create_block_mask(causal, None, None, 2048, 2048, device)
        attend = torch.compile(flex_attention)

        def compare():
            out = attend(*qkv, block_mask=mask)[:1, :4]
            expected = dense_attention(*(x[:1, :4] for x in qkv), causal)
            assert_near_with_grads(out, expected, qkv)

        self.assertEqual(run_and_count_kernels(compare)[1], 2)

    def test_regions_that_are_tuned_while_compiling(self, device):
        """Tuning launches each kernel on made-up tables, which must not hang it."""
        qkv = make_qkv(device, 2, 64, 2048, 64, dtype=torch.half)
        mask = create_block_mask(causal, None, None, 2048, 2048, device)
        backend = aot_autograd(
            fw_compiler=regional_inductor, bw_compiler=regional_inductor
        )

        @torch.compile(backend=backend)
        def attend(*qkv):
            with torch.fx.traceback.annotate({"compile_with_inductor": {}}):
                return flex_attention(*qkv, block_mask=mask)

        def compare():
            expected = dense_attention(*(x[:1, :4] for x in qkv), causal)
            assert_near_with_grads(attend(*qkv)[:1, :4], expected, qkv)

        compare()
        self.assertEqual(run_and_count_kernels(compare)[1], 2)

    def test_every_known_op(self, device):
        qkv = make_qkv(device, 1, 4, 256, 64, dtype=torch.half, requires_grad=False)
        _, aux = torch.compile(flex_attention)(
            *qkv, every_known_op, kernel_options=HOPPER, return_aux=AuxRequest(lse=True)
        )
        _, expected = dense_attention_with_lse(*qkv, None, every_known_op)
        self.assertEqual(aux.lse.double(), expected, atol=1e-4, rtol=0)


instantiate_device_type_tests(TestOnDevice, globals(), only_for=("cuda",))


if __name__ == "__main__":
    run_tests()
