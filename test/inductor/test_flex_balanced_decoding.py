# Owner(s): ["module: flex attention"]

import zipfile

import torch
from torch._inductor import config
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
    dense_attention,
    dense_attention_with_lse,
    make_qkv,
)
from torch.testing._internal.common_gluon import compile_for, gluon_kernels
from torch.testing._internal.common_utils import (
    DeterministicGuard,
    instantiate_parametrized_tests,
    parametrize,
    slowTest,
    subtest,
)


def inputs(device, batch, heads, kv_length, length=1, dim=16, **kwargs):
    kwargs = {"kv_heads": 1, "dtype": torch.half, "requires_grad": False} | kwargs
    return make_qkv(device, batch, heads, length, dim, kv_length=kv_length, **kwargs)


def written(lengths):
    return lambda b, h, i, j: j < lengths[b]


def mask_of(lengths, kv_length, length=1, block=128):
    return create_block_mask(
        written(lengths), len(lengths), None, length, kv_length, lengths.device, block
    )


def decoding_kernels_of(*args):
    from torch.testing._internal.common_flex_decoding import decoding_kernels_of

    return decoding_kernels_of(*args)


def attend(*args, **kwargs):
    return torch.compile(flex_attention)(*args, enable_gqa=True, **kwargs)


@instantiate_parametrized_tests
class TestWithoutGpu(TestCase):
    def generate(self, *args, shared_bytes=227 * 1024, **kwargs):
        from torch.testing._internal.common_flex_decoding import as_on_gpu

        torch._dynamo.reset()
        with as_on_gpu(100, shared_bytes), gluon_kernels("flex.decoding") as kernels:
            attend(*args, **kwargs)
        return kernels

    def test_few_queries_take_it_unless_something_else_is_asked_for(self):
        qkv = inputs("cpu", 2, 4, 1000)
        self.assertEqual(len(self.generate(*qkv)), 2)
        for options in ({"BACKEND": "TRITON_DECODE"}, {"SPLIT_KV": 2}):
            self.assertEqual(self.generate(*qkv, kernel_options=options), [])
        with config.patch(flex_attention_balanced_decoding=False):
            self.assertEqual(self.generate(*qkv), [])

    def test_more_queries_take_it_if_they_would_leave_the_gpu_idle(self):
        for heads, kv_length, kernels in [(4, 4096, 2), (64, 4096, 0), (4, 512, 0)]:
            qkv = inputs("cpu", 1, heads, kv_length, length=256)
            self.assertEqual(len(self.generate(*qkv)), kernels)

    @parametrize(
        "capability, kilobytes", [(86, 99), subtest((90, 227), decorators=[slowTest])]
    )
    @parametrize(
        "heads, length, dim, dtype",
        [
            (8, 8, 128, torch.half),
            subtest((4, 1, 128, torch.half), decorators=[slowTest]),
            subtest((8, 100, 128, torch.half), decorators=[slowTest]),
            subtest((8, 100, 256, torch.half), decorators=[slowTest]),
            subtest((8, 4, 256, torch.float), decorators=[slowTest]),
            subtest((16, 1, 576, torch.half), decorators=[slowTest]),
            subtest((128, 1, 576, torch.half), decorators=[slowTest]),
        ],
    )
    def test_fits_shared_memory(self, capability, kilobytes, heads, length, dim, dtype):
        q, k, _ = inputs("cpu", 2, heads, 1024, length, dim, dtype=dtype)
        bias = torch.zeros(heads, 1024)
        kernel, _ = self.generate(
            *(q, k, k.clone()[..., :512]),
            lambda s, b, h, i, j: s + bias[h, j],
            mask_of(torch.tensor([5, 1000]), 1024, length),
            shared_bytes=kilobytes * 1024,
        )
        binary = compile_for(kernel, capability)
        self.assertLessEqual(binary.shared_bytes, kilobytes * 1024)


class TestDecoding(TestCase):
    def test_one_long_row_among_short_and_empty_ones(self, device):
        lengths = torch.tensor([0, 3, 1900, 0, 130], device=device)
        q, k, v = inputs(device, 5, 7, 1900)
        request = AuxRequest(lse=True)
        with decoding_kernels_of(device, 20):
            out, aux = attend(q, k, v, None, mask_of(lengths, 1900), return_aux=request)
        expected, lse = dense_attention_with_lse(q, k, v, written(lengths))
        assert_near(out, expected)
        assert_near(aux.lse, lse, "lse")

    def test_only_listed_blocks_count_and_full_ones_skip_mask_mod(self, device):
        def table(*values):
            return torch.tensor([[values]], dtype=torch.int32, device=device)

        mask = BlockMask.from_kv_blocks(
            *(table(2), table([18, 3, 7]), table(3), table([9, 0, 17, 5, 5])),
            BLOCK_SIZE=(1, 16),
            mask_mod=lambda b, h, i, j: j % 2 == 0,
            seq_lengths=(1, 300),
        )

        def meant(b, h, i, j):
            def is_in(*blocks):
                return torch.isin(j // 16, torch.tensor(blocks, device=device))

            return is_in(9, 0, 17) | (is_in(18, 3) & (j % 2 == 0))

        qkv = inputs(device, 2, 2, 300)
        with decoding_kernels_of(device):
            assert_near(attend(*qkv, None, mask), dense_attention(*qkv, meant))

    def test_values_may_or_may_not_be_a_slice_of_the_keys(self, device):
        q, k, v = inputs(device, 2, 3, 300, dim=288)
        with decoding_kernels_of(device):
            for value in (k[..., :256], v[..., :256]):
                assert_near(attend(q, k, value), dense_attention(q, k, value))

    def test_keys_that_are_a_slice_of_the_values(self, device):
        q, _, v = inputs(device, 1, 1, 40, dim=448, value_dim=512)
        with decoding_kernels_of(device):
            assert_near(attend(q, v[..., :448], v), dense_attention(q, v[..., :448], v))

    def test_a_dynamic_batch_and_draft_with_gradients(self, device):
        compiled = torch.compile(flex_attention, dynamic=True)
        with (
            decoding_kernels_of(device),
            torch._dynamo.config.patch(error_on_recompile=True),
        ):
            for batch, length, kv_length in [(2, 3, 300), (5, 21, 70)]:
                qkv = inputs(device, batch, 4, kv_length, length, requires_grad=True)
                out = compiled(*qkv, enable_gqa=True)
                assert_near_with_grads(out, dense_attention(*qkv), qkv)

    def test_a_deterministic_row_does_not_depend_on_its_batch(self, device):
        q, k, v = inputs(device, 3, 4, 1500, dtype=torch.float)
        lengths = torch.tensor([1500, 700, 200], device=device)
        with decoding_kernels_of(device), DeterministicGuard(True):
            together = attend(q, k, v, None, mask_of(lengths, 1500))
            for row, padded in [(1, 768), (2, 256)]:
                alone = attend(
                    q[row : row + 1],
                    *(x[row : row + 1, :, :padded].clone() for x in (k, v)),
                    block_mask=mask_of(lengths[row : row + 1], padded),
                )
                self.assertEqual(alone[0], together[row], rtol=0, atol=0)
        assert_near(together, dense_attention(q, k, v, written(lengths)))


class TestOnDevice(TestCase):
    def test_one_cuda_graph_serves_any_lengths(self, device):
        qkv = inputs(device, 6, 10, 4096, dim=128, kv_heads=2)
        lengths = torch.zeros(6, dtype=torch.long, device=device)
        mask = mask_of(lengths, 4096, block=(1, 16))
        attend(*qkv, None, mask)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = attend(*qkv, None, mask)
        for _ in range(5):
            lengths.random_(0, 4097)
            new = mask_of(lengths, 4096, block=(1, 16))
            torch._foreach_copy_(mask.as_tuple()[2:6], new.as_tuple()[2:6])
            graph.replay()
            first = out.clone()
            assert_near(first, dense_attention(*qkv, written(lengths)))
            for _ in range(20):
                graph.replay()
                self.assertEqual(out, first, rtol=0, atol=0)

    def test_a_batch_of_over_65535_rows(self, device):
        qkv = inputs(device, 66_000, 2, 272)
        lengths = torch.randint(273, (66_000,), device=device)
        with decoding_kernels_of(device):
            out = attend(*qkv, None, mask_of(lengths, 272, block=(1, 64)))
        expected = dense_attention(*(x[::99] for x in qkv), written(lengths[::99]))
        assert_near(out[::99], expected)

    def test_maxima_of_a_chunk_in_float32(self, device):
        q, k, v = inputs(device, 1, 2, 5000, 200, 64, dtype=torch.float)
        out, aux = attend(q, k, v, return_aux=AuxRequest(max_scores=True))
        assert_near(out, dense_attention(q, k, v))
        assert_near(aux.max_scores, (q.double() @ k.double().mT / 8).amax(-1), "max")

    def test_float8_queries(self, device):
        qkv = [x.to(torch.float8_e4m3fn) for x in inputs(device, 2, 4, 900, dim=64)]
        expected = dense_attention(*qkv)
        rounding = (expected.to(qkv[0].dtype).double() - expected).norm()
        self.assertLess((attend(*qkv).double() - expected).norm(), 1.1 * rounding)

    def test_aot_inductor(self, device):
        lengths = torch.tensor([900, 3], device=device)
        mask = mask_of(lengths, 1000)

        class Model(torch.nn.Module):
            def forward(self, q, k, v):
                return flex_attention(q, k, v, None, mask, enable_gqa=True)

        qkv = inputs(device, 2, 5, 1000, dim=64)
        program = torch.export.export(Model(), qkv)
        package = torch._inductor.aoti_compile_and_package(program)
        with zipfile.ZipFile(package) as files:
            sources = [files.read(n) for n in files.namelist() if n.endswith(".cpp")]
        self.assertIn(b"flex.decoding", b"".join(sources))
        out = torch._inductor.aoti_load_package(package)(*qkv)
        assert_near(out, dense_attention(*qkv, written(lengths)))


instantiate_device_type_tests(TestDecoding, globals(), only_for=("cpu", "cuda"))
instantiate_device_type_tests(TestOnDevice, globals(), only_for=("cuda",))

if __name__ == "__main__":
    run_tests()
