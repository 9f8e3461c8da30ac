"""This joins more patches than one export may hold, so it is no patch's test."""


def check_on_ranks(device):
    import torch
    import torch.distributed as dist
    from torch.nn.attention.flex_attention import flex_attention
    from torch.testing._internal.common_context_parallel import make_plan, spans_mask
    from torch.testing._internal.common_flex_attention import assert_near, make_qkv

    mask = spans_mask(device, [(0, 90), (90, 500)], 500)
    plan, qkv = make_plan(mask), make_qkv(device, 2, 2, 500)
    sinks = torch.randn(2, device=device, requires_grad=True)

    def results(qkv, mask):
        torch.manual_seed(1)
        out = flex_attention(*qkv, block_mask=mask, sinks=sinks, dropout_p=0.3)
        return out, *torch.autograd.grad(out.square().sum(), [*qkv, sinks])

    *expected, of_sinks = results(qkv, mask)
    shards = [plan.shard(x.detach(), 2).requires_grad_() for x in qkv]
    *actual, own = results(shards, plan.block_mask)
    for shard, whole in zip(actual, expected):
        assert_near(shard, plan.shard(whole.detach(), 2))
    dist.all_reduce(own)
    assert_near(own, of_sinks)


def test_shards_match_the_unsharded_call():
    from torch.testing._internal.common_ranks import run_on_ranks

    run_on_ranks(2, "cpu", check_on_ranks)
