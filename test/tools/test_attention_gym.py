"""Every mask and score_mod of attention-gym, against dense attention."""

import importlib
import inspect
import io
import pkgutil

import pytest

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing._internal.common_flex_attention import (
    allow_cpu_gradients,
    assert_near,
    assert_near_with_grads,
    dense_attention,
    make_qkv,
)
from torch.testing._internal.common_utils import TEST_WITH_SLOW


pytestmark = [
    pytest.mark.skipif(
        not TEST_WITH_SLOW, reason="test is slow; run with PYTORCH_TEST_WITH_SLOW"
    ),
    pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile"),
    pytest.mark.filterwarnings("ignore:.*batching rule for approx"),
]

BATCH, HEADS, LENGTH, BLOCK = 2, 2, 256, 32
TILES = LENGTH // BLOCK


def causal(b, h, q, kv):
    return q >= kv


def offsets():
    cuts = torch.randperm(LENGTH - 1)[:3].sort().values + 1
    return torch.tensor([0, *cuts, LENGTH])


def chosen_tiles():
    return torch.rand(BATCH, HEADS, TILES, TILES).topk(3).indices.int()


def tile_sizes():
    return torch.randint(BLOCK // 2, 2 * BLOCK, (TILES,)).clamp(max=BLOCK)


def pairs(bound, *more):
    return torch.randint(bound, (BATCH, LENGTH, LENGTH, *more))


def images(f):
    spans, image = offsets().unfold(0, 2, 1), torch.arange(LENGTH) // 64
    start, end = spans[image].T
    return f(spans, 64), lambda b, h, q, kv: (start[kv] <= q) & (q < end[kv])


# Each takes the function of its name, and draws its tensors anew at every call. The reference
# broadcasts the indices, so a function that takes only scalars comes with a second one for it.
MASK_MODS = {
    "batchify_mask_mod": lambda f: f(causal, 100),
    "causal_mask": lambda f: f,
    "generate_block_diffusion_mask": lambda f: f(LENGTH // 2, 8),
    "generate_dilated_sliding_window": lambda f: f(60, 3),
    "generate_doc_mask_mod": lambda f: f(causal, offsets()),
    "generate_global_sliding_window": lambda f: f(20, torch.rand(LENGTH) < 0.02),
    "generate_jetspec_training_mask_mod": lambda f: f(70, 12),
    "generate_jetspec_tree_causal_mask_mod": lambda f: f(
        70, (torch.rand(LENGTH, LENGTH) < 0.1).tril()
    ),
    "generate_morton_natten": lambda f: f(16, 16, 5, 5),
    "generate_natten": lambda f: f(16, 16, 5, 5),
    "generate_packed_causal_doc_mask_mod": lambda f: f(offsets()),
    "generate_prefix_lm_mask": lambda f: f(70),
    "generate_shared_prefix_mask_mod": lambda f: f(
        offsets(), torch.tensor([0, 0, 0, 3])
    ),
    "generate_sliding_window": lambda f: f(70),
    "generate_spatial_head_mask_mod": lambda f: f(16, 6, 40, 2, True, BLOCK),
    "generate_sta_mask_mod_2d": lambda f: f((12, 20), (8, 12), (4, 4), 16),
    "generate_sta_mask_mod_3d": lambda f: f((4, 6, 10), (2, 4, 6), (2, 2, 2), 16),
    "generate_temporal_head_mask_mod": lambda f: f(16, 6, 40, 2),
    "generate_tiled_natten": lambda f: f(16, 16, 5, 5, 4, 4),
    "generate_vision_cross_attention_mask_mod": images,
    "generate_vsa_mask_mod": lambda f: f(chosen_tiles(), BLOCK, tile_sizes()),
    "generate_vsa_padding_mask_mod": lambda f: f(tile_sizes(), BLOCK),
}


def tiles_by_hand(f, gym, **options):
    tiles, sizes = chosen_tiles(), tile_sizes()
    mask = f(tiles, BLOCK, TILES, variable_block_sizes=sizes, **options)
    return mask, gym["generate_vsa_mask_mod"](tiles, BLOCK, sizes)


# These write a BlockMask's tables themselves. Each gives the mask and what it should mean.
BLOCK_MASKS = {
    "create_causal_block_mask_fast": lambda f, gym: (
        f(BATCH, HEADS, LENGTH, LENGTH, "cpu", BLOCK),
        causal,
    ),
    "create_vsa_block_mask": tiles_by_hand,
    "create_vsa_flash_block_mask": lambda f, gym: tiles_by_hand(
        f, gym, kv_block_size=BLOCK // 2
    ),
}


def rotary_scores(f):
    q, k = torch.randn(BATCH, HEADS, LENGTH, 4), torch.randn(BATCH, 1, LENGTH, 4)
    return f(q, k, HEADS, 0.5), lambda score, *_: score + 0.5 * q @ k.mT


# As MASK_MODS. A variant's name follows a dash.
SCORE_MODS = {
    "generate_activation_score_mod": lambda f: f(),
    "generate_alibi_bias": lambda f: f(HEADS),
    "generate_graphormer_edge_bias": lambda f: f(
        torch.randn(HEADS, 3, 5), pairs(5, 3), pairs(4)
    ),
    "generate_graphormer_spatial_bias": lambda f: f(torch.randn(HEADS, 6), pairs(6)),
    "generate_mla_rope_score_mod": rotary_scores,
    "generate_sandwich_bias": lambda f: f(HEADS, LENGTH, 16),
    "generate_tanh_softcap": lambda f: f(2),
    "generate_tanh_softcap-approximate": lambda f: (f(2, approx=True), f(2)),
}

# The public functions that make neither a mask nor a score_mod.
OTHERS = """
    build_tree_ancestor_matrix compute_vsa_coarse_attention compute_vsa_tile_scores
    compute_vsa_topk_indices create_vsa_tile_metadata deinterleave_bits_32 force_self_into_topk
    generate_random_lengths interleave_bits_32 length_to_offsets lift_vsa_tile_output main
    morton_decode morton_encode pool_to_vsa_tiles shortest_path_distances
    shortest_path_edge_types tile_vsa_sequence undo_softmax untile_vsa_sequence
    validate_vsa_block_mask_inputs vsa_additive_combine vsa_gated_mix vsa_topk_from_sparsity
""".split()

every_case = pytest.mark.parametrize("name", [*MASK_MODS, *BLOCK_MASKS, *SCORE_MODS])


@pytest.fixture(scope="module")
def gym():
    """The public functions of the masks' and mods' modules, some of which are not exported."""
    pytest.importorskip("attn_gym", reason="needs attn_gym, of the `ecosystem` extra")
    functions = {}
    for package in map(importlib.import_module, ("attn_gym.masks", "attn_gym.mods")):
        for entry in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            module = importlib.import_module(entry.name)
            for name, value in inspect.getmembers(module, inspect.isfunction):
                if value.__module__ == entry.name and not name.startswith("_"):
                    functions[name] = value
    return functions


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()


def function_name(case):
    return case.partition("-")[0]


class Attention(torch.nn.Module):
    def __init__(self, score_mod):
        super().__init__()
        self.score_mod = score_mod

    def forward(self, q, k, v, mask):
        return flex_attention(q, k, v, self.score_mod, mask)


def with_reference(made):
    return made if isinstance(made, tuple) else (made, made)


def build(gym, name):
    """A module, its mask, and the dense attention that they should equal."""
    f = gym[function_name(name)]
    mask = score_mod = dense_score_mod = None
    mask_mod = dense_mask_mod = causal
    if name in MASK_MODS:
        mask_mod, dense_mask_mod = with_reference(MASK_MODS[name](f))
    elif name in BLOCK_MASKS:
        mask, dense_mask_mod = BLOCK_MASKS[name](f, gym)
    else:
        score_mod, dense_score_mod = with_reference(SCORE_MODS[name](f))
    if mask is None:
        mask = create_block_mask(mask_mod, BATCH, HEADS, LENGTH, LENGTH, "cpu", BLOCK)
    dense = lambda *qkv: dense_attention(*qkv, dense_mask_mod, dense_score_mod)
    return Attention(score_mod), mask, dense


def inputs(requires_grad=False):
    return make_qkv("cpu", BATCH, HEADS, LENGTH, requires_grad=requires_grad)


def test_every_function_is_listed(gym):
    listed = [*MASK_MODS, *BLOCK_MASKS, *SCORE_MODS, *OTHERS]
    assert set(gym) == set(map(function_name, listed))


@every_case
def test_eager(gym, name):
    attend, mask, dense = build(gym, name)
    qkv = inputs()
    assert_near(attend(*qkv, mask), dense(*qkv))
    # Otherwise these sizes would let a function that is ignored pass.
    without = dense_attention(*qkv, causal if name in SCORE_MODS else None)
    assert (dense(*qkv) - without).abs().max() > 0.1


@every_case
def test_compiled_with_gradients(gym, name):
    attend, mask, dense = build(gym, name)
    qkv = inputs(requires_grad=True)
    with allow_cpu_gradients():
        out = torch.compile(attend, backend="aot_eager", fullgraph=True)(*qkv, mask)
        assert_near_with_grads(out, dense(*qkv), qkv)


@every_case
def test_saved_and_loaded(gym, name):
    """A score_mod is no part of a mask, so it runs here beside a loaded one."""
    attend, mask, dense = build(gym, name)
    file = io.BytesIO()
    torch.save(mask, file)
    file.seek(0)
    qkv = inputs()
    assert_near(attend(*qkv, torch.load(file, weights_only=True)), dense(*qkv))


@every_case
def test_exported(gym, name):
    attend, mask, dense = build(gym, name)
    program = torch.export.export(attend, (*inputs(), mask))
    if name not in SCORE_MODS:  # The program must follow the tensors of a new mask.
        _, mask, dense = build(gym, name)
    qkv = inputs()
    assert_near(program.module()(*qkv, mask), dense(*qkv))
