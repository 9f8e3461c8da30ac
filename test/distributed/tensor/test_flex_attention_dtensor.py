# Owner(s): ["oncall: distributed"]

from contextlib import ExitStack
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.testing import AotEagerAndRecordGraphs
from torch._functorch.aot_autograd import (
    aot_compile_joint_with_descriptors,
    aot_export_joint_with_descriptors,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import (
    distribute_tensor,
    DTensor,
    Partial,
    Replicate,
    Shard,
)
from torch.nn.attention.flex_attention import (
    AuxRequest,
    create_block_mask,
    flex_attention,
)
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    allow_cpu_gradients,
    assert_near,
    dense_attention_with_lse,
    document_ids,
    make_qkv,
)
from torch.testing._internal.common_ranks import run_on_ranks
from torch.testing._internal.common_utils import parametrize, run_tests, TestCase
from torch.testing._internal.distributed.fake_pg import FakeStore


LENGTH = 160
R, BATCH, HEADS = Replicate(), Shard(0), Shard(1)


class Case(NamedTuple):
    query: tuple
    key: tuple
    bias: tuple | None  # of shape [heads, LENGTH]; None for a plain tensor
    batch: int = 4
    heads: int = 4
    kv_heads: int = 4
    kv_batch: int | None = None


ON_A_LINE = [
    Case((HEADS,), (HEADS,), (Shard(0),)),
    Case((BATCH,), (BATCH,), (R,), batch=3),
    Case((HEADS,), (HEADS,), (Shard(1),), heads=6, kv_heads=3),  # cuts through a group
    Case((HEADS,), (R,), None, kv_heads=1),
    Case((HEADS,), (HEADS,), (Shard(0),), heads=3, kv_heads=3),
    Case((HEADS,), (HEADS,), (R,), kv_heads=2),
    Case((BATCH,), (R,), (R,), kv_batch=1),
    Case((BATCH,), (BATCH,), (Shard(0),), batch=1),  # a rank with nothing to do
    Case((Shard(2),), (Shard(2),), (R,)),
    Case((Partial(),), (HEADS,), (R,)),
]
ON_A_GRID = [
    Case((BATCH, HEADS), (BATCH, HEADS), (R, Shard(0)), batch=3, kv_heads=2),
    Case((HEADS, HEADS), (HEADS, R), (Shard(0), Shard(0)), heads=8, kv_heads=2),
    Case((R, HEADS), (R, HEADS), (Shard(1), R), heads=5, kv_heads=5),
]


def alibi_with(bias):
    return lambda score, b, h, i, j: score + bias[h, j] - (h + b) / 50 * (i - j).abs()


class Attention(nn.Module):
    def forward(self, q, k, v, bias, block_mask):
        out, aux = flex_attention(
            q,
            k,
            v,
            alibi_with(bias),
            block_mask,
            enable_gqa=True,
            return_aux=AuxRequest(lse=True),
        )
        return out, aux.lse


def make_inputs(mesh, case):
    device = mesh.device_type
    q, k, v = make_qkv(device, case.batch, case.heads, LENGTH, kv_heads=case.kv_heads)
    k, v = (x[: case.kv_batch].detach().requires_grad_() for x in (k, v))
    whole = [
        q,
        k,
        v,
        torch.randn(case.heads, LENGTH, device=device, requires_grad=True),
    ]

    def distribute(tensor, placements):
        if placements is None:
            return tensor.detach().requires_grad_()
        if placements == (Partial(),):
            return DTensor.from_local(
                tensor.detach() / 2, mesh, placements
            ).requires_grad_()
        return distribute_tensor(
            tensor.detach(), mesh, placements, src_data_rank=None
        ).requires_grad_()

    sharded = list(map(distribute, whole, (case.query, case.key, case.key, case.bias)))
    ids = document_ids(device, *(128, 100, 7, 150)[: case.batch], length=LENGTH)
    mask_mod = lambda b, h, i, j: (ids[b, i] == ids[b, j]) & (
        (i - j).abs() < 9 + 30 * h
    )
    mask = create_block_mask(mask_mod, case.batch, case.heads, LENGTH, LENGTH, device)
    return whole, sharded, mask


def prepare(mode, device, inputs):
    if mode == "compiled":
        torch._dynamo.reset()
        backend = "inductor" if device == "cuda" else "aot_eager"
        return torch.compile(Attention(), backend=backend, fullgraph=True)
    if mode == "exported":
        with ExitStack() as stack:
            joint = aot_export_joint_with_descriptors(stack, Attention(), inputs)
            return aot_compile_joint_with_descriptors(joint)
    return Attention()


@allow_cpu_gradients()
def check_cases(device, mesh_shape, cases, mode):
    mesh = init_device_mesh(device, mesh_shape)
    for case in cases:
        whole, sharded, mask = make_inputs(mesh, case)
        outputs = prepare(mode, device, (*sharded, mask))(*sharded, mask)
        outputs = [out.full_tensor() for out in outputs]
        expected = dense_attention_with_lse(
            *whole[:3], mask.mask_mod, alibi_with(whole[3])
        )
        cotangents = [torch.randn_like(out) for out in outputs]
        grads = torch.autograd.grad(outputs, sharded, cotangents)
        grads = [
            grad.full_tensor() if isinstance(grad, DTensor) else grad for grad in grads
        ]
        wanted = torch.autograd.grad(expected, whole, [c.double() for c in cotangents])
        names = ("out", "lse", "dQ", "dK", "dV", "dBias")
        for name, *pair in zip(names, [*outputs, *grads], [*expected, *wanted]):
            assert_near(*pair, f"{name} of {case}")


@allow_cpu_gradients()
class TestFlexAttentionOnDTensors(TestCase):
    def fake_mesh(self):
        dist.init_process_group("fake", store=FakeStore(), rank=3, world_size=4)
        self.addCleanup(dist.destroy_process_group)
        return init_device_mesh(self.device_type, (2, 2))

    def test_aligned_shards_need_no_communication(self, device):
        case = Case((R, HEADS), (R, HEADS), (R, Shard(0)), kv_heads=2)
        _, sharded, mask = make_inputs(self.fake_mesh(), case)
        with ExitStack() as stack:
            joint = aot_export_joint_with_descriptors(
                stack, Attention(), (*sharded, mask)
            )
        targets = [str(node.target) for node in joint.graph_module.graph.nodes]
        self.assertIn("flex_attention_backward", targets)
        self.assertEqual([target for target in targets if "c10d" in target], [])
        self.assertEqual(Attention()(*sharded, mask)[0].placements, case.query)

    def test_nor_do_shards_made_inside_compile(self, device):
        case = Case((R, HEADS), (R, HEADS), (R, Shard(0)), kv_heads=2)
        _, sharded, mask = make_inputs(self.fake_mesh(), case)
        backend = AotEagerAndRecordGraphs()

        @torch.compile(backend=backend, fullgraph=True, dynamic=True)
        def attend(*inputs):
            return Attention()(*[2 * x for x in inputs], mask)[0]

        self.assertEqual(attend(*sharded).placements, case.query)
        self.assertNotIn("c10d", backend.fw_graphs[0].code)

    def test_bad_input_is_refused(self, device):
        (_, key, _, _), (q, k, v, _), _ = make_inputs(self.fake_mesh(), ON_A_GRID[0])
        with self.assertRaisesRegex(ValueError, "DTensors on one mesh"):
            flex_attention(q, key, v, enable_gqa=True)
        with self.assertRaisesRegex(ValueError, "enable_gqa=True"):
            flex_attention(q, k, v)
        local_mask = create_block_mask(
            lambda b, h, i, j: i >= j, 2, 1, LENGTH, LENGTH, device
        )
        with self.assertRaisesRegex(ValueError, "for all rows and heads"):
            flex_attention(q, k, v, block_mask=local_mask, enable_gqa=True)

    @parametrize("mode", ["eager", "compiled", "exported"])
    def test_on_two_ranks(self, device, mode):
        cases = {
            "eager": ON_A_LINE,
            "compiled": ON_A_LINE[:4],
            "exported": ON_A_LINE[:2],
        }
        run_on_ranks(2, device, check_cases, (2,), cases[mode], mode)

    @parametrize("mode", ["eager", "compiled"])
    def test_on_four_ranks(self, device, mode):
        cases = ON_A_GRID if mode == "eager" else ON_A_GRID[:1]
        run_on_ranks(4, device, check_cases, (2, 2), cases, mode)


instantiate_device_type_tests(
    TestFlexAttentionOnDTensors, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
