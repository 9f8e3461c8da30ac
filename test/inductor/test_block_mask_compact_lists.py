# Owner(s): ["module: flex attention"]


import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import BlockMask


def blocks(values):
    return torch.tensor([[values]], dtype=torch.int32)


def listed(num_blocks, indices):
    rows = zip(num_blocks[0, 0].tolist(), indices[0, 0].tolist())
    return [row[:count] for count, row in rows]


class TestCompactLists(TestCase):
    def test_narrow_list(self):
        mask = BlockMask.from_kv_blocks(
            blocks([1, 1, 1]), blocks([[0], [1], [1]]), seq_lengths=(384, 300)
        )
        self.assertEqual(
            mask.to_dense()[0, 0].tolist(), [[1, 0, 0], [0, 1, 0], [0, 1, 0]]
        )
        self.assertEqual(listed(mask.q_num_blocks, mask.q_indices), [[0], [1, 2], []])

    def test_lists_of_unequal_width(self):
        partial = blocks([1, 1]), blocks([[3], [2]])
        full = blocks([2, 0]), blocks([[2, 0], [-7, 99]])
        mask = BlockMask.from_kv_blocks(
            *partial, *full, BLOCK_SIZE=(128, 64), seq_lengths=(256, 256)
        )
        self.assertEqual(mask.to_dense()[0, 0].tolist(), [[1, 0, 1, 1], [0, 0, 1, 0]])
        self.assertEqual(
            listed(mask.full_q_num_blocks, mask.full_q_indices), [[0], [], [0], []]
        )

    def test_list_without_columns(self):
        empty = blocks([0]), blocks([[]])
        mask = BlockMask.from_kv_blocks(
            blocks([1]), blocks([[1]]), *empty, seq_lengths=(128, 256)
        )
        self.assertEqual(mask.to_dense()[0, 0].tolist(), [[0, 1]])

    def test_table_made_for_longer_keys(self):
        mask = BlockMask.from_kv_blocks(
            blocks([3]), blocks([[1, 2, 3, 0]]), seq_lengths=(128, 256)
        )
        self.assertEqual(mask.to_dense()[0, 0].tolist(), [[0, 1]])

    def test_a_list_of_full_width_is_not_cropped_in_a_graph(self):
        def transposed(*lists):
            return BlockMask.from_kv_blocks(*lists).q_indices

        graph = make_fx(transposed)(blocks([1, 2]), blocks([[0, 1], [0, 1]])).graph
        self.assertNotIn(
            torch.ops.aten.bitwise_not.default, [n.target for n in graph.nodes]
        )

    def test_narrow_list_needs_the_lengths(self):
        with self.assertRaisesRegex((IndexError, RuntimeError), "out of bounds"):
            BlockMask.from_kv_blocks(blocks([1]), blocks([[5]]))


if __name__ == "__main__":
    run_tests()
