# Owner(s): ["module: inductor"]

import torch
import torch.nn.functional as F
from torch._inductor.runtime.runtime_utils import get_max_y_grid
from torch._inductor.runtime.triton_heuristics import GridExpr
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import (
    dtypes,
    instantiate_device_type_tests,
)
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


def run_experts(x, weights, counts):
    """Gives each expert its count of the leading rows, as after an all-to-all."""
    rows = counts.sum().item()
    torch._check(rows >= 0)
    torch._check(rows <= x.size(0))
    x = x[torch.arange(rows, device=x.device)]
    return F.grouped_mm(x, weights.mT, offs=counts.cumsum(0).int()).sin()


class TestExperts(TestCase):
    @dtypes(torch.float32, torch.bfloat16)
    def test_some_or_all_get_no_token(self, device, dtype):
        torch.manual_seed(0)
        inputs = [
            (torch.randn(shape, device=device, dtype=dtype) / 4).requires_grad_()
            for shape in [(48, 64), (2, 32, 64)]
        ]
        compiled = torch.compile(run_experts, fullgraph=True)
        for counts in ([0, 0], [19, 21], [0, 0], [0, 7], [7, 0]):
            x, weights = exact = [t.detach().double().requires_grad_() for t in inputs]
            parts = x[: sum(counts)].split(counts)
            expected = torch.cat([p @ w.T for p, w in zip(parts, weights)]).sin()
            out = compiled(*inputs, torch.tensor(counts, device=device))
            tolerance = 1e-5 if dtype == torch.float32 else 3e-2
            self.assertEqual(
                [t.double() for t in (out, *torch.autograd.grad(out.sum(), inputs))],
                [expected, *torch.autograd.grad(expected.sum(), exact)],
                atol=tolerance,
                rtol=tolerance,
            )


instantiate_device_type_tests(TestExperts, globals(), only_for=("cuda",))


if __name__ == "__main__":
    run_tests()
