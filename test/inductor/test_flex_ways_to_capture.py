# Owner(s): ["module: flex attention"]

from torch.nn.attention.flex_attention import create_mask
from torch.testing._internal.common_flex_attention import document_ids
from torch.testing._internal.common_mask_mods import WAYS_TO_CAPTURE
from torch.testing._internal.common_utils import run_tests, TestCase


class TestWaysToCapture(TestCase):
    def test_all_are_the_same_mask(self):
        ids = document_ids("cpu", 3, 5, length=8)
        for hold in WAYS_TO_CAPTURE:
            table = create_mask(hold(ids), 2, 1, 8, 8, "cpu")[:, 0]
            self.assertEqual(table, ids[:, :, None] == ids[:, None], msg=hold.__name__)


if __name__ == "__main__":
    run_tests()
