# Owner(s): ["module: flex attention"]

import hashlib
import inspect
from pathlib import Path
from unittest import mock

import torch
from torch._dynamo.utils import counters
from torch._inductor import async_compile, config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.graph import GraphLowering
from torch._inductor.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    create_block_mask,
    flex_attention,
)
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    assert_near,
    assert_near_with_grads,
    dense_attention_with_lse,
    document_ids,
    make_qkv,
)
from torch.testing._internal.common_flex_hopper import (
    emulated_hopper,
    every_problem,
    HOPPER,
    hopper_kernels,
    run_and_count_kernels,
)
from torch.testing._internal.common_gluon import compile_for_h100, H100_SHARED_MEMORY
from torch.testing._internal.common_utils import (
    DeterministicGuard,
    instantiate_parametrized_tests,
    parametrize,
    slowTest,
    subtest,
)


def causal(b, h, i, j):
    return i >= j


def with_gaps(b, h, i, j):
    """Differs by head, and leaves whole blocks of queries and of keys unused."""
    return (i >= j + 150 * h) & (j // 256 != 1)


def soft_cap(score, b, h, i, j):
    return 2 * torch.tanh(score / 2)


def inputs(device, head_dim, length, dtype=torch.half, heads=4, **kwargs):
    kwargs = {"value_dim": min(head_dim, 128), "dtype": dtype} | kwargs
    return make_qkv(device, 2, heads, length, head_dim, **kwargs)


def attend(q, k, v, score_mod=None, mask=None):
    aux = AuxRequest(lse=True)
    out, aux = flex_attention(
        q, k, v, score_mod, mask, enable_gqa=True, kernel_options=HOPPER, return_aux=aux
    )
    return out, aux.lse


@instantiate_parametrized_tests
class TestWithoutGpu(TestCase):
    def generate(self, head_dim, score_mod=None, length=256, mask_mod=causal):
        qkv = inputs("cpu", head_dim, length)
        mask = create_block_mask(mask_mod, None, None, length, length, "cpu")
        with hopper_kernels() as kernels:
            out = torch.compile(flex_attention)(*qkv, score_mod, mask)
            out.backward(torch.ones_like(out))
        return kernels

    @parametrize("head_dim", [subtest(128, decorators=[slowTest]), 192])
    def test_fits_an_h100(self, head_dim):
        _, prepare, backward = self.generate(head_dim)
        self.assertIn("ld.global.v4", compile_for_h100(prepare).ptx)
        binary = compile_for_h100(backward)
        self.assertIn("cp.reduce.async.bulk.tensor", binary.ptx)
        self.assertLessEqual(binary.shared_bytes, H100_SHARED_MEMORY)
        self.assertLessEqual(binary.spilled_bytes, 160)
        self.assertFalse(binary.is_serialized)
        # The mask's comparisons stay in predicates, and are not packed into bits.
        self.assertNotRegex(binary.ptx, r"selp\.[bu]16")

    # As on a GPU, where a 0-dim tensor is not passed by value.
    @mock.patch.object(GraphLowering, "is_unspec_arg", lambda *_: False)
    def test_captured_gradients_compile(self):
        scale = torch.ones((), requires_grad=True)
        bias = torch.ones(200, requires_grad=True)
        slopes = torch.ones(4, requires_grad=True)
        *_, kernel = self.generate(
            128, lambda s, b, h, i, j: s * scale + bias[j] + slopes[h] * (j - i), 200
        )
        binary = compile_for_h100(kernel)
        self.assertRegex(binary.ptx, r"(atom|red)\.global\S*add")
        self.assertLessEqual(binary.shared_bytes, H100_SHARED_MEMORY)

    def test_every_release_generates_the_same_code(self):
        """So a release of PyTorch that generates other code is noticed with no GPU."""
        bias = torch.ones(256)
        kernels = self.generate(
            128, lambda s, b, h, i, j: soft_cap(s, b, h, i, j) + bias[j]
        )
        files = [Path(inspect.getfile(kernel.fn.fn)) for kernel in kernels]
        code = "".join(file.read_text().partition("@gluon.jit")[2] for file in files)
        self.assertIn("backward.run", code)
        digest = hashlib.sha256(code.encode()).hexdigest()[:16]
        self.assertExpectedInline(digest, """c88661bce6f199bd""")

    def test_lookups_and_remainders_are_left_to_the_compiler(self):
        table = torch.ones(31)
        *_, kernel = self.generate(
            64,
            lambda s, b, h, i, j: s + table[(j - i).clamp(-15, 15) + 15],
            mask_mod=lambda b, h, i, j: (i >= j) & ((i - j) % 3 == 0),
        )
        code = Path(inspect.getfile(kernel.fn.fn)).read_text()
        # That one is i >= j.
        self.assertEqual(code.count("gluon_helpers.compare("), 1)

    def test_unused_results_are_not_stored(self):
        q, k, v = inputs("cpu", 64, 256, requires_grad=False)
        aux = AuxRequest(lse=True)
        with hopper_kernels() as kernels:
            torch.compile(lambda: flex_attention(q, k, v, return_aux=aux)[1].lse)()
            torch.compile(flex_attention)(q.requires_grad_(), k, v).sum().backward()
        for kernel in (kernels[0], kernels[-1]):
            self.assertNotIn("out_ptr0", kernel.triton_meta["signature"])
        self.assertIn("cp.reduce.async.bulk.tensor", compile_for_h100(kernel).ptx)

    def test_every_head_and_block_has_tiles(self):
        from torch._inductor.kernel.flex.hopper.backward_config import backward_config

        for problem in every_problem():
            tiles = backward_config(problem, is_half=False, ordered=False)
            self.assertFalse(problem.kv_block % tiles.tile)
            self.assertFalse(problem.q_block % tiles.step)
            columns = sum(share.width for role in tiles.roles for share in role.shares)
            self.assertEqual(columns, tiles.qk_columns * tiles.step // 64)

    @parametrize(
        "head_dim, value_dim, block",
        [
            (128, 128, 128),
            subtest((40, 64, 128), decorators=[slowTest]),
            subtest((192, 128, 128), decorators=[slowTest]),
            (72, 200, 64),
        ],
    )
    def test_emulated(self, head_dim, value_dim, block):
        def band(b, h, i, j):
            return (i >= j + 140 * h) & (j // 128 != 1)

        options = {"kv_heads": 1, "kv_length": 400, "value_dim": value_dim}
        qkv = make_qkv("cpu", 1, 2, 333, head_dim, dtype=torch.half, **options)
        mask = create_block_mask(band, None, 2, 333, 400, "cpu", block)
        with emulated_hopper():
            out, aux = torch.compile(flex_attention)(
                *qkv, None, mask, enable_gqa=True, return_aux=AuxRequest(lse=True)
            )
            expected = dense_attention_with_lse(*qkv, band)
            assert_near_with_grads((out, aux.lse), expected, qkv)

    def test_deterministic_mode_ignores_the_order_in_which_roles_run(self):
        qkv = make_qkv("cpu", 1, 1, 256, 64, kv_length=640, dtype=torch.half)
        cotangent = torch.randn_like(qkv[0])
        with emulated_hopper(), DeterministicGuard(True):
            out = torch.compile(flex_attention)(*qkv)
            first, *others = (
                torch.autograd.grad(out, qkv, cotangent, retain_graph=True)
                for _ in range(3)
            )
        self.assertEqual(others, [first, first], rtol=0, atol=0)
        out, _ = dense_attention_with_lse(*qkv)
        for pair in zip(first, torch.autograd.grad(out, qkv, cotangent.double())):
            assert_near(*pair)


class TestOnDevice(TestCase):
    def check(self, qkv, mask_mod=None, score_mod=None, mask=None, leaves=None):
        q, k, _ = qkv
        if mask_mod and not mask:
            mask = create_block_mask(mask_mod, *q.shape[:3], k.size(2), q.device)

        def compare():
            assert_near_with_grads(
                torch.compile(attend)(*qkv, score_mod, mask),
                dense_attention_with_lse(*qkv, mask_mod, score_mod),
                leaves or qkv,
            )

        self.assertEqual(run_and_count_kernels(compare)[1], 2)

    def test_more_tiles_than_multiprocessors(self, device):
        qkv = inputs(device, 128, 1152, torch.bfloat16, heads=16, kv_heads=4)
        by_token = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in qkv]
        self.check(by_token, causal)

    def test_ragged_documents(self, device):
        ids = document_ids(device, 300, 777, length=1000)
        self.check(
            inputs(device, 192, 1000),
            lambda b, h, i, j: (i >= j) & (ids[b, i] == ids[b, j]),
        )

    @parametrize("head_dim, value_dim, block", [(256, 256, 128), (72, 8, 64)])
    def test_other_heads_and_blocks(self, device, head_dim, value_dim, block):
        qkv = inputs(device, head_dim, 700, value_dim=value_dim, kv_heads=2)
        mask = create_block_mask(with_gaps, None, 4, 700, 700, device, block)
        self.check(qkv, with_gaps, mask=mask)

    def test_comparisons_keep_their_signs_and_widths(self, device):
        small = torch.randint(-2, 3, (256,), device=device, dtype=torch.int32)
        # Their low words are equal where their high words are not.
        wide = small.flip(0).long() * 2**32 + small.roll(1)
        byte = (small % 2 * 200).byte()

        def parity(b, h, i, j):
            return (
                (wide[i] == wide[j])
                ^ (wide[i] < wide[j] - 1)
                ^ (small[i] >= wide[j])
                ^ (small[i] != small[j])
                ^ (small[j] <= i - 128)
                ^ (byte[i] > small[j])
                ^ (byte[i] > byte[j])
            )

        self.check(inputs(device, 64, 256), parity)

    def test_no_mask(self, device):
        self.check(inputs(device, 64, 301, kv_length=777))

    def test_only_the_query_has_a_gradient(self, device):
        q, k, v = inputs(device, 192, 300)
        self.check((q, k.detach(), v.detach()), causal, leaves=(q,))

    def test_soft_cap_and_keys_shared_by_the_batch(self, device):
        q, k, v = inputs(device, 128, 768, kv_heads=2)
        self.check((q, k[:1], v[:1]), lambda b, h, i, j: (i - j).abs() < 300, soft_cap)

    def test_alibi_with_empty_rows(self, device):
        slopes = torch.rand(4, device=device) / 8
        qkv = inputs(device, 64, 900, kv_heads=1)
        self.check(qkv, with_gaps, lambda s, b, h, i, j: s + slopes[h] * (j - i))

    def test_large_blocks_with_empty_rows(self, device):
        qkv = inputs(device, 128, 1100, heads=8, kv_heads=2, kv_length=801)
        mask = create_block_mask(with_gaps, None, 8, 1100, 801, device, 256)
        self.check(qkv, with_gaps, mask=mask)

    def test_captured_gradients(self, device):
        scale = torch.tensor(0.7, device=device, requires_grad=True)
        bias = torch.randn(4, 400, device=device, requires_grad=True)
        qkv = inputs(device, 192, 400)
        self.check(
            qkv,
            causal,
            lambda s, b, h, i, j: s * scale + bias[h, (i - j).abs()],
            leaves=(*qkv, scale, bias),
        )

    def test_tiny_float16_weights_under_a_scaled_loss(self, device):
        def sink(score, b, h, i, j):
            return score + 18 * (j == 0)

        qkv = inputs(device, 64, 256)
        cotangent = 1000 * torch.randn_like(qkv[0])

        def key_gradient(out):
            (grad,) = torch.autograd.grad(out, qkv[1], cotangent.to(out.dtype))
            return grad[:, :, 1:].double()

        actual = key_gradient(torch.compile(attend)(*qkv, sink)[0])
        expected = key_gradient(dense_attention_with_lse(*qkv, None, sink)[0])
        self.assertLess((actual - expected).norm(), 0.005 * expected.norm())

    def test_new_lengths_need_no_recompile(self, device):
        compiled = torch.compile(attend, dynamic=True)
        for step, lengths in enumerate([(900, 600), (1024, 1024), (257, 1500)]):
            qkv = inputs(
                device, 128, lengths[0], heads=6, kv_heads=3, kv_length=lengths[1]
            )
            mask = create_block_mask(causal, None, None, *lengths, device)
            with torch._dynamo.config.patch(error_on_recompile=step > 0):
                actual = compiled(*qkv, None, mask)
            assert_near_with_grads(actual, dense_attention_with_lse(*qkv, causal), qkv)

    def test_compile_workers_and_caches(self, device):
        qkv = inputs(device, 64, 300)
        with config.patch(compile_threads=2):
            self.addCleanup(async_compile.shutdown_compile_workers)
            async_compile.AsyncCompile.wait_pool_ready()
            self.check(qkv, causal)
        torch._dynamo.reset()
        PyCodeCache.cache_clear()
        async_compile.CompiledTritonKernels.cache_clear()
        counters.clear()
        self.check(qkv, causal)
        self.assertEqual(counters["inductor"]["fxgraph_cache_hit"], 2)

    def test_no_synchronization(self, device):
        qkv = inputs(device, 64, 300)
        compiled = torch.compile(attend)
        compiled(*qkv)[0].sum().backward()
        self.addCleanup(torch.cuda.set_sync_debug_mode, "default")
        torch.cuda.set_sync_debug_mode("error")
        _, kernels = run_and_count_kernels(lambda: compiled(*qkv)[0].sum().backward())
        self.assertEqual(kernels, 2)

    def test_backward_memory(self, device):
        qkv = inputs(device, 128, 8192, heads=8, kv_heads=2)
        compiled = torch.compile(attend)
        cotangent = torch.randn_like(qkv[0])
        for _ in range(2):  # The first compiles.
            out, _ = compiled(*qkv)
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            torch.autograd.grad(out, qkv, cotangent)
        extra = torch.cuda.max_memory_allocated() - before - sum(x.nbytes for x in qkv)
        self.assertLess(extra, 1.1 * 4 * qkv[0].numel())

    def test_odd_layouts_and_lists_of_unequal_width(self, device):
        q, k, v = inputs(device, 64, 512)
        unaligned = torch.nn.functional.pad(q, (1, 2))[..., 1:65]
        sliced = torch.cat([v, k], -1)[..., 64:]
        repeated = v[:, :1].expand_as(v)
        wide = create_block_mask(causal, None, None, 512, 512, device)
        mask = BlockMask.from_kv_blocks(
            wide.kv_num_blocks,
            wide.kv_indices[..., :1].contiguous(),
            wide.full_kv_num_blocks,
            wide.full_kv_indices[..., :3],
            mask_mod=causal,
            seq_lengths=(512, 512),
        )
        self.check((unaligned, sliced, repeated), causal, mask=mask)

    def test_offsets_past_32_bits(self, device):
        q, k, v = inputs(device, 128, 256)
        storage = torch.empty(2**31 + q[0].numel(), device=device, dtype=q.dtype)
        far = storage.as_strided(k.shape, (2**31, *k.stride()[1:])).copy_(k.detach())
        self.check((q, far.detach().requires_grad_(), v), causal)

    def test_deterministic_mode(self, device):
        qkv = inputs(device, 128, 2000, torch.bfloat16, heads=16, kv_heads=8)
        cotangent = torch.randn_like(qkv[0])
        ids = document_ids(device, 300, 1777, length=2000)

        def documents(b, h, i, j):
            return ids[b, i] == ids[b, j]

        mask = create_block_mask(documents, 2, None, 2000, 2000, device)
        compiled, side = torch.compile(attend), torch.cuda.Stream(priority=-1)
        square = torch.ones(1024, 1024, device=device)

        def gradients():
            return torch.autograd.grad(compiled(*qkv, None, mask)[0], qkv, cotangent)

        with DeterministicGuard(True):
            first, kernels = run_and_count_kernels(gradients)
            for run in range(100):
                with torch.cuda.stream(side):
                    torch.cuda._sleep(run % 2 * 2_000_000)
                    for _ in range(run % 20):
                        square.sin_()
                self.assertTrue(all(map(torch.equal, first, gradients())))
        self.assertEqual(kernels, 2)
        out, _ = dense_attention_with_lse(*qkv, documents)
        for pair in zip(first, torch.autograd.grad(out, qkv, cotangent.double())):
            assert_near(*pair)

    def test_changing_masks_under_cuda_graphs(self, device):
        def window(width):
            return lambda b, h, i, j: (i >= j) & (i - j < width)

        qkv = inputs(device, 128, 1024, heads=12)
        cotangent = torch.randn_like(qkv[0])
        mods = [window(torch.tensor(w, device=device)) for w in (0, 100, 400, 1024)]
        masks = [create_block_mask(mod, 1, 1, 1024, 1024, device) for mod in mods]
        expected = []
        for mod in mods:
            out, _ = dense_attention_with_lse(*qkv, mod)
            expected.append((out, *torch.autograd.grad(out, qkv, cotangent.double())))

        compiled = torch.compile(attend, mode="reduce-overhead")
        for step in range(1000):
            torch.compiler.cudagraph_mark_step_begin()
            out, _ = compiled(*qkv, None, masks[step % 4])
            actual = (out, *torch.autograd.grad(out, qkv, cotangent))
            if step % 37 == 0:
                for pair in zip(actual, expected[step % 4]):
                    assert_near(*pair)
        self.assertEqual(counters["inductor"]["cudagraph_skips"], 0)


instantiate_device_type_tests(TestOnDevice, globals(), only_for=("cuda",))


if __name__ == "__main__":
    run_tests()
