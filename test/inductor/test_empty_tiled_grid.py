# Owner(s): ["module: inductor"]

import torch
from torch._inductor.runtime.runtime_utils import get_max_y_grid
from torch._inductor.runtime.triton_heuristics import GridExpr
from torch._inductor.test_case import run_tests, TestCase
from torch._inductor.utils import run_and_get_code
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_triton import kernels_of
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
)


ONE_SUBKERNEL = {
    "default_config": None,
    "min_blocks": 0,
    "num_kernels": 1,
    "no_x_dim_0": False,
    "xnumel_0": None,
    "ynumel_0": None,
}


@instantiate_parametrized_tests
class TestGrid(TestCase):
    @parametrize("grid_type", ["Grid2DWithYZOverflow", "SequentialComboKernelGrid"])
    def test_programs_cover_the_rows(self, grid_type):
        grid = GridExpr.from_meta(
            {"grid_type": grid_type, "combo_grid_meta": ONE_SUBKERNEL},
            {"XBLOCK": 8, "YBLOCK": 4},
        )
        most = get_max_y_grid()
        for rows, programs in [(0, 0), (5, 2), (4 * most, most), (8 * most, 2 * most)]:
            sizes = {"xnumel": 8, "xnumel_0": 8, "ynumel": rows, "ynumel_0": rows}
            x, y, z = grid.eval_slow(sizes)
            self.assertEqual(x * y * z, programs)
            self.assertLessEqual(y, most)


def transpose_received(x, count):
    """As before the experts' matrix product, where an all-to-all has set the count."""
    rows = count.item()
    torch._check(rows >= 0)
    return x[torch.arange(rows, device=x.device)].T.contiguous()


class TestKernel(TestCase):
    def test_no_rows(self, device):
        x = torch.randn(48, 64, device=device)
        compiled = torch.compile(transpose_received, fullgraph=True)
        with kernels_of(device):
            out, (code,) = run_and_get_code(compiled, x, torch.tensor(0))
            self.assertIn("Grid2DWithYZOverflow", code)
            self.assertEqual(out.shape, (64, 0))
            self.assertEqual(compiled(x, torch.tensor(19)), x[:19].T)


instantiate_device_type_tests(TestKernel, globals(), only_for=("cpu", "cuda"))


if __name__ == "__main__":
    run_tests()
