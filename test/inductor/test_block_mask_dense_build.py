# Owner(s): ["module: flex attention"]

import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import (
    _convert_mask_to_block_mask,
    create_block_mask,
    create_mask,
)
from torch.testing._internal.common_device_type import instantiate_device_type_tests


def expected_lists(chosen):
    """For each row of blocks, its count, and the chosen blocks followed by the others."""
    rows = chosen.flatten(0, 2).tolist()
    order = [sorted(range(len(row)), key=lambda n: not row[n]) for row in rows]
    return [[sum(row) for row in rows], order]


class TestDenseBuild(TestCase):
    def test_the_graph_scatters_nothing(self, device):
        targets = []

        def record(graph, inputs):
            targets.extend(str(node.target) for node in graph.graph.nodes)
            return graph

        build = lambda: create_block_mask(
            lambda b, h, i, j: i >= j, 1, 1, 256, 384, device
        )
        torch.compile(build, backend=record, fullgraph=True)()
        self.assertEqual(sum("argsort" in x for x in targets), 4)
        self.assertEqual([x for x in targets if "setitem" in x], [])

    def test_a_count_is_as_wide_as_its_block_needs(self, device):
        for block, dtype in ((128, torch.int32), (65536, torch.int64)):
            graph = make_fx(_convert_mask_to_block_mask, tracing_mode="fake")(
                torch.ones((), dtype=torch.bool, device=device), block, block, True
            ).graph
            (count,) = graph.find_nodes(
                op="call_function", target=torch.ops.aten.sum.dim_IntList
            )
            self.assertEqual(count.meta["val"].dtype, dtype)

    def test_the_lists_of_a_compiled_build(self, device):
        def mask_mod(b, h, i, j):
            return (i + 40 * b >= j) & (i - j < 70 * (h + 1))

        @torch.compile(fullgraph=True)
        def build(queries, keys):
            return create_block_mask(mask_mod, 2, 2, queries, keys, device, (16, 32))

        # The second call makes the lengths dynamic.
        for queries, keys in ((160, 224), (250, 90), (75, 300)):
            dense = create_mask(mask_mod, 2, 2, queries, keys, device).cpu()
            dense = torch.nn.functional.pad(dense, (0, -keys % 32, 0, -queries % 16))
            pairs = dense.unfold(2, 16, 16).unfold(3, 32, 32).flatten(4)
            full, partial = pairs.all(4), pairs.any(4) & ~pairs.all(4)
            mask = build(queries, keys)
            for kind, blocks in (("", partial), ("full_", full)):
                for side, chosen in (("kv", blocks), ("q", blocks.mT)):
                    counts = getattr(mask, f"{kind}{side}_num_blocks")
                    indices = getattr(mask, f"{kind}{side}_indices")
                    self.assertTrue(counts.is_contiguous() and indices.is_contiguous())
                    self.assertEqual(
                        [counts.flatten().tolist(), indices.flatten(0, 2).tolist()],
                        expected_lists(chosen),
                    )


instantiate_device_type_tests(TestDenseBuild, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
