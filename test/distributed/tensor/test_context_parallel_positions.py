# Owner(s): ["oncall: distributed"]

import warnings
from unittest import mock

import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.experimental._attention import (
    _context_parallel_shard,
    _ContextParallel,
    _HeadTailLoadBalancer,
    _PerDocumentHeadTailLoadBalancer,
    context_parallel,
)
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_fake_world import fake_world
from torch.testing._internal.common_flex_attention import (
    allow_cpu_gradients,
    assert_near,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.common_ranks import run_on_ranks
from torch.testing._internal.common_utils import run_tests, TestCase


def causal(b, h, i, j):
    return i >= j


def penalty(score, b, h, i, j):
    return score - 0.1 * (i - j).abs()


class Attention(torch.nn.Module):
    def forward(self, query, key, value, score_mod=None, block_mask=None):
        return flex_attention(query, key, value, score_mod, block_mask)


def parallel_attention(mesh):
    style = _ContextParallel(2, _ContextParallel.AttentionType.FLEX)
    return parallelize_module(Attention(), mesh, style)


@allow_cpu_gradients()
def attend_with_penalty(device):
    mesh = init_device_mesh(device, (2,))
    whole = make_qkv(device)
    mask = create_block_mask(causal, None, None, 256, 256, device)
    out = dense_attention(*whole, causal, penalty)
    grads = torch.autograd.grad(out.square().sum(), whole)
    buffers = [mask, *(x.detach() for x in (*whole, out, *grads))]
    for balancer in (
        None,
        _HeadTailLoadBalancer(256, 2, device),
        _PerDocumentHeadTailLoadBalancer([[256], [64, 192]], 2, device),
    ):
        local, *shards = _context_parallel_shard(mesh, buffers, [2] * 8, balancer)
        inputs = [x.requires_grad_() for x in shards[:3]]
        out = parallel_attention(mesh)(*inputs, penalty, local)
        grads = torch.autograd.grad(out.square().sum(), inputs)
        for pair in zip((out, *grads), shards[3:], strict=True):
            assert_near(*pair)


@allow_cpu_gradients()
class TestContextParallelPositions(TestCase):
    def test_flex_attention_refuses_shards_for_sdpa(self, device):
        q, k, v = make_qkv(device, requires_grad=False)
        with fake_world(2):
            mesh = init_device_mesh(q.device.type, (2,))
            with context_parallel(mesh, buffers=[q], buffer_seq_dims=[2]):
                with self.assertRaisesRegex(NotImplementedError, "keys alone"):
                    flex_attention(q, q, q)
                assert_near(flex_attention(q, k, v), dense_attention(q, k, v))
        half = k[:, :, :128]
        assert_near(flex_attention(q, half, half), dense_attention(q, half, half))

    def test_guessing_positions_warns_once(self, device):
        from torch.nn.attention import _sequence_shards

        def count_warnings(attend, score_mod, positions=None):
            mask.score_mod_positions = positions
            with (
                mock.patch.object(_sequence_shards, "_has_warned", False),
                warnings.catch_warnings(record=True) as caught,
            ):
                warnings.simplefilter("always")
                for _ in range(2):
                    attend(q[:, :, :128], k, v, score_mod, mask)
            return sum("score_mod_positions" in str(x.message) for x in caught)

        q, k, v = make_qkv(device, requires_grad=False)
        with fake_world(2):
            whole = create_block_mask(causal, None, None, 256, 256, device)
            mesh = init_device_mesh(q.device.type, (2,))
            (mask,) = _context_parallel_shard(mesh, [whole], [2])
        compiled = torch.compile(flex_attention, backend="eager", fullgraph=True)
        for attend in (flex_attention, compiled):
            self.assertEqual(count_warnings(attend, penalty), 1)
            self.assertEqual(count_warnings(attend, penalty, "global"), 0)
            self.assertEqual(count_warnings(attend, lambda s, b, h, i, j: s * h), 0)

    def test_score_mod_without_positions_is_refused(self, device):
        q, k, v = make_qkv(device, batch=1, length=128)
        with fake_world(2):
            mesh = init_device_mesh(q.device.type, (2,))
            attention = parallel_attention(mesh)
            with self.assertRaisesRegex(ValueError, "come with the mask"):
                attention(q, k, v, score_mod=penalty)
            out = attention(q, k, v, lambda score, b, h, i, j: score.tanh())
            self.assertEqual(out.shape, q.shape)

            mask = create_block_mask(causal, None, None, 256, 256, device)
            balancer = _PerDocumentHeadTailLoadBalancer([[256], [64, 192]], 2, device)
            (local,) = _context_parallel_shard(mesh, [mask], [2], balancer)
            with self.assertRaisesRegex(ValueError, "each of 2 rows"):
                attention(q, k, v, penalty, local)

    def test_fourth_argument_need_not_be_a_score_mod(self, device):
        class Activated(torch.nn.Module):
            def forward(self, query, key, value, activation):
                return activation(query)

        class Penalty(torch.nn.Module):
            def forward(self, score, b, h, i, j):
                return penalty(score, b, h, i, j)

        q, k, v = make_qkv(device, batch=1, length=128, requires_grad=False)
        with fake_world(2):
            mesh = init_device_mesh(q.device.type, (2,))
            style = _ContextParallel(2, _ContextParallel.AttentionType.FLEX)
            module = parallelize_module(Activated(), mesh, style)
            compiled = torch.compile(module, backend="eager")
            for activation in (F.gelu, F.silu, torch.nn.Tanh(), lambda x: 2 * x):
                for call in (module, compiled):
                    self.assertEqual(call(q, k, v, activation), activation(q))
            for score_mod in (penalty, Penalty(), lambda *args: penalty(*args)):
                with self.assertRaisesRegex(ValueError, "come with the mask"):
                    parallel_attention(mesh)(q, k, v, score_mod)

    def second_of_two(self, device):
        """Whole inputs, and the mask of the last 128 queries."""
        self.enterContext(fake_world(2, rank=1))
        q, k, v = make_qkv(device, requires_grad=False)
        mesh = init_device_mesh(q.device.type, (2,))
        mask = create_block_mask(causal, None, None, 256, 256, device)
        return mesh, (q, k, v), _context_parallel_shard(mesh, [mask], [2])[0]

    def test_score_mod_that_looks_up_a_shard_keeps_local_positions(self, device):
        _, (q, k, v), mask = self.second_of_two(device)
        bias = torch.randn(2, 256, 256, device=device)
        rows = bias[:, 128:]
        whole = lambda score, b, h, i, j: score + bias[h, i, j]
        expected = dense_attention(q, k, v, causal, whole)[:, :, 128:]
        compiled = torch.compile(flex_attention, backend="eager", fullgraph=True)
        for attend, score_mod in (
            (flex_attention, lambda score, b, h, i, j: score + rows[h][i][j]),
            (compiled, lambda score, b, h, i, j: score + rows[h, i, j]),
            (compiled, whole),
        ):
            assert_near(attend(q[:, :, 128:], k, v, score_mod, mask), expected)

    def test_score_mod_with_its_own_offset_is_refused_or_declared(self, device):
        _, (q, k, v), mask = self.second_of_two(device)
        expected = dense_attention(q, k, v, causal, penalty)[:, :, 128:]
        inputs = q[:, :, 128:], k, v

        def shifted(offset):
            return lambda score, b, h, i, j: score - 0.1 * (j - i - offset).abs()

        with self.assertRaisesRegex(ValueError, "this rank's offset"):
            flex_attention(*inputs, shifted(128), mask)
        if not q.is_cuda:  # where a failed assertion would end the process
            with self.assertRaisesRegex(RuntimeError, "this rank's offset"):
                flex_attention(*inputs, shifted(torch.tensor(128)), mask)
        compiled = torch.compile(flex_attention, backend="eager", fullgraph=True)
        zero = torch.tensor(0, device=device)
        assert_near(compiled(*inputs, shifted(zero), mask), expected)

        mask.score_mod_positions = "local"
        assert_near(compiled(*inputs, shifted(128), mask), expected)
        mask.score_mod_positions = "global"
        expected = dense_attention(q, k, v, causal, shifted(128))[:, :, 128:]
        assert_near(flex_attention(*inputs, shifted(128), mask), expected)

    def test_score_mod_that_needs_no_positions_needs_no_mask(self, device):
        mesh, (q, k, v), _ = self.second_of_two(device)
        style = _ContextParallel(2, _ContextParallel.AttentionType.FLEX)
        for score_mod in (
            lambda score, b, h, i, j: score + 0.1 * j,
            lambda score, b, h, i, j: penalty(score, b, h, i + 256, j),
        ):
            args, _ = style.flex_input_fn(None, (q, k, v, score_mod), {}, mesh)
            self.assertIs(args[3], score_mod)
            _context_parallel_shard(
                mesh, [q], [2], _HeadTailLoadBalancer(256, 2, device)
            )
            with self.assertRaisesRegex(ValueError, "come with the mask"):
                style.flex_input_fn(None, (q, k, v, score_mod), {}, mesh)
            _context_parallel_shard(mesh, [q], [2])

    def test_a_row_of_dtensors_keeps_its_positions(self, device):
        """A mask of one row, whose function reads b, is built anew for each shard."""
        self.enterContext(fake_world(4, rank=3))
        q, k, v = make_qkv(device, requires_grad=False)
        mesh = init_device_mesh(q.device.type, (2, 2), mesh_dim_names=("dp", "cp"))
        by_row = lambda b, h, i, j: i + 50 * b >= j
        mask = create_block_mask(by_row, None, None, 256, 256, device)
        (mask,) = _context_parallel_shard(mesh["cp"], [mask], [2])
        rows = [
            DTensor.from_local(x[1:], mesh["dp"], [Shard(0)])
            for x in (q[:, :, 128:], k, v)
        ]
        attend = torch.compile(flex_attention, backend="eager", fullgraph=True)
        out = attend(*rows, penalty, mask).to_local()
        assert_near(out, dense_attention(q, k, v, by_row, penalty)[1:, :, 128:])

    def test_score_mod_sees_global_positions(self, device):
        run_on_ranks(2, device, attend_with_penalty)


instantiate_device_type_tests(
    TestContextParallelPositions, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
