# Owner(s): ["module: flex attention"]


import torch
from torch._inductor.test_case import run_tests, TestCase
from torch._inductor.utils import run_and_get_code
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    assert_near,
    assert_near_with_grads,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.common_flex_triton import kernels_of
from torch.testing._internal.common_utils import parametrize


def window(b, h, i, j):
    return (i >= j) & (i - j < 32)


def check_out_of_range(self, device):
    """The first head's table covers its window, the second's does not, and the third guards it."""
    qkv = make_qkv(device, 1, 3, 128, requires_grad=False)
    buckets, bias = torch.arange(32, device=device) // 4, torch.randn(8, device=device)

    def score_mod(wrap):
        def biased(score, b, h, i, j):
            distance = (i - j) * (h + 1)
            return torch.where(
                (h < 2) | (distance < 32), score + bias[buckets[wrap(distance)]], score
            )

        return biased

    block_mask = create_block_mask(window, None, None, 128, 128, device)
    out = torch.compile(flex_attention)(*qkv, score_mod(lambda d: d), block_mask)
    expected = dense_attention(*qkv, window, score_mod(lambda d: d % 32))
    assert_near(out[:, ::2], expected[:, ::2])
    assert_near(out[:, 1, :16], expected[:, 1, :16])
    self.assertTrue(out[:, 1, 16:].isnan().all())


class TestTritonLookups(TestCase):
    @parametrize("dynamic", [False, True])
    def test_negative_indices_count_from_the_end(self, device, dynamic):
        qkv = make_qkv(device, 1, 1, 128, dtype=torch.half)
        # Views, so that a kernel that does not wrap stays inside an allocation.
        bias = torch.randn(256, device=device)[128:].requires_grad_()
        allowed = (torch.rand(256, device=device) < 0.7)[128:]

        def score_mod(score, b, h, i, j):
            return score * bias[i - j]

        def mask_mod(b, h, i, j):
            return allowed[j - i]

        block_mask = create_block_mask(mask_mod, None, None, 128, 128, device)
        with kernels_of(device):
            out = torch.compile(flex_attention, dynamic=dynamic)(
                *qkv, score_mod, block_mask
            )
            expected = dense_attention(*qkv, mask_mod, score_mod)
            assert_near_with_grads(out, expected, (*qkv, bias))

    def test_learned_table_takes_an_index_of_any_rank(self, device):
        qkv = make_qkv(device, 1, 2, 128, dtype=torch.half)
        bucket = torch.randint(-8, 8, (128,), device=device)
        layer = torch.tensor([3, 5], device=device)
        indices = [
            lambda h, i, j: bucket[i],
            lambda h, i, j: bucket[j],
            lambda h, i, j: bucket[h],
            lambda h, i, j: bucket[i - j],
            lambda h, i, j: layer[0],
        ]
        tables = [torch.randn(8, device=device, requires_grad=True) for _ in indices]

        def score_mod(score, b, h, i, j):
            # Factors, since a term that is the same along a row has no gradient.
            for table, index in zip(tables, indices):
                score = score * (1 + table[index(h, i, j)] / 8)
            return score

        with kernels_of(device):
            out = torch.compile(flex_attention, fullgraph=True)(*qkv, score_mod)
            expected = dense_attention(*qkv, score_mod=score_mod)
            assert_near_with_grads(out, expected, (*qkv, *tables))

    def test_out_of_range_shows_only_where_it_is_used(self, device):
        with kernels_of(device):
            check_out_of_range(self, device)

    def test_plain_indices_cost_nothing(self, device):
        qkv = make_qkv(device, 1, 1, 128, dtype=torch.half, requires_grad=False)
        bias = torch.randn(128, 128, device=device)
        with kernels_of(device):
            _, (code,) = run_and_get_code(
                torch.compile(flex_attention),
                *qkv,
                lambda s, b, h, i, j: s + bias[i, j],
            )
        self.assertNotIn('"nan"', code)


class TestCppLookups(TestCase):
    def test_out_of_range_shows_only_where_it_is_used(self):
        check_out_of_range(self, "cpu")


instantiate_device_type_tests(TestTritonLookups, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
