# Owner(s): ["oncall: distributed"]

import torch
from torch.distributed.tensor.experimental._attention import (
    _PerDocumentHeadTailLoadBalancer,
)
from torch.testing._internal.common_utils import run_tests, TestCase


class TestPerDocumentBalance(TestCase):
    def test_ranks_get_equal_causal_work(self):
        for ranks in (2, 3, 4):
            rows = (torch.tensor([[1, 7, 2], [5, 1, 4]]) * 2 * ranks).tolist()
            balancer = _PerDocumentHeadTailLoadBalancer(rows, ranks, "cpu")
            orders, restores = map(balancer._generate_indices, (False, True))
            for lengths, order, restore in zip(rows, orders, restores, strict=True):
                keys_read = torch.cat([torch.arange(1, n + 1) for n in lengths])
                work = keys_read[order].view(ranks, -1).sum(dim=1)
                self.assertEqual(work * ranks, keys_read.sum().expand(ranks))
                self.assertEqual(order[restore], torch.arange(sum(lengths)))


if __name__ == "__main__":
    run_tests()
