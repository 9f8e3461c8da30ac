# Owner(s): ["module: flex attention"]


import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_triton import kernels_of


class TestNegativeFmod(TestCase):
    def test_shifted_arange(self, device):
        def function():
            return (torch.arange(256, device=device) - 128).fmod(64)

        with kernels_of(device):
            self.assertEqual(torch.compile(function)(), function())


instantiate_device_type_tests(TestNegativeFmod, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
