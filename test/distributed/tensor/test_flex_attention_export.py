# Owner(s): ["oncall: distributed"]

import copy
from contextlib import ExitStack

import torch
import torch.distributed as dist
from torch import nn
from torch._functorch.aot_autograd import (
    aot_compile_joint_with_descriptors,
    aot_export_joint_with_descriptors,
)
from torch._inductor.compile_fx import compile_fx_inner
from torch._inductor.decomposition import select_decomp_table
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining.microbatch import split_args_kwargs_into_chunks
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.experimental import local_map
from torch.distributed.tensor.experimental._attention import _context_parallel_shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    parallelize_module,
    RowwiseParallel,
)
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    assert_near,
    dense_attention,
    document_ids,
)
from torch.testing._internal.common_ranks import run_on_ranks
from torch.testing._internal.common_utils import parametrize, run_tests, TestCase
from torch.testing._internal.distributed.fake_pg import FakeStore


BATCH, HEADS, LENGTH, HEAD_DIM = 2, 4, 256, 16
WIDTH = HEADS * HEAD_DIM


class AttentionBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, *, block_mask):
        q, k, v = (
            project(x).view(BATCH, LENGTH, -1, HEAD_DIM).transpose(1, 2)
            for project in (self.q, self.k, self.v)
        )
        if x.dtype == torch.float64:
            heads = dense_attention(q, k, v, block_mask.mask_mod)
        else:
            heads = flex_attention(q, k, v, block_mask=block_mask)
        return self.out(heads.transpose(1, 2).flatten(2))


def tensor_parallel(model, mesh):
    plan = {name: ColwiseParallel() for name in "qkv"} | {"out": RowwiseParallel()}
    return parallelize_module(model, mesh, plan)


def packed_mask(device, *cuts):
    ids = document_ids(device, *cuts)
    mask_mod = lambda b, h, i, j: (i >= j) & (ids[b, i] == ids[b, j])
    return create_block_mask(mask_mod, BATCH, None, LENGTH, LENGTH, device)


def train_the_exported_graph(device, with_inductor):
    model = AttentionBlock().to(device)
    reference = copy.deepcopy(model).double()
    model = tensor_parallel(model, init_device_mesh(device, (2,)))
    x = torch.randn(BATCH, LENGTH, WIDTH, device=device, requires_grad=True)

    decompositions = select_decomp_table() if with_inductor else None
    compilers = {"fw_compiler": compile_fx_inner, "bw_compiler": compile_fx_inner}
    with ExitStack() as stack:
        example = {"block_mask": packed_mask(device, 100, 128)}
        joint = aot_export_joint_with_descriptors(
            stack, model, (x,), example, decompositions=decompositions
        )
        step = aot_compile_joint_with_descriptors(
            joint, **compilers if with_inductor else {}
        )

    for cuts in ((128, 30), (7, 200)):
        mask = packed_mask(device, *cuts)
        out = step(*model.parameters(), x, block_mask=mask)
        expected = reference(x.double(), block_mask=mask)
        assert_near(out, expected)
        cotangent = torch.randn_like(expected)
        grads = torch.autograd.grad(out, [x, *model.parameters()], cotangent.float())
        wanted = torch.autograd.grad(expected, [x, *reference.parameters()], cotangent)
        assert_near(grads[0], wanted[0], "input")
        for (name, _), grad, want in zip(
            model.named_parameters(), grads[1:], wanted[1:]
        ):
            assert_near(grad.full_tensor(), want, name)


class TestTensorParallelExport(TestCase):
    def fake_mesh(self):
        dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
        self.addCleanup(dist.destroy_process_group)
        return init_device_mesh(self.device_type, (2,))

    def test_apis_that_count_their_arguments_take_a_mask_as_one(self, device):
        mesh, mask = self.fake_mesh(), packed_mask(device, 100, 128)
        x = torch.randn(BATCH, LENGTH, device=device)
        take_length = local_map(
            lambda x, mask: x * mask.shape[-1], [Shard(0)], ([Shard(0)], None)
        )
        out = take_length(DTensor.from_local(x, mesh, [Shard(0)]), mask)
        self.assertEqual(out.to_local(), x * LENGTH)

        _, shard = _context_parallel_shard(mesh, [x, mask], [1, 2])
        self.assertEqual(shard.shape, (BATCH, 1, LENGTH // 2, LENGTH))

        _, chunks = split_args_kwargs_into_chunks((), {"x": x, "mask": mask}, 2)
        self.assertEqual(chunks[1]["mask"].kv_indices, mask.kv_indices[1:])

    def test_joint_graph_has_one_forward_and_one_backward(self, device):
        model = tensor_parallel(AttentionBlock().to(device), self.fake_mesh())
        x = torch.randn(BATCH, LENGTH, WIDTH, device=device)
        with ExitStack() as stack:
            kwargs = {"block_mask": packed_mask(device, 100, 128)}
            joint = aot_export_joint_with_descriptors(stack, model, (x,), kwargs)

        graph = joint.graph_module.graph
        operators = torch.ops.higher_order
        for operator in (operators.flex_attention, operators.flex_attention_backward):
            (node,) = graph.find_nodes(op="call_function", target=operator)
            query, (ids,) = node.args[0], node.args[-1]
            self.assertEqual(
                query.meta["val"].shape, (BATCH, HEADS // 2, LENGTH, HEAD_DIM)
            )
            self.assertEqual(ids.op, "placeholder")

    @parametrize("with_inductor", [False, True])
    def test_gradients_on_two_ranks_match_the_unsharded_model(
        self, device, with_inductor
    ):
        run_on_ranks(2, device, train_the_exported_graph, with_inductor)


instantiate_device_type_tests(
    TestTensorParallelExport, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
