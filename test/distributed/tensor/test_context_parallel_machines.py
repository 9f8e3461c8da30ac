# Owner(s): ["oncall: distributed"]

import contextlib
import gc
import os
import weakref
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import experimental
from torch.nn.attention.flex_attention import (
    AuxRequest,
    create_block_mask,
    flex_attention,
)
from torch.testing._internal.common_context_parallel import (
    assert_sum_near,
    check_compiled,
    checkpointed_step,
    Layer,
    make_batch,
    make_plan,
    PACKINGS,
    penalty,
    spans_mask,
)
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_fake_world import fake_world
from torch.testing._internal.common_flex_attention import (
    allow_cpu_gradients,
    assert_near,
    dense_attention_with_lse,
    make_qkv,
)
from torch.testing._internal.common_ranks import run_on_ranks
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    TestCase,
)


PACKAGE = f"{experimental.__name__}._context_parallel"
SPANS = [(0, 7), (9, 122), (130, 131), (140, 189)]


def attend(q, k, v, mask):
    request = AuxRequest(lse=True)
    out, aux = flex_attention(
        q, k, v, penalty, mask, enable_gqa=True, return_aux=request
    )
    return out, aux.lse


def check_call(mask, plan, heads, kv_heads, attend=attend):
    device, (length, keys) = mask.kv_indices.device, mask.seq_lengths
    inputs = make_qkv(
        device, 2, heads, length, kv_heads=kv_heads, kv_length=keys, value_dim=32
    )
    out, lse = dense_attention_with_lse(*inputs, mask.mask_mod, penalty)
    cotangent = torch.randn_like(out, dtype=torch.float32)
    expected = out, lse, *torch.autograd.grad(out, inputs, cotangent.double())
    # As projections leave them.
    shards = [plan.shard(x.detach().transpose(1, 2), 1) for x in inputs]
    shards = [x.contiguous().transpose(1, 2).requires_grad_() for x in shards]
    out, lse = attend(*shards, plan.block_mask)
    TestCase().assertTrue(out.transpose(1, 2).is_contiguous())
    actual = out, lse, *torch.autograd.grad(out, shards, plan.shard(cotangent, 2))
    for name, ours, theirs in zip(("out", "lse", "dQ", "dK", "dV"), actual, expected):
        assert_near(plan.unshard(ours, 2, keys=name in ("dK", "dV")), theirs, name)


@contextlib.contextmanager
def counting_bytes():
    """The bytes that this rank hands the backend for other ranks, by group."""
    ops, sent = torch.ops._c10d_functional, {}

    def all_to_all(x, received_sizes, sizes, group):
        own = sizes[dist.distributed_c10d._resolve_process_group(group).rank()]
        sent[group] = sent.get(group, 0) + x[own:].nbytes
        return ops.all_to_all_single(x, received_sizes, sizes, group)

    spy = mock.Mock(all_to_all_single=all_to_all, wait_tensor=ops.wait_tensor)
    with mock.patch(f"{PACKAGE}._exchange._c10d", spy):
        with mock.patch(f"{PACKAGE}._heads._c10d", spy):
            yield sent


def check_bytes(mesh, plan, heads, kv_heads):
    inputs = make_qkv(mesh.device_type, 2, heads, 200, kv_heads=kv_heads, value_dim=32)
    shards = [plan.shard(x.detach(), 2) for x in inputs]
    with counting_bytes() as sent:
        flex_attention(*shards, penalty, plan.block_mask, enable_gqa=True)
    counted = [link[dist.get_rank()] for link in plan.report.sent_bytes(*shards)]
    TestCase().assertEqual(
        [sent[mesh.get_group(d).group_name] for d in (1, 0)], counted
    )


def check_roll(plan, device):
    whole = torch.randn(200, 3, device=device, requires_grad=True)
    weights, positions = torch.randn_like(whole), torch.arange(200, device=device)
    for shift in (-1, 37):
        wraps = (positions < shift) | (positions >= 200 + shift)
        expected = whole.roll(shift, 0).masked_fill(wraps[:, None], 7)
        (grad,) = torch.autograd.grad(expected, whole, weights)
        shard = plan.shard(whole.detach(), 0).requires_grad_()
        rolled = plan.roll(shard, shift, 0, fill=7)
        rolled.backward(plan.shard(weights, 0))
        TestCase().assertEqual(rolled, plan.shard(expected, 0, fill=7))
        TestCase().assertEqual(shard.grad, plan.shard(grad, 0))


@allow_cpu_gradients()
def check_on_machines(device, gpus):
    mesh = init_device_mesh(device, (2, gpus))
    documents = spans_mask(device, SPANS, 200, block_size=16)
    plan = experimental.ContextParallelPlan(documents, mesh, exchange="all_to_all")
    # Whole key heads, shared ones, ones that are cut, and a GPU with no head.
    for heads in [(2 * gpus, gpus), (2 * gpus, 1), (10, 5), (1, 1)]:
        check_bytes(mesh, plan, *heads)
    for heads in [(10, 5), (1, 1)] if gpus == 2 else [(4, 2)]:
        check_call(documents, plan, *heads)
    check_roll(plan, device)
    if gpus == 2:
        by_head = lambda b, h, i, j: (j - 30 <= i) & (i - j < 20 * h + 9)
        cross = create_block_mask(by_head, None, 4, 70, 230, device, 16)
        options = {"exchange": "all_gather", "head_groups": 2, "refetch": True}
        check_call(
            cross, experimental.ContextParallelPlan(cross, mesh, **options), 4, 4
        )
        with TestCase().assertRaisesRegex(ValueError, "different options"):
            experimental.ContextParallelPlan(cross, mesh, refetch=dist.get_rank() == 3)


@allow_cpu_gradients()
def train_on_machines(device):
    mesh, model = init_device_mesh(device, (2, 2)), Layer().to(device)
    batches = [make_batch(model, mesh, cuts) for cuts in PACKINGS]
    backend = "inductor" if device == "cuda" else "aot_eager"
    check_compiled(model, mesh, batches, backend)
    x, mask, expected = batches[0]
    assert_sum_near(checkpointed_step(model, x, mask), expected, mesh)


@allow_cpu_gradients()
def check_in_turn(device):
    mesh = init_device_mesh(device, (2,))
    counter = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    compiled = torch.compile(attend, backend=counter, fullgraph=True)
    for spans in (SPANS, [(0, 200)]):
        mask = spans_mask(device, spans, 200, block_size=16)
        plan = experimental.ContextParallelPlan(mask, mesh, head_groups=2, refetch=True)
        check_call(mask, plan, 6, 3, compiled)
    TestCase().assertEqual(counter.frame_count, 1)


def survive_a_rank(device, fault):
    mask = spans_mask(device, [(0, 200)], 200, block_size=16)
    make_plan(mask)  # So that neither rank is late for the short timeout.
    group = dist.new_group(timeout=timedelta(seconds=4))
    plan = experimental.ContextParallelPlan(mask, DeviceMesh.from_group(group, device))
    shards = [plan.shard(x.detach(), 2) for x in make_qkv(device, length=200)]
    if dist.get_rank() == 0:
        with TestCase().assertRaisesRegex(RuntimeError, "(?i)time(d )?out|by peer"):
            flex_attention(*shards, block_mask=plan.block_mask)
    elif fault == "raises":
        with TestCase().assertRaisesRegex(ValueError, "plan.shard"):
            flex_attention(*(x[:, :, 1:] for x in shards), block_mask=plan.block_mask)
    else:
        dying = lambda *args: os._exit(0)
        with mock.patch(f"{PACKAGE}._exchange.Routes.start_fetching", dying):
            flex_attention(*shards, block_mask=plan.block_mask)
    if fault == "dies":
        os._exit(0)  # There is no rank left to part from.


@allow_cpu_gradients()
class TestContextParallelMachines(TestCase):
    @parametrize("gpus", [2, 3])
    def test_matches_dense_attention(self, device, gpus):
        run_on_ranks(2 * gpus, device, check_on_machines, gpus)

    def test_compiled_and_checkpointed(self, device):
        run_on_ranks(4, device, train_on_machines)

    def test_compiled_with_head_groups_and_refetch(self, device):
        run_on_ranks(2, device, check_in_turn)

    def step(self, device, backend, **options):
        """Yields what has happened to keys, after the forward and after the backward."""
        from torch.distributed.tensor.experimental._context_parallel import _exchange

        events, buffers = [], []

        def logging(cls, method, event):
            def logged(transfer, *args):
                result = original(transfer, *args)
                events.append(event)
                if event == "fetched":
                    buffers.append(weakref.ref(result[0].untyped_storage()))
                return result

            original = getattr(cls, method)
            self.enterContext(mock.patch.object(cls, method, logged))

        logging(_exchange.Fetch, "__init__", "fetch")
        logging(_exchange.Fetch, "finish", "fetched")
        logging(_exchange.Return, "__init__", "return")
        logging(_exchange.Return, "finish", "returned")
        self.enterContext(fake_world(2))
        mask = spans_mask(device, SPANS, 200, block_size=16)
        mesh = init_device_mesh(torch.device(device).type, (2,))
        plan = experimental.ContextParallelPlan(mask, mesh, **options)
        call = torch.compile(attend, backend=backend) if backend else attend
        out, _ = call(*make_qkv(device, 1, 3, 112), plan.block_mask)
        gc.collect()
        yield " ".join(events), sum(buffer() is not None for buffer in buffers)
        events.clear()
        out.sum().backward()
        yield " ".join(events)

    @parametrize("backend", [None, "aot_eager"])
    def test_a_transfer_is_under_way_beside_each_call(self, device, backend):
        (forward, kept), backward = self.step(device, backend, head_groups=3)
        self.assertEqual(forward, "fetch fetch fetched fetch fetched fetched")
        self.assertEqual(backward, "return return returned return returned returned")
        self.assertEqual(kept, 3)

    def test_groups_in_turn_under_compiled_autograd(self, device):
        from torch.distributed.tensor.experimental._context_parallel import _attend

        self.enterContext(fake_world(2))
        # This rank reads no other's keys, which a fake world would make up.
        mask = spans_mask(device, [(0, 32), (32, 64)], 64, block_size=16)
        mesh = init_device_mesh(torch.device(device).type, (2,))
        mask = experimental.ContextParallelPlan(mask, mesh, balance=False).block_mask
        keys = torch.randn(2, 2, 1, 1, 32, 16, device=device, requires_grad=True)
        results = _attend._in_turn(
            lambda n, k, v: [k * v], keys, mask._shard.exchange, mask.seq_lengths[1]
        )
        loss = sum(out.sum() for (out,) in results)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()
        self.assertEqual(keys.grad, keys.flip(1))

    @parametrize("backend", [None, "aot_eager"])
    def test_refetch_keeps_no_keys(self, device, backend):
        (forward, kept), backward = self.step(device, backend, refetch=True)
        self.assertEqual((forward, kept), ("fetch fetched", 0))
        self.assertEqual(backward, "fetch fetched return returned")


class TestLostRank(TestCase):
    @parametrize("fault", ["raises", "dies"])
    def test_the_others_get_an_error(self, fault):
        run_on_ranks(2, "cpu", survive_a_rank, fault)


instantiate_parametrized_tests(TestLostRank)
instantiate_device_type_tests(
    TestContextParallelMachines, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
