# Owner(s): ["module: flex attention"]

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch._subclasses import FakeTensorMode
from torch.nn.attention.flex_attention import (
    BlockMask,
    create_block_mask,
    flex_attention,
)
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    assert_near,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.common_utils import parametrize


def attention(compiled):
    return torch.compile(flex_attention, fullgraph=True) if compiled else flex_attention


def causal_mask(device):
    return create_block_mask(lambda b, h, i, j: i >= j, None, None, 256, 256, device)


class TestDeviceErrors(TestCase):
    def elsewhere(self):
        return "cpu" if self.device_type == "cuda" else "meta"

    @parametrize("compiled", [False, True])
    def test_capture_on_another_device(self, device, compiled):
        qkv, mask = make_qkv(device, requires_grad=False), causal_mask(device)
        ids = torch.zeros(256, device=self.elsewhere())
        both = rf"\(256,\) on {self.elsewhere()}, but the query is on {device}"

        with self.assertRaisesRegex(RuntimeError, rf"\A.*score_mod.*{both}.*Move"):
            attention(compiled)(*qkv, lambda score, b, h, i, j: score + ids[j])
        mask.mask_mod = lambda b, h, i, j: ids[i] == ids[j]
        with self.assertRaisesRegex(
            RuntimeError, rf"\A.*mask_mod.*{both}.*block_mask\.to"
        ):
            attention(compiled)(*qkv, block_mask=mask)

    @parametrize("compiled", [False, True])
    def test_tables_on_another_device(self, device, compiled):
        qkv, mask = make_qkv(device, requires_grad=False), causal_mask(self.elsewhere())
        with self.assertRaisesRegex(
            RuntimeError, rf"{device} and {self.elsewhere()}.*Move"
        ):
            attention(compiled)(*qkv, block_mask=mask)

    def test_capture_that_is_not_read_may_be_anywhere(self, device):
        qkv, mask = make_qkv(device, requires_grad=False), causal_mask(device)
        unread = torch.zeros(256, device=self.elsewhere())
        mask.mask_mod = lambda b, h, i, j: i >= j + unread.dim() - 1
        expected = dense_attention(*qkv, lambda b, h, i, j: i >= j)
        assert_near(flex_attention(*qkv, block_mask=mask), expected)


class TestSecondGpu(TestCase):
    def test_mask_built_on_the_first(self):
        with FakeTensorMode():
            ids = torch.empty(256, device="cuda:0")
            query = torch.empty(1, 1, 256, 16, device="cuda:1")
            mask = BlockMask.from_kv_blocks(
                torch.empty(1, 1, 2, dtype=torch.int32, device="cuda:1"),
                torch.empty(1, 1, 2, 2, dtype=torch.int32, device="cuda:1"),
                mask_mod=lambda b, h, i, j: ids.index_select(0, j) > 0,
                compute_q_blocks=False,
            )
        with self.assertRaisesRegex(
            RuntimeError, "on cuda:0, but the query is on cuda:1"
        ):
            flex_attention(query, query, query, block_mask=mask)


instantiate_device_type_tests(TestDeviceErrors, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
