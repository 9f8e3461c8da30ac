# Owner(s): ["module: meta tensors"]

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.common_device_type import (
    dtypes,
    instantiate_device_type_tests,
)
from torch.testing._internal.common_utils import run_tests, TestCase


class TestGroupedMmMetaDtypes(TestCase):
    @dtypes(torch.float32, torch.float16, torch.bfloat16)
    def test_fake_result_is_like_the_real_one(self, device, dtype):
        inputs = (
            torch.ones(32, 16, device=device, dtype=dtype),
            torch.ones(2, 24, 16, device=device, dtype=dtype).mT,
            torch.tensor([16, 32], device=device, dtype=torch.int32),
        )
        real = torch._grouped_mm(*inputs)
        with FakeTensorMode() as mode:
            fakes = [mode.from_tensor(x) for x in inputs]
            fake = torch._grouped_mm(*fakes, out_dtype=dtype)
            with self.assertRaisesRegex(RuntimeError, "output dtype"):
                torch._grouped_mm(*fakes, out_dtype=torch.float64)
        self.assertEqual(
            (fake.shape, fake.stride(), fake.dtype),
            (real.shape, real.stride(), real.dtype),
        )


instantiate_device_type_tests(
    TestGroupedMmMetaDtypes, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
