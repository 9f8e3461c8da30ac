# Owner(s): ["module: inductor"]

import torch
from torch._inductor.graph import GraphLowering
from torch._inductor.test_case import run_tests, TestCase
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv


@torch.library.custom_op("test_fallback_alignment::halves", mutates_args=())
def halves(x: torch.Tensor, sizes: torch.Tensor) -> list[torch.Tensor]:
    return [part.clone() for part in x.split(sizes.tolist())]


@halves.register_fake
def _(x, sizes):
    return [x.new_empty(32), x.new_empty(32)]


class TestFallbackAlignment(TestCase):
    def results_are_aligned(self, offset):
        """Lowers a call with a fake GPU tensor, which needs no GPU."""
        with FakeTensorMode(shape_env=ShapeEnv()) as mode:
            x = torch.empty(68, device="cuda").as_strided([64], [1], offset)
            inputs = x, torch.empty(2, dtype=torch.int64)
            gm = make_fx(lambda x, sizes: tuple(halves(x, sizes)))(*inputs)
            graph = GraphLowering(gm, inputs, shape_env=mode.shape_env)
            with V.set_fake_mode(mode), V.set_graph_handler(graph):
                graph.run(*inputs)
        return [
            x.get_name() not in graph.unaligned_buffers for x in graph.graph_outputs
        ]

    def test_host_argument_leaves_gpu_results_aligned(self):
        self.assertEqual(self.results_are_aligned(offset=0), [True, True])

    def test_unaligned_gpu_argument_does_not(self):
        self.assertEqual(self.results_are_aligned(offset=1), [False, False])


if __name__ == "__main__":
    run_tests()
