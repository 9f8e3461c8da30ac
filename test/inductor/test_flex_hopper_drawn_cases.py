# Owner(s): ["module: flex attention"]

import dataclasses
import os
import random
from functools import partial

import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_drawn import check_case, draw_case
from torch.testing._internal.common_flex_hopper import (
    emulated_hopper,
    HOPPER,
    run_and_count_kernels,
)
from torch.testing._internal.common_utils import (
    DeterministicGuard,
    instantiate_parametrized_tests,
    parametrize,
    TEST_WITH_SLOW,
)


DRAWN_KERNELS = int(
    os.environ.get("FLEX_DRAWN_HOPPER_KERNELS", 4 if TEST_WITH_SLOW else 2)
)
HEAD_DIMS = range(8, 257, 8)
SIZES_OF_A_DYNAMIC_KERNEL = 12 if DRAWN_KERNELS > 2 else 2


def draw_served_cases(seed):
    """One kernel's cases: with dynamic shapes, it serves several sizes."""
    rng = random.Random(seed)
    # Any 32 seeds in a row have every head dimension.
    head_dim = HEAD_DIMS[(15 + 11 * seed) % len(HEAD_DIMS)]
    value_dim = rng.choice([head_dim, head_dim, rng.choice(HEAD_DIMS)])
    case = dataclasses.replace(
        draw_case(seed),
        head_dim=head_dim,
        value_dim=value_dim,
        dtype=rng.choice([torch.bfloat16, torch.half]),
        block_size=rng.choice(
            [(128, 128)] * 4 + [(64, 64), (64, 128), (128, 64), (256, 256), (192, 192)]
        ),
        training=True,
        dynamic=seed % 2 == 0,
    )
    lengths = [300, 384, 513, 641, 777, 1000, 1024, 1300]
    if not case.dynamic:
        lengths += [37, 100, 128, 129, 256, 256, 512, 512]
    return [
        dataclasses.replace(
            case,
            seed=1000 * seed + draw,
            q_length=rng.choice(lengths),
            kv_length=rng.choice(lengths),
        )
        for draw in range(SIZES_OF_A_DYNAMIC_KERNEL if case.dynamic else 1)
    ]


@instantiate_parametrized_tests
class TestWithoutGpu(TestCase):
    @parametrize("seed", range(1, 13 if TEST_WITH_SLOW else 2))
    def test_emulated(self, seed):
        served = draw_served_cases(seed)[0]
        case = dataclasses.replace(
            draw_case(seed, small=True),
            head_dim=served.head_dim,
            value_dim=served.value_dim,
            block_size=served.block_size,
            training=True,
        )
        with emulated_hopper(seed), DeterministicGuard(seed % 3 == 0):
            check_case(case, "cpu", "inductor")


class TestOnDevice(TestCase):
    @parametrize("seed", range(DRAWN_KERNELS))
    @torch._dynamo.config.patch(recompile_limit=64)
    def test_as_accurate_as_triton(self, device, seed):
        for case in draw_served_cases(seed):
            check = partial(check_case, case, device, "inductor", recompile=False)
            with DeterministicGuard(seed % 3 == 0):
                hopper, launches = run_and_count_kernels(partial(check, **HOPPER))
            self.assertEqual(launches, 3 if case.checkpointed else 2)
            if min(case.head_dim, case.value_dim) < 16:
                continue  # Triton's kernels refuse it.
            triton, triton_launches = run_and_count_kernels(
                partial(check, BACKEND="TRITON")
            )
            self.assertEqual(triton_launches, 0)
            for name in ("out", "logsumexp", "dQ", "dK", "dV"):
                # The floor is float32's rounding, to which both logsumexps come.
                bound = max(1.5 * triton[name], 1e-6)
                self.assertLessEqual(hopper[name], bound, f"{name} of {case}")

    def test_negative_lookups(self, device):
        case = dataclasses.replace(
            draw_served_cases(1)[0],
            q_length=400,
            kv_length=400,
            mask="table",
            score="relative",
            checkpointed=False,
        )
        check = partial(check_case, case, device, "inductor", **HOPPER)
        self.assertEqual(run_and_count_kernels(check)[1], 2)


instantiate_device_type_tests(TestOnDevice, globals(), only_for=("cuda",))


if __name__ == "__main__":
    run_tests()
