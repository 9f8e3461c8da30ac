# Owner(s): ["module: flex attention"]

import os
import random
from functools import partial
from unittest import mock

import torch
from torch._inductor.kernel.flex.hopper import backward_lowering
from torch._inductor.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import (
    AuxRequest,
    create_block_mask,
    flex_attention,
)
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import assert_near, make_qkv
from torch.testing._internal.common_flex_extras import dense_with_extras
from torch.testing._internal.common_flex_hopper import emulated_hopper
from torch.testing._internal.common_flex_triton import kernels_of
from torch.testing._internal.common_utils import parametrize, TEST_WITH_SLOW


SEEDS = range(int(os.environ.get("FLEX_DRAWN_LEARNING_KERNELS", 0)))
# Seeds 1 and 6 compute a head's index, which test_flex_capture_gradient_sums.py covers.
SEEDS = SEEDS or ((0, 2, 3, 4, 5, 7) if TEST_WITH_SLOW else (0, 3))
BATCH, HEADS, LONGEST = 2, 4, 640

# A table's shape, and its indices for a pair.
INDEXINGS = [
    ((HEADS, LONGEST), lambda b, h, i, j: (h, j)),
    ((HEADS // 2,), lambda b, h, i, j: (h // 2,)),
    ((HEADS, 2 * LONGEST), lambda b, h, i, j: (h, j - i + LONGEST)),
    ((BATCH, LONGEST), lambda b, h, i, j: (b, i)),
    ((LONGEST, LONGEST), lambda b, h, i, j: (i, j)),
    ((32,), lambda b, h, i, j: (((i - j).abs() // 8).clamp(max=31),)),
    ((BATCH * HEADS,), lambda b, h, i, j: (b * HEADS + h,)),
]
MASKS = [
    lambda b, h, i, j: i >= j,
    lambda b, h, i, j: (i - 5 >= j) & (i - j < 200),
    lambda b, h, i, j: i // 100 == j // 100,
]


def attend(backend, qkv, score_mod, mask, extras):
    out, aux = flex_attention(
        *(*qkv, score_mod, mask),
        enable_gqa=True,
        kernel_options={"BACKEND": backend},
        return_aux=AuxRequest(lse=True),
        **extras,
    )
    return out, aux.lse


def gradient_errors(run, qkv, table, mods, extras, seed):
    """Checks out, logsumexp and every gradient. Returns the error of the table's."""
    mask_mod, score_mod = mods
    lengths = qkv[0].size(2), qkv[1].size(2)
    mask = create_block_mask(mask_mod, None, None, *lengths, table.device)
    leaves = [*qkv, table, *(x for x in extras.values() if torch.is_tensor(x))]
    results = []
    for function in (
        partial(run, qkv, score_mod, mask, extras),
        partial(dense_with_extras, *qkv, *mods, **extras),
    ):
        torch.manual_seed(seed)
        out, lse = function()
        outputs = out, lse.clamp(min=-20)
        cotangents = [
            torch.randn(x.shape, device=x.device).to(qkv[0].dtype).to(x.dtype)
            for x in outputs
        ]
        results.append([*outputs, *torch.autograd.grad(outputs, leaves, cotangents)])
    for i, (actual, expected) in enumerate(zip(*results)):
        # An entry that sums many rows sums their rounding errors too.
        noise = max(1, (out.numel() / actual.numel()) ** 0.5 / 4) if i > 4 else 1
        assert_near(actual / noise, expected / noise, f"result {i}", qkv[0].dtype)
    return (results[0][5] - results[1][5]).norm()


class TestLearning(TestCase):
    @parametrize("seed", SEEDS)
    def test_agrees_with_dense_attention(self, device, seed):
        """One kernel, which has dynamic lengths on a GPU."""
        rng, on_gpu = random.Random(seed), torch.device(device).type != "cpu"
        torch.manual_seed(seed)
        backend = ("HOPPER", "TRITON")[seed % 2]
        shape, indices = INDEXINGS[seed % len(INDEXINGS)]
        table = torch.rand(shape, device=device, requires_grad=True)
        extras = {"dropout_p": (0.2, 0.1, 0.0)[seed % 3]}
        if seed % 5 < 3:
            extras["sinks"] = torch.randn(HEADS, device=device, requires_grad=True)

        def score_mod(score, b, h, i, j):
            return score * (0.5 + table[indices(b, h, i, j)])

        dims = rng.choice([(64, 64), (128, 128), (96, 32)] if on_gpu else [(16, 32)])
        dtype = rng.choice([torch.half, torch.bfloat16]) if on_gpu else torch.half
        mods, kv_heads = (rng.choice(MASKS), score_mod), rng.choice([2, 4])
        emulates = backend == "HOPPER" and not on_gpu
        compiled = torch.compile(attend, fullgraph=True, dynamic=on_gpu)
        run = partial(compiled, "AUTO" if emulates else backend)
        with emulated_hopper(seed) if emulates else kernels_of(device):
            for case in range(13 if on_gpu else 1):
                lengths = rng.sample(
                    range(300, LONGEST) if on_gpu else range(129, 160), 2
                )
                qkv = make_qkv(
                    *(device, BATCH, HEADS, lengths[0], dims[0]),
                    kv_heads=kv_heads,
                    kv_length=lengths[1],
                    value_dim=dims[1],
                    dtype=dtype,
                )
                gradient_errors(run, qkv, table, mods, extras, case)

    @parametrize("is_relative", [True, False])
    def test_hopper_sums_only_true_diagonals(self, device, is_relative):
        def score_mod(score, b, h, i, j):
            return score + table[(j - i).abs() if is_relative else i + j]

        qkv = make_qkv(device, 1, 1, 131, 16, kv_length=139, dtype=torch.half)
        table = torch.rand(512, device=device, requires_grad=True)
        mods = (lambda b, h, i, j: i + 100 >= j), score_mod
        on_cpu = torch.device(device).type == "cpu"
        run = partial(torch.compile(attend), "AUTO" if on_cpu else "HOPPER")
        template = backward_lowering._template
        with (
            emulated_hopper() if on_cpu else kernels_of(device),
            mock.patch.object(template, "lower", wraps=template.lower) as lower,
        ):
            gradient_errors(run, qkv, table, mods, {}, 0)
        self.assertEqual(lower.call_args.kwargs["SUMS_DIAGONALS"], is_relative)


class TestOnDevice(TestCase):
    @parametrize("dtype, dim", [(torch.half, 128), (torch.bfloat16, 64)])
    def test_hopper_finds_a_tables_gradient_as_accurately(self, device, dtype, dim):
        qkv = make_qkv(device, BATCH, HEADS, 512, dim, dtype=dtype)
        table = torch.rand(HEADS, 512, device=device, requires_grad=True)
        mods = MASKS[0], lambda score, b, h, i, j: score + table[h, i]
        hopper, triton = (
            gradient_errors(
                partial(torch.compile(attend), backend), qkv, table, mods, {}, 0
            )
            for backend in ("HOPPER", "TRITON")
        )
        self.assertLess(hopper, 1.5 * triton)


instantiate_device_type_tests(TestLearning, globals(), only_for=("cpu", "cuda"))
instantiate_device_type_tests(TestOnDevice, globals(), only_for=("cuda",))

if __name__ == "__main__":
    run_tests()
