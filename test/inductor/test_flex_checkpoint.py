# Owner(s): ["module: flex attention"]

import functools

import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    allow_cpu_gradients,
    assert_near_with_grads,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.common_utils import (
    parametrize,
)
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts


def causal(b, h, i, j):
    return i >= j


def soft_cap(score, b, h, i, j):
    return 2 * (score / 2).tanh()


@allow_cpu_gradients()
class TestCheckpoint(TestCase):
    def check(self, device, run):
        qkv = make_qkv(device, batch=1, length=40)
        block_mask = create_block_mask(causal, None, None, 40, 40, device)
        attend = functools.partial(
            flex_attention, score_mod=soft_cap, block_mask=block_mask
        )
        assert_near_with_grads(
            run(attend, *qkv), dense_attention(*qkv, causal, soft_cap), qkv
        )

    @parametrize("mode", ["eager", "compiled_inside", "compiled_outside"])
    def test_nonlinear_score_mod(self, device, mode):
        compile = functools.partial(
            torch.compile, backend="aot_eager" if device == "cpu" else "inductor"
        )

        def run(attend, *qkv):
            if mode == "compiled_inside":
                attend = compile(attend)
            return checkpoint(attend, *qkv, use_reentrant=False)

        self.check(device, compile(run) if mode == "compiled_outside" else run)

    @parametrize("saved", ["attention", "tanh"])
    def test_selective(self, device, saved):
        op = (
            torch.ops.aten.tanh.default
            if saved == "tanh"
            else torch.ops.higher_order.flex_attention
        )
        contexts = functools.partial(
            create_selective_checkpoint_contexts,
            lambda _, func, *args, **kwargs: func is op,
        )
        self.check(
            device,
            functools.partial(checkpoint, use_reentrant=False, context_fn=contexts),
        )

    def test_hooks_see_only_real_tensors(self, device):
        def pack(tensor):
            self.assertIs(type(tensor), torch.Tensor)
            return tensor.clone()

        def run(attend, *qkv):
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
                return attend(*qkv)

        self.check(device, run)


instantiate_device_type_tests(TestCheckpoint, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
