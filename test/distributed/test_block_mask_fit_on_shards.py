# Owner(s): ["oncall: distributed"]

import torch
import torch.distributed as dist
from torch._dynamo.test_case import run_tests, TestCase
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining.microbatch import split_args_kwargs_into_chunks
from torch.distributed.tensor import DTensor, Shard
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing._internal.common_flex_attention import (
    assert_near,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.distributed.fake_pg import FakeStore


def widening_window(b, h, i, j):
    return (i >= j) & (i - j <= 200 * (b + h))


class TestMaskForIndexZero(TestCase):
    def setUp(self):
        super().setUp()
        self.qkv = make_qkv("cpu", requires_grad=False)
        self.mask = create_block_mask(widening_window, None, None, 256, 256, "cpu")
        self.expected = dense_attention(*self.qkv, widening_window)

    def test_on_the_shard_of_one_row_or_head(self):
        dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
        self.addCleanup(dist.destroy_process_group)
        mesh = init_device_mesh("cpu", (2,))
        compiled = torch.compile(flex_attention, backend="aot_eager", fullgraph=True)
        for dim, attend in ((0, flex_attention), (1, compiled)):
            only_this_axis = [x.narrow(1 - dim, 0, 1).contiguous() for x in self.qkv]
            shards = [
                DTensor.from_local(x.narrow(dim, 1, 1), mesh, [Shard(dim)])
                for x in only_this_axis
            ]
            out = attend(*shards, block_mask=self.mask).to_local()
            assert_near(out, self.expected.narrow(1 - dim, 0, 1).narrow(dim, 1, 1))

    def test_on_microbatches_of_one_row(self):
        qkv = tuple(x[:, :1] for x in self.qkv)
        args, kwargs = split_args_kwargs_into_chunks(qkv, {"block_mask": self.mask}, 2)
        assert_near(flex_attention(*args[1], **kwargs[1]), self.expected[1:, :1])


if __name__ == "__main__":
    run_tests()
