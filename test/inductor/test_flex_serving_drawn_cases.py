# Owner(s): ["module: flex attention"]

import os
import random
from typing import NamedTuple

import torch
from torch._inductor.test_case import run_tests, TestCase
from torch.nn.attention.experimental._paged_attention import PagedAttention
from torch.nn.attention.flex_attention import (
    AuxRequest,
    create_block_mask,
    flex_attention,
)
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    assert_near,
    dense_attention_with_lse,
)
from torch.testing._internal.common_flex_decoding import decoding_kernels_of
from torch.testing._internal.common_utils import (
    DeterministicGuard,
    parametrize,
    TEST_WITH_SLOW,
)


DRAWN_KERNELS = int(
    os.environ.get("FLEX_DRAWN_SERVING_KERNELS", 12 if TEST_WITH_SLOW else 4)
)


class Server(NamedTuple):
    """What is fixed for one compiled kernel."""

    batch: int
    kv_heads: int
    group: int
    dims: tuple[int, int]
    draft: int
    page: int
    q_block: int
    longest: int
    dtype: torch.dtype
    cache_dtype: torch.dtype
    mask: str
    score: str
    deterministic: bool


def draw_server(seed, on_gpu):
    rng = random.Random(seed)

    def in_turn(*choices):
        return choices[seed % len(choices)]

    dims = [(16, 16), (32, 64), (80, 48)]
    dtypes = [torch.half, torch.half, torch.float]
    if on_gpu:
        dims += [(64, 64), (128, 128), (128, 128), (192, 128), (256, 256), (576, 512)]
        dtypes += 2 * [torch.bfloat16]
    dtype = rng.choice(dtypes)
    is_quantized = on_gpu and dtype != torch.float and rng.random() < 0.25
    return Server(
        batch=rng.choice([1, 3, 5, 17] if on_gpu else [2, 3]),
        kv_heads=rng.choice([1, 2]),
        group=in_turn(4, 7, 1, 5, 8, 2, 16),
        dims=rng.choice(dims),
        draft=rng.choice([1, 1, 2, 5, 8, 33] if on_gpu else [1, 1, 3, 5]),
        page=in_turn(16, 128, 32, 48, 64, 256),
        q_block=rng.choice([1, 4, 128, 128]),
        longest=rng.choice([200, 1000, 5000] if on_gpu else [150, 300]),
        dtype=dtype,
        cache_dtype=torch.float8_e4m3fn if is_quantized else dtype,
        mask=in_turn("causal", "tree", "window", "lengths", "by_head"),
        score=rng.choice(["none", "none", "alibi", "soft_cap", "by_key"]),
        deterministic=seed % 4 == 3,
    )


def draw_mods(server, lengths, device):
    heads, draft = server.kv_heads * server.group, server.draft
    tree = (torch.rand(draft, draft, device=device) < 0.5).tril().fill_diagonal_(True)
    slopes = torch.rand(heads, device=device) / 50
    bias = torch.randn(server.batch, server.longest + server.page, device=device)

    def ahead(b, j):
        return j - (lengths[b] - draft)

    def tree_mask(b, h, i, j):
        return (ahead(b, j) < 0) | tree[i, ahead(b, j).clamp(0, draft - 1)]

    masks = {
        "causal": lambda b, h, i, j: i >= ahead(b, j),
        "tree": tree_mask,
        "window": lambda b, h, i, j: (i >= ahead(b, j)) & (i - ahead(b, j) < 70),
        # Only kv_len hides the rest of a page.
        "lengths": lambda b, h, i, j: j >= 0,
        "by_head": lambda b, h, i, j: i - ahead(b, j) < 20 + 40 * h,
    }
    scores = {
        "none": None,
        "alibi": lambda s, b, h, i, j: s + slopes[h] * (ahead(b, j) - i),
        "soft_cap": lambda s, b, h, i, j: 2 * torch.tanh(s / 2),
        "by_key": lambda s, b, h, i, j: s + bias[b, j],
    }
    return masks[server.mask], scores[server.score]


class TestServing(TestCase):
    def check_step(self, server, pages, caches, attend, rng, device):
        """New requests take drawn slots, over whatever the old ones have left."""
        batch, longest, (dim, value_dim) = server.batch, server.longest, server.dims
        heads = server.kv_heads * server.group
        pages.erase(torch.arange(batch + 2, device=device))
        rng.shuffle(pages.empty_pages)
        slots = torch.tensor(rng.sample(range(batch + 2), batch), device=device)
        special = [0, 1, server.page, longest]
        lengths = [
            min(rng.choice([*special, *rng.sample(range(longest), 6)]), longest)
            for _ in range(batch)
        ]
        lengths = torch.tensor(lengths, device=device)
        q = torch.randn(batch, heads, server.draft, dim, device=device).to(server.dtype)
        k, v = (
            torch.randn(batch, server.kv_heads, longest, d, device=device).to(
                server.cache_dtype
            )
            for d in server.dims
        )
        if dim == 576:
            v = k[..., :value_dim]
        for cache in caches:
            cache.fill_(torch.nan)
        for row, length in enumerate(lengths.tolist()):
            slot, positions = slots[row : row + 1], torch.arange(length, device=device)
            pages.reserve(
                slot, lengths[row : row + 1] + rng.choice([0, 0, server.page])
            )
            written = (x[row : row + 1, :, :length] for x in (k, v))
            pages.assign(slot, positions[None], *written, *caches)

        mask_mod, score_mod = draw_mods(server, lengths, device)
        logical = create_block_mask(
            mask_mod,
            batch,
            heads if server.mask == "by_head" else None,
            server.draft,
            longest,
            device,
            (server.q_block, server.page),
        )
        out, aux = attend(
            q,
            *caches,
            score_mod and pages.get_score_mod(score_mod, batch_idx=slots),
            pages.convert_logical_block_mask(logical, slots, lengths),
            enable_gqa=True,
            return_aux=AuxRequest(lse=True),
        )
        expected, lse = dense_attention_with_lse(
            q,
            k,
            v,
            lambda b, h, i, j: mask_mod(b, h, i, j) & (j < lengths[b]),
            score_mod,
        )
        assert_near(out, expected, f"out of {server}, {lengths}")
        assert_near(aux.lse, lse, f"lse of {server}, {lengths}", server.dtype)

    @parametrize("seed", range(DRAWN_KERNELS))
    def test_steps_agree_with_dense_attention(self, device, seed):
        on_gpu = torch.device(device).type != "cpu"
        server, rng = draw_server(seed, on_gpu), random.Random(seed)
        torch.manual_seed(seed)
        count = server.batch * (server.longest // server.page + 2)
        pages = PagedAttention(count, server.page, server.batch + 2, device)
        shape = 1, server.kv_heads, count * server.page
        caches = [
            torch.empty(*shape, dim, dtype=server.cache_dtype, device=device)
            for dim in server.dims
        ]
        if server.dims[0] == 576:
            caches[1] = caches[0][..., :512]
        attend = torch.compile(flex_attention, fullgraph=True)
        with (
            decoding_kernels_of(device, multiprocessors=rng.choice([2, 5, 9])),
            DeterministicGuard(server.deterministic),
            # One compile serves every step.
            torch._dynamo.config.patch(error_on_recompile=True),
        ):
            for _ in range(8 if on_gpu else 2):
                self.check_step(server, pages, caches, attend, rng, device)


instantiate_device_type_tests(TestServing, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
