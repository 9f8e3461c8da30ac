# Owner(s): ["module: flex attention"]

import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import (
    flex_attention,
)


class TestJaggedError(TestCase):
    def test_it_names_the_remedy(self):
        rows = [torch.randn(n, 2, 16) for n in (3, 5)]
        x = torch.nested.nested_tensor(rows, layout=torch.jagged).transpose(1, 2)
        with self.assertRaisesRegex(NotImplementedError, "create_packed_block_mask"):
            flex_attention(x, x, x)


if __name__ == "__main__":
    run_tests()
