# Owner(s): ["module: fx"]

import torch
from torch.testing._internal.common_traced_graphs import calls, peak_bytes, trace
from torch.testing._internal.common_utils import run_tests, TestCase


class TestTracedGraphHelpers(TestCase):
    def test_peak_counts_live_storages_once(self):
        x = torch.ones(16, 16)
        gm = trace(lambda x: x.sin().t().cos().exp(), x)
        self.assertEqual(len(calls(gm, torch.ops.aten.sin, torch.ops.aten.t)), 2)
        self.assertEqual(peak_bytes(gm, x), 2 * x.nbytes)


if __name__ == "__main__":
    run_tests()
