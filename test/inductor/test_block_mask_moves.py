# Owner(s): ["module: flex attention"]

import copy

import torch
import torch.distributed as dist
import torch.utils._pytree as pytree
from torch._dynamo.test_case import run_tests, TestCase
from torch._dynamo.utils import counters
from torch.distributed.fsdp import fully_shard, FullyShardedDataParallel
from torch.distributed.utils import _recursive_to
from torch.nn.attention.flex_attention import BlockMask, create_mask, flex_attention
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    assert_near,
    assert_near_with_grads,
    dense_attention,
    document_ids,
    make_qkv,
)
from torch.testing._internal.common_mask_mods import (
    by_closure,
    by_global,
    by_nested_masks,
    document_mask,
    WAYS_TO_CAPTURE,
)
from torch.testing._internal.common_ranks import run_on_ranks
from torch.testing._internal.common_utils import (
    parametrize,
    slowTest,
    subtest,
)


def table_of(mask):
    return create_mask(mask.mask_mod, 2, 1, *mask.seq_lengths, mask.kv_indices.device)


class TestCopies(TestCase):
    def setUp(self):
        super().setUp()
        self.ids = document_ids("cpu", 3, 5, length=8)
        self.expected = table_of(document_mask(self.ids))

    def test_to_takes_the_captures_and_leaves_the_original(self):
        for hold in WAYS_TO_CAPTURE:
            mask = document_mask(self.ids, hold)
            moved = mask.to("meta")
            self.assertTrue(all(t.is_meta for t in pytree.tree_leaves(moved)), hold)
            self.assertTrue(table_of(moved).is_meta)
            self.assertEqual(table_of(mask), self.expected)
            self.assertIs(mask.to("cpu").mask_mod, mask.mask_mod)

    def test_deepcopy_owns_its_captures(self):
        for hold in WAYS_TO_CAPTURE:
            ids = self.ids.clone()
            duplicate = copy.deepcopy(document_mask(ids, hold))
            ids.zero_()
            self.assertEqual(table_of(duplicate), self.expected, msg=hold.__name__)

    def test_deepcopy_of_a_model_keeps_its_mask_tied_to_its_buffer(self):
        for hold in WAYS_TO_CAPTURE:
            ids, mask = copy.deepcopy((self.ids, document_mask(self.ids, hold)))
            ids.zero_()
            self.assertTrue(table_of(mask).all(), hold)

    def test_subclass_and_added_attributes_come_along(self):
        class Packed(BlockMask):
            pass

        mask = document_mask(self.ids)
        mask.__class__, mask.positions = Packed, torch.arange(8)
        moved = mask.to("meta")
        self.assertIsInstance(moved, Packed)
        self.assertTrue(moved.positions.is_meta)

    def test_to_inside_compile(self):
        for device in ("cpu", "meta"):
            move = torch.compile(
                lambda mask, to: mask.to(to), backend="eager", fullgraph=True
            )
            moved = move(document_mask(self.ids), device)
            self.assertEqual(
                {t.device.type for t in pytree.tree_leaves(moved)}, {device}
            )

    def test_input_mover_copies_only_if_something_moves(self):
        mask = document_mask(self.ids)
        (moved,) = _recursive_to({"masks": [mask]}, torch.device("meta"), False)
        self.assertTrue(table_of(moved["masks"][0]).is_meta)
        self.assertIs(_recursive_to(mask, torch.device("cpu"), False)[0], mask)


class Layer(torch.nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.project, self.attend = torch.nn.Linear(32, 96), attend

    def forward(self, x, block_mask):
        q, k, v = self.project(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return self.attend(q, k, v, block_mask=block_mask).clone()


def train_with_masks_from_the_cpu(device, wrapper):
    layer = Layer(torch.compile(flex_attention, fullgraph=True, mode="reduce-overhead"))
    reference = Layer(lambda q, k, v, block_mask: dense_attention(q, k, v, block_mask))
    reference.load_state_dict(layer.state_dict())
    gpu = torch.cuda.current_device()
    model = {
        "ddp": lambda: DistributedDataParallel(layer.to(gpu), device_ids=[gpu]),
        "fsdp1": lambda: FullyShardedDataParallel(
            layer, device_id=gpu, use_orig_params=True
        ),
        "fsdp2": lambda: fully_shard(layer.to(gpu)),
    }[wrapper]()

    for step in range(5):
        ids = document_ids("cpu", 20 + 40 * step, 128 + dist.get_rank())
        x = torch.randn(2, 256, 32, device=device, requires_grad=True)
        torch.compiler.cudagraph_mark_step_begin()
        with torch._dynamo.config.patch(error_on_recompile=step > 0):
            out = model(x, document_mask(ids, by_nested_masks))
        expected = reference.to(device)(x, by_closure(ids.to(device)))
        assert_near(out, expected)
        out.square().sum().backward()
        assert_near(x.grad, *torch.autograd.grad(expected.square().sum(), x))
    graphs = counters["inductor"]
    if graphs["cudagraph_skips"] or not graphs["cudagraph_recorded_non_static_inputs"]:
        raise AssertionError(f"CUDA graphs were not used: {graphs}")


class TestMovesToTheGpu(TestCase):
    @parametrize(
        "hold",
        [by_nested_masks, subtest(by_global, decorators=[slowTest])],
        name_fn=lambda hold: hold.__name__,
    )
    def test_pinned_mask(self, device, hold):
        ids, qkv = document_ids("cpu", 100, 128), make_qkv(device)
        pinned = torch.utils.data._utils.pin_memory.pin_memory(
            [document_mask(ids, hold)]
        )[0]
        self.assertTrue(
            all(t.is_pinned() for t in pytree.tree_leaves(pinned) if t.numel())
        )
        mask = pinned.to(device, non_blocking=True)
        out = torch.compile(flex_attention, fullgraph=True)(*qkv, block_mask=mask)
        assert_near_with_grads(
            out, dense_attention(*qkv, by_closure(ids.to(device))), qkv
        )

    def test_to_inside_compile(self, device):
        @torch.compile(fullgraph=True)
        def attend(q, k, v, mask):
            return flex_attention(q, k, v, block_mask=mask.to(q.device))

        ids, qkv = document_ids("cpu", 100, 128), make_qkv(device)
        expected = dense_attention(*qkv, by_closure(ids.to(device)))
        assert_near_with_grads(attend(*qkv, document_mask(ids)), expected, qkv)

    @parametrize("wrapper", ["ddp", subtest("fsdp1", decorators=[slowTest]), "fsdp2"])
    def test_data_parallel_wrappers_keep_cuda_graphs(self, device, wrapper):
        run_on_ranks(2, device, train_with_masks_from_the_cpu, wrapper)


instantiate_device_type_tests(TestMovesToTheGpu, globals(), only_for=("cuda",))

if __name__ == "__main__":
    run_tests()
