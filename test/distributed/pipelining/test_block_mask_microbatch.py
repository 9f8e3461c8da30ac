# Owner(s): ["oncall: distributed"]

from dataclasses import dataclass

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.pipelining.microbatch import (
    merge_chunks,
    split_args_kwargs_into_chunks,
    TensorChunkSpec,
)
from torch.nn.attention.flex_attention import (
    and_masks,
    BlockMask,
    create_block_mask,
    flex_attention,
)
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    allow_cpu_gradients,
    assert_near,
    assert_near_with_grads,
    dense_attention,
    document_ids,
    make_qkv,
)
from torch.testing._internal.common_mask_mods import by_closure, document_mask
from torch.testing._internal.common_utils import parametrize


CUTS = (100, 128, 7, 200, 60)


def with_shared_tables(ids):
    """Every row lists every block, and only mask_mod tells the rows apart."""
    indices = torch.arange(2, dtype=torch.int32, device=ids.device).repeat(1, 1, 2, 1)
    counts = torch.full_like(indices[..., 0], 2)
    return BlockMask.from_kv_blocks(counts, indices, mask_mod=by_closure(ids))


def by_microbatch(attend, args, kwargs, chunks, **specs):
    pairs = zip(*split_args_kwargs_into_chunks(args, kwargs, chunks, **specs))
    return torch.cat([attend(*args, **kwargs) for args, kwargs in pairs])


def name_of(function):
    return function.__name__


@dataclass(frozen=True)
class Batch:
    masks: dict


@allow_cpu_gradients()
class TestBlockMaskMicrobatches(TestCase):
    @parametrize("make_mask", [with_shared_tables, document_mask], name_fn=name_of)
    def test_uneven_chunks_see_their_rows_and_compile_once_a_size(
        self, device, make_mask
    ):
        counter = CompileCounterWithBackend(
            "inductor" if self.device_type == "cuda" else "eager"
        )
        attend = torch.compile(
            flex_attention, backend=counter, fullgraph=True, dynamic=False
        )
        ids, qkv = document_ids(device, *CUTS, *CUTS[::-1]), make_qkv(device, 10)
        out = by_microbatch(attend, qkv, {"block_mask": make_mask(ids)}, 4)
        assert_near_with_grads(out, dense_attention(*qkv, by_closure(ids)), qkv)
        self.assertEqual(counter.frame_count, 2)  # for three rows, and for two

    @parametrize("make_mask", [with_shared_tables, document_mask], name_fn=name_of)
    def test_merge_undoes_the_split(self, device, make_mask):
        ids = document_ids(device, *CUTS)
        mask = make_mask(ids)
        _, chunks = split_args_kwargs_into_chunks((), {"ids": ids, "mask": mask}, 3)
        self.assertEqual(merge_chunks(chunks, None)["mask"].as_tuple(), mask.as_tuple())
        with self.assertRaisesRegex(ValueError, "not the microbatches of one mask"):
            merge_chunks(chunks[::-1], None)

    def test_chunk_can_be_split_again(self, device):
        ids, qkv = document_ids(device, *CUTS), make_qkv(device, 5)

        def attend(*qkv, block_mask):
            return by_microbatch(flex_attention, qkv, {"block_mask": block_mask}, 2)

        out = by_microbatch(attend, qkv, {"block_mask": document_mask(ids)}, 2)
        assert_near(out, dense_attention(*qkv, by_closure(ids)))

    def test_mask_for_any_row_is_passed_on_as_it_is(self, device):
        one_row = document_mask(document_ids(device, 100))
        causal = create_block_mask(
            and_masks(lambda b, h, i, j: i >= j), None, None, 256, 256, device
        )
        for args in ((), (torch.zeros(4),)):
            for mask in (causal, one_row):
                _, chunks = split_args_kwargs_into_chunks(args, {"mask": mask}, 4)
                self.assertTrue(all(chunk["mask"] is mask for chunk in chunks))

    def test_shared_tables_need_a_batch_size(self, device):
        mask = with_shared_tables(document_ids(device, *CUTS))
        with self.assertRaisesRegex(ValueError, "mask_mod reads b.*Build it with B"):
            split_args_kwargs_into_chunks((), {"block_mask": mask}, 2)

    def test_mask_in_a_dataclass(self, device):
        def attend(*qkv, batch):
            return flex_attention(*qkv, block_mask=batch.masks["full"])

        ids, qkv = document_ids(device, *CUTS), make_qkv(device, 5)
        kwargs = {"batch": Batch({"full": document_mask(ids)})}
        assert_near(
            by_microbatch(attend, qkv, kwargs, 2),
            dense_attention(*qkv, by_closure(ids)),
        )
        with self.assertRaisesRegex(ValueError, "BlockMask in Batch"):
            split_args_kwargs_into_chunks((), kwargs, 2)

    def test_chunk_specs_go_with_their_keywords(self, device):
        ids = document_ids(device, *CUTS)
        kwargs = {"mask": document_mask(ids), "columns": ids.T}
        spec = TensorChunkSpec.from_dict({"columns": 1, "mask": 0})
        _, chunks = split_args_kwargs_into_chunks((), kwargs, 2, kwargs_chunk_spec=spec)
        self.assertEqual(chunks[1]["columns"], ids[3:].T)
        self.assertEqual(chunks[1]["mask"].q_indices, kwargs["mask"].q_indices[3:])


instantiate_device_type_tests(
    TestBlockMaskMicrobatches, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
