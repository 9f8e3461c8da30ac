# Owner(s): ["module: flex attention"]

from functorch.compile import make_boxed_func, nop

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import flex_attention
from torch.testing._internal.common_flex_attention import (
    allow_cpu_gradients,
    assert_near,
    dense_attention,
)
from torch.utils._python_dispatch import _disable_current_modes, TorchDispatchMode


class RecordOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.overloadpacket.__name__)
        return op(*args, **(kwargs or {}))


def by_token():
    return torch.randn(2, 5, 3, 4).transpose(1, 2)


@allow_cpu_gradients()
class TestAttentionTangents(TestCase):
    def copies(self, gradient):
        """Those made before the backward's graph runs."""
        x, before = by_token().requires_grad_(), []

        def backward_compiler(graph, _):
            def run(*args):
                before.extend(ops.names)
                with _disable_current_modes():
                    return graph(*args)

            return make_boxed_func(run)

        backend = aot_autograd(fw_compiler=nop, bw_compiler=backward_compiler)
        torch._dynamo.reset()
        out = torch.compile(flex_attention, backend=backend)(x, x, x)
        with RecordOps() as ops:
            (actual,) = torch.autograd.grad(out, x, gradient)
        (expected,) = torch.autograd.grad(
            dense_attention(x, x, x), x, gradient.double()
        )
        assert_near(actual, expected)
        return before.count("clone") + before.count("copy_")

    def test_a_gradient_by_token_is_not_copied(self):
        self.assertEqual(self.copies(by_token()), 0)

    def test_a_gradient_in_another_layout_is_copied(self):
        self.assertEqual(self.copies(by_token().contiguous()), 1)
        self.assertEqual(self.copies(torch.randn(()).expand(2, 3, 5, 4)), 1)

    @torch._functorch.config.patch(guess_tangent_strides_as_outputs=False)
    def test_other_outputs_still_get_a_contiguous_gradient(self):
        with torch.library._scoped_library("tangents", "FRAGMENT") as library:
            library.define("twice(Tensor x) -> Tensor")
            library.impl("twice", lambda x: 2 * x, "CompositeExplicitAutograd")
            backward = lambda ctx, grad: (2 * grad.view(-1)).view(grad.shape)
            torch.library.register_autograd("tangents::twice", backward, lib=library)
            x = by_token().requires_grad_()
            out = torch.compile(
                lambda x: torch.ops.tangents.twice(x), backend="aot_eager"
            )(x)
            out.backward(torch.ones(out.shape))
        self.assertEqual(x.grad, torch.full_like(x, 2))


if __name__ == "__main__":
    run_tests()
