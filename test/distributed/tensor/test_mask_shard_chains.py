# Owner(s): ["oncall: distributed"]

import copy
import io
import pickle
import random

import torch
import torch.utils._pytree as pytree
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining.microbatch import split_args_kwargs_into_chunks
from torch.distributed.tensor import distribute_tensor, experimental, Shard
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import BlockMask, create_block_mask
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    assert_near,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.common_ranks import run_on_ranks
from torch.testing._internal.common_utils import run_tests, TestCase


ROWS, HEADS, LENGTH = 4, 4, 60


def saved(mask):
    file = io.BytesIO()
    torch.save(mask, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def sliced(mask):
    part = mask[:, :, :]
    part.mask_mod = mask.mask_mod
    return part


COPIES = [
    saved,
    sliced,
    copy.copy,
    copy.deepcopy,
    lambda mask: mask.to(mask.kv_indices.device),
    lambda mask: pickle.loads(pickle.dumps(mask)),
    lambda mask: pytree.tree_map(torch.clone, mask),
    lambda mask: BlockMask._unflatten(*mask._flatten()),
]


def penalty(score, b, h, i, j):
    return score - 0.05 * (h + 1) * (i - j).abs()


def check_chain(mesh, draw):
    device = mesh.device_type
    ids = (torch.rand(ROWS, LENGTH, device=device) < 0.04).cumsum(1)
    mask_mod = lambda b, h, i, j: (ids[b, i] == ids[b, j]) & (i + 5 * h >= j)
    mask = create_block_mask(mask_mod, ROWS, HEADS, LENGTH, LENGTH, device, 8)
    qkv = make_qkv(device, ROWS, HEADS, LENGTH, requires_grad=False)
    tensors = *qkv, dense_attention(*qkv, mask_mod, penalty)
    plan_mesh = draw.choice([mesh["cp"], mesh["cp"], mesh])
    steps = ["plan", "microbatch", *draw.sample(["microbatch", *COPIES], 4)]
    draw.shuffle(steps)
    for step in steps:
        if step == "plan":
            groups = draw.randint(1, 2)
            plan = experimental.ContextParallelPlan(mask, plan_mesh, head_groups=groups)
            mask, tensors = plan.block_mask, [plan.shard(x, 2) for x in tensors]
        elif step == "microbatch":
            chunks, _ = split_args_kwargs_into_chunks((*tensors, mask), None, 2)
            *tensors, mask = draw.choice(chunks)
        else:
            mask = step(mask)
    *qkv, expected = tensors
    if plan_mesh is mesh:
        out = flex.flex_attention(*qkv, penalty, mask)
    else:
        placements = [Shard(draw.randint(0, 1) if len(expected) > 1 else 1)]
        shards = [distribute_tensor(x, mesh["other"], placements) for x in qkv]
        out = flex.flex_attention(*shards, penalty, mask).full_tensor()
    assert_near(out, expected, str(steps))


def check_chains(device):
    flex._FLEX_ATTENTION_DISABLE_COMPILE_DEBUG = True  # Each chain would compile.
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("cp", "other"))
    for seed in range(24):
        check_chain(mesh, random.Random(seed))


class TestMaskShardChains(TestCase):
    def test_any_chain_matches_dense_attention(self, device):
        run_on_ranks(4, device, check_chains)


instantiate_device_type_tests(TestMaskShardChains, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
