# Owner(s): ["module: flex attention"]

import re
from functools import partial
from unittest import mock

import torch
from torch._inductor import config
from torch._inductor.test_case import run_tests, TestCase
from torch._inductor.utils import run_and_get_code
from torch.nn.attention.flex_attention import (
    AuxRequest,
    create_block_mask,
    flex_attention,
)
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    assert_near,
    dense_attention,
    dense_attention_with_lse,
    make_qkv,
)
from torch.testing._internal.common_gluon import (
    compile_for_h100,
    gluon_kernels,
    H100_SHARED_MEMORY,
)
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    slowTest,
    subtest,
)


HOPPER = {"BACKEND": "HOPPER"}


def causal(b, h, i, j):
    return i >= j


def inputs(device, head_dim=64, length=256, dtype=torch.half, **kwargs):
    kwargs.setdefault("value_dim", min(head_dim, 128))
    return make_qkv(
        device, 2, 4, length, head_dim, dtype=dtype, requires_grad=False, **kwargs
    )


@instantiate_parametrized_tests
class TestWithoutGpu(TestCase):
    def generate(self, *args, **kwargs):
        from torch.testing._internal.common_flex_hopper import hopper_kernels

        with hopper_kernels() as kernels:
            torch.compile(flex_attention)(*args, **kwargs)
        (kernel,) = kernels
        return kernel

    def test_cpu_tensors_are_refused(self):
        with self.assertRaisesRegex(NotImplementedError, "needs CUDA tensors"):
            flex_attention(*inputs("cpu"), kernel_options=HOPPER)

    def test_is_not_taken_on_other_devices(self):
        with gluon_kernels() as kernels:
            torch.compile(flex_attention)(*inputs("cpu"))
        self.assertEqual(kernels, [])

    @parametrize("head_dim", [subtest(128, decorators=[slowTest]), 192])
    def test_fits_an_h100(self, head_dim):
        mask = create_block_mask(causal, None, None, 256, 256, "cpu")
        kernel = self.generate(*inputs("cpu", head_dim), block_mask=mask)
        binary = compile_for_h100(kernel)
        self.assertIn(
            "setmaxnreg.inc.sync.aligned.u32 240", " ".join(binary.ptx.split())
        )
        self.assertLessEqual(binary.shared_bytes, H100_SHARED_MEMORY)
        self.assertLessEqual(binary.spilled_bytes, 16)
        self.assertFalse(binary.is_serialized)

    def test_the_widest_value_compiles_under_small_blocks(self):
        mask = create_block_mask(causal, None, None, 256, 256, "cpu", 64)
        kernel = self.generate(*inputs("cpu", 72, value_dim=256), block_mask=mask)
        self.assertFalse(compile_for_h100(kernel).is_serialized)

    def test_float8_takes_both_matmuls(self):
        qkv = [x.to(torch.float8_e4m3fn) for x in inputs("cpu", 128)]
        binary = compile_for_h100(self.generate(*qkv))
        self.assertEqual(
            set(re.findall(r"wgmma.mma_async\S*f32.(\w+)", binary.ptx)), {"e4m3"}
        )
        self.assertLessEqual(binary.spilled_bytes, 16)
        self.assertFalse(binary.is_serialized)

    def test_every_head_and_block_has_tiles(self):
        from torch._inductor.kernel.flex.hopper.config import forward_config
        from torch.testing._internal.common_flex_hopper import every_problem

        for problem in every_problem():
            tiles = forward_config(problem, stores_lse=True, stores_max=False)
            self.assertTrue(0 <= tiles.qk_columns - problem.qk_dim < 64)
            self.assertTrue(0 <= tiles.v_columns - problem.v_dim < 64)
            self.assertFalse(problem.q_block % tiles.tile)
            self.assertFalse(problem.kv_block % tiles.step)

    @parametrize("head_dim, value_dim, block", [(128, 128, 128), (72, 200, 64)])
    def test_emulated(self, head_dim, value_dim, block):
        from torch.testing._internal.common_flex_hopper import emulated_hopper

        def late_window(b, h, i, j):
            return (i - 140 >= j) & (i - j < 300 + 100 * h)

        options = {"kv_heads": 1, "kv_length": 333, "value_dim": value_dim}
        qkv = make_qkv("cpu", 1, 2, 450, head_dim, dtype=torch.half, **options)
        mask = create_block_mask(late_window, None, 2, 450, 333, "cpu", block)
        with emulated_hopper(), torch.no_grad():
            out, aux = torch.compile(flex_attention)(
                *qkv, None, mask, enable_gqa=True, return_aux=AuxRequest(lse=True)
            )
        expected, lse = dense_attention_with_lse(*qkv, late_window)
        assert_near(out, expected)
        assert_near(aux.lse, lse, "lse")

    def test_a_chunk_is_split_over_the_keys(self):
        from torch._inductor.kernel.flex.hopper import split
        from torch.testing._internal.common_flex_hopper import emulated_hopper

        # One split of the first batch has no step, and its first rows no key.
        def recent(b, h, i, j):
            return (j >= 500 - 450 * b) & (j < 400 + 2 * i)

        q, k, v = make_qkv("cpu", 2, 2, 100, kv_length=640, dtype=torch.half)
        mask = create_block_mask(recent, 2, None, 100, 640, "cpu")
        request = AuxRequest(lse=True)
        with (
            emulated_hopper(),
            torch.no_grad(),
            mock.patch.object(split, "_LEAST_KEYS", 128),
        ):
            (out, aux), (code,) = run_and_get_code(
                torch.compile(flex_attention), q, k, v, None, mask, return_aux=request
            )
        self.assertIn("splits=3", code)
        expected, lse = dense_attention_with_lse(q, k, v, recent)
        assert_near(out, expected)
        assert_near(aux.lse, lse, "lse")

    def test_grid_leaves_room_for_collectives(self):
        from torch._inductor.kernel.flex.hopper.call import grid

        meta = {"RESIDENT": 132, "PROGRAMS": 1, "LIFETIME": 1000}
        self.assertEqual(grid(50, 8, meta), (50, 1, 1))
        self.assertEqual(grid(1000, 8, meta), (132, 1, 1))
        # Each lifetime of work has a program, so none needs to outlive its own.
        self.assertGreaterEqual(grid(8000, 256, meta)[0], 8000 * 256 // 1000)
        with mock.patch("torch._C._get_sm_carveout_experimental", return_value=16):
            self.assertEqual(grid(8000, 256, meta), (116, 1, 1))

    def test_refusals_give_the_reason(self):
        small_blocks = create_block_mask(causal, None, None, 256, 256, "cpu", 32)
        for reason, qkv, kwargs in [
            ("all bfloat16 or all float16", inputs("cpu", dtype=torch.float), {}),
            (r"head dimensions .* not \(100, 100\)", inputs("cpu", 100), {}),
            ("multiple of 64", inputs("cpu"), {"block_mask": small_blocks}),
            ("fwd_BLOCK_M", inputs("cpu"), {"kernel_options": {"fwd_BLOCK_M": 64}}),
        ]:
            torch._dynamo.reset()
            with self.assertRaisesRegex(RuntimeError, f"cannot serve.*{reason}"):
                self.generate(*qkv, **kwargs)


class TestOnDevice(TestCase):
    def run_hopper(self, function):
        from torch.testing._internal.common_flex_hopper import run_and_count_kernels

        result, kernels = run_and_count_kernels(function)
        self.assertEqual(kernels, 1)
        return result

    def test_row_statistics_and_a_consumer(self, device):
        def late_queries(b, h, i, j):
            return i - 200 >= j

        @torch.compile
        def attend(q, k, v):
            out, aux = flex_attention(
                q,
                k,
                v,
                block_mask=mask,
                return_aux=AuxRequest(lse=True, max_scores=True),
                kernel_options=HOPPER,
            )
            return out.cos(), aux.lse, aux.max_scores

        q, k, v = inputs(device, 128, 700)
        mask = create_block_mask(late_queries, None, None, 700, 700, device)
        with config.patch(max_autotune=True):
            cosine, lse, max_scores = self.run_hopper(lambda: attend(q, k, v))
        out, expected_lse = dense_attention_with_lse(q, k, v, late_queries)
        assert_near(cosine, out.cos())
        assert_near(lse, expected_lse, "lse")
        scores = q.double() @ k.double().mT * 128**-0.5
        visible = torch.ones_like(scores, dtype=torch.bool).tril(-200)
        assert_near(max_scores, scores.where(visible, -torch.inf).amax(-1), "max")

    def test_one_query_and_a_negative_scale(self, device):
        qkv = inputs(device, 192, 1, kv_length=333)
        attend = torch.compile(flex_attention)
        out = self.run_hopper(lambda: attend(*qkv, scale=-0.1, kernel_options=HOPPER))
        assert_near(out, dense_attention(*qkv, scale=-0.1))

    def test_a_chunk_is_split_over_the_keys(self, device):
        def ends_the_cache(b, h, i, j):
            return j <= i + 9000 * b - 100

        q, k, v = inputs(device, 128, 200, kv_heads=2, kv_length=9100)
        mask = create_block_mask(ends_the_cache, 2, None, 200, 9100, device)
        (out, aux), (code,) = run_and_get_code(
            torch.compile(flex_attention),
            *(q, k, v, None, mask),
            enable_gqa=True,
            kernel_options=HOPPER,
            return_aux=AuxRequest(lse=True, max_scores=True),
        )
        self.assertIn("splits=8", code)
        expected, lse = dense_attention_with_lse(q, k, v, ends_the_cache)
        assert_near(out, expected)
        assert_near(aux.lse, lse, "lse")
        scores = q.double() @ k.double().repeat_interleave(2, 1).mT * 128**-0.5
        assert_near(aux.max_scores[1, :, -1], scores[1, :, -1].amax(-1), "max")

    @parametrize("dims, block", [((128, 128), 128), ((80, 256), 128), ((16, 48), 64)])
    def test_float8(self, device, dims, block):
        qkv = inputs(device, dims[0], 333, kv_length=700, value_dim=dims[1])
        qkv = [x.to(torch.float8_e4m3fn) for x in qkv]

        def window(b, h, i, j):
            return (3 * i > j) & (3 * i - j < 200)

        mask = create_block_mask(window, None, None, 333, 700, device, block)
        out, aux = self.run_hopper(
            lambda: torch.compile(flex_attention)(
                *qkv, None, mask, kernel_options=HOPPER, return_aux=AuxRequest(lse=True)
            )
        )
        expected, lse = dense_attention_with_lse(*qkv, window)
        assert_near(aux.lse, lse, "lse", torch.half)
        # The weights are rounded once, as is the output.
        rounding = (expected.to(out.dtype).double() - expected).norm()
        self.assertLess((out.double() - expected).norm(), 1.5 * rounding)

    def test_aot_inductor(self, device):
        mask = create_block_mask(causal, None, None, 1000, 1000, device)

        class Model(torch.nn.Module):
            def forward(self, q, k, v):
                return flex_attention(q, k, v, None, mask, kernel_options=HOPPER)

        qkv = make_qkv(device, 4, 8, 1000, 64, dtype=torch.half, requires_grad=False)
        program = torch.export.export(Model(), qkv)
        package = torch._inductor.aoti_compile_and_package(program)
        model = torch._inductor.aoti_load_package(package)
        for _ in range(2):
            assert_near(model(*qkv), dense_attention(*qkv, causal))

    def test_a_carveout_is_read_at_each_launch(self, device):
        qkv = make_qkv(device, 4, 16, 1024, 64, dtype=torch.half, requires_grad=False)
        attend = partial(torch.compile(flex_attention), *qkv, kernel_options=HOPPER)
        expected = attend()
        with mock.patch.object(
            torch._C, "_get_sm_carveout_experimental", return_value=16
        ) as asked:
            self.assertEqual(attend(), expected, rtol=0, atol=0)
        asked.assert_called()

    def test_tanh_is_accurate_near_zero_and_far_from_it(self, device):
        # With a single key, the logsumexp is the modified score.
        x = torch.logspace(-20, 3, 2048, device=device)
        x = torch.cat([x, -x])

        @torch.compile
        def tanh(q, k, v):
            return flex_attention(
                q,
                k,
                v,
                lambda score, b, h, i, j: x[i].tanh(),
                return_aux=AuxRequest(lse=True),
                kernel_options=HOPPER,
            )[1].lse

        actual = self.run_hopper(lambda: tanh(*inputs(device, 64, 4096, kv_length=1)))
        expected = x.double().tanh().expand_as(actual)
        self.assertEqual(actual.double(), expected, rtol=1e-5, atol=0)


instantiate_device_type_tests(TestOnDevice, globals(), only_for=("cuda",))


if __name__ == "__main__":
    run_tests()
