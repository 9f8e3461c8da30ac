# Owner(s): ["module: flex attention"]

import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.utils._python_dispatch import TorchDispatchMode


class RecordOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.overloadpacket.__name__)
        return op(*args, **(kwargs or {}))


def by_token():
    return torch.randn(2, 5, 3, 4).transpose(1, 2)


class TestAttentionTangents(TestCase):
    def copies(self, gradient):
        x = by_token().requires_grad_()
        out = torch.compile(torch.sin, backend="aot_eager")(x)
        with RecordOps() as ops:
            (actual,) = torch.autograd.grad(out, x, gradient)
        self.assertEqual(actual, x.double().cos() * gradient, exact_dtype=False)
        return ops.names.count("clone") + ops.names.count("copy_")

    def test_a_gradient_by_token_is_not_copied(self):
        self.assertEqual(self.copies(by_token()), 0)

    def test_a_gradient_in_another_layout_is_copied(self):
        self.assertEqual(self.copies(by_token().contiguous()), 1)
        self.assertEqual(self.copies(torch.randn(()).expand(2, 3, 5, 4)), 1)


if __name__ == "__main__":
    run_tests()
