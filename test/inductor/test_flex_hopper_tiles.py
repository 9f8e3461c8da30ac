# Owner(s): ["module: flex attention"]

import unittest
from unittest import mock

import torch
from torch._higher_order_ops.flex_attention import flex_attention as flex_attention_hop
from torch._inductor.graph import GraphLowering
from torch._inductor.kernel.flex.flex_attention import flex_attention_template
from torch._inductor.test_case import run_tests, TestCase
from torch._inductor.utils import run_fw_bw_and_get_code
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn.attention.flex_attention import (
    BlockMask,
    create_block_mask,
    flex_attention,
)
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    assert_near_with_grads,
    dense_attention,
    document_ids,
    make_qkv,
)
from torch.testing._internal.common_utils import parametrize


TUNED_192 = (128, 64, 3, 8)
GENERIC_192 = (64, 64, 3, 4)


def causal(b, h, i, j):
    return i >= j


class Chosen(BaseException):
    pass


@unittest.skipIf(torch.version.hip, "the tiles are for NVIDIA GPUs")
class TestChoiceOfTiles(TestCase):
    """Lowers the forward on fake tensors, up to the point where the tiles are chosen."""

    def tiles(
        self,
        mask_mod=causal,
        captured=(),
        *,
        capability=(9, 0),
        length=2048,
        block_size=128,
        options=None,
    ):
        def attend(q, k, v, counts, indices, *captures):
            mask = BlockMask.from_kv_blocks(
                counts,
                indices,
                BLOCK_SIZE=block_size,
                mask_mod=mask_mod,
                compute_q_blocks=False,
            )
            score_mod = lambda score, b, h, i, j: score
            args = (score_mod, mask.as_tuple(), 1.0, options or {}, (), captures)
            return flex_attention_hop(q, k, v, *args)[0]

        def record(**kwargs):
            names = ("BLOCK_M", "BLOCK_N", "num_stages", "num_warps")
            raise Chosen(*(kwargs[name] for name in names))

        blocks = length // block_size
        specs = [((1, 2, length, dim), torch.bfloat16) for dim in (192, 192, 128)]
        specs += [((1, 1, *[blocks] * rank), torch.int32) for rank in (1, 2)]
        with FakeTensorMode(shape_env=ShapeEnv()) as fake_mode:
            inputs = [
                torch.empty(shape, dtype=dtype, device="cuda")
                for shape, dtype in (*specs, *captured)
            ]
            gm = make_fx(attend)(*inputs)

        properties = mock.Mock(major=capability[0], minor=capability[1], warp_size=32)
        properties.multi_processor_count = 132
        properties.shared_memory_per_block_optin = 227 * 1024
        graph = GraphLowering(gm, inputs, shape_env=fake_mode.shape_env)
        with (
            mock.patch("torch.cuda.get_device_capability", return_value=capability),
            mock.patch("torch.cuda.get_device_properties", return_value=properties),
            mock.patch.object(flex_attention_template, "maybe_append_choice", record),
            V.set_fake_mode(fake_mode),
            V.set_graph_handler(graph),
            self.assertRaises(Chosen) as caught,
        ):
            graph.run(*inputs)
        return caught.exception.args

    def test_unequal_head_dims_get_tuned_tiles(self):
        self.assertEqual(self.tiles(), TUNED_192)

    def test_document_ids_fit_beside_them(self):
        mask_mod = lambda b, h, i, j, ids: ids[i] == ids[j]
        self.assertEqual(self.tiles(mask_mod, [((2048,), torch.int64)]), TUNED_192)

    def test_table_of_every_pair_does_not(self):
        mask_mod = lambda b, h, i, j, table: table[i, j] > 0
        table = ((2048, 2048), torch.float32)
        self.assertEqual(self.tiles(mask_mod, [table]), GENERIC_192)

    def test_other_cases_keep_the_generic_tiles(self):
        self.assertEqual(self.tiles(block_size=64), GENERIC_192)
        self.assertEqual(self.tiles(length=512), GENERIC_192)
        self.assertEqual(self.tiles(options={"BLOCK_N": 32}), (64, 32, 3, 4))
        self.assertNotEqual(self.tiles(capability=(8, 0)), TUNED_192)

    def test_options_for_the_backward_leave_the_forward_tuned(self):
        self.assertEqual(self.tiles(options={"bwd_num_stages": 1}), TUNED_192)


class TestTunedKernels(TestCase):
    @parametrize("head_dims", [(64, 64), (128, 128), (192, 128), (256, 256)])
    @parametrize("captures", ["ids", "ids_and_slopes"])
    def test_matches_dense_attention(self, device, head_dims, captures):
        length, dtype = (
            (1100, torch.half) if captures == "ids" else (1024, torch.bfloat16)
        )
        qkv = make_qkv(
            device,
            2,
            4,
            length,
            head_dims[0],
            kv_heads=2,
            value_dim=head_dims[1],
            dtype=dtype,
        )
        ids = document_ids(device, 300, 640, length=length).int()
        slopes = torch.rand(4, device=device) / 100

        def mask_mod(b, h, i, j):
            return (i >= j) & (ids[b, i] == ids[b, j])

        def soft_capped_alibi(score, b, h, i, j):
            return 20 * torch.tanh(score / 20) - slopes[h] * (i - j)

        score_mod = None if captures == "ids" else soft_capped_alibi
        mask = create_block_mask(mask_mod, 2, None, length, length, device)
        attend = torch.compile(flex_attention, fullgraph=True)
        run = lambda: attend(*qkv, score_mod, mask, enable_gqa=True)

        _, (forward, backward) = run_fw_bw_and_get_code(run)
        if head_dims == (192, 128) and torch.cuda.get_device_capability() == (9, 0):
            self.assertIn("BLOCK_M : tl.constexpr = 128", forward)
            self.assertIn("BLOCK_M1 : tl.constexpr = 32", backward)
        assert_near_with_grads(run(), dense_attention(*qkv, mask_mod, score_mod), qkv)


instantiate_device_type_tests(TestTunedKernels, globals(), only_for=("cuda",))

if __name__ == "__main__":
    run_tests()
