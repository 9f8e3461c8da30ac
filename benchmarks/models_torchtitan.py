"""A model of torchtitan 0.2.2, as models_worker.py runs it."""

import copy
import functools
from types import SimpleNamespace
from typing import Any

from models_configs import Row, TORCHTITAN_MODELS, VOCABULARY
from torchtitan.models import attention, deepseek_v3, llama3  # type: ignore[import]

import torch
from torch import Tensor


PACKAGES = {
    "llama3": (llama3.Transformer, llama3.llama3_args),
    "deepseek_v3": (deepseek_v3.DeepSeekV3Model, deepseek_v3.deepseekv3_args),
}
TOKENIZER = SimpleNamespace(eos_id=0)

if not torch.cuda.is_available():
    # torchtitan leaves a mask's device to the default, which is CUDA in a CUDA build.
    attention._compiled_create_block_mask = functools.partial(
        attention._compiled_create_block_mask, device="cpu"
    )


class NoAttention(torch.nn.Module):
    """It keeps the projections in the backward."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        width = v.size(-1)
        return q[..., :width] + (k[:, :1, :, :width] + v[:, :1])


def shrink_llama3(args: Any, narrow: bool) -> None:
    args.ffn_dim_multiplier, args.multiple_of = 0.01, 64
    # The width is the heads', so it can only shrink with them.
    if narrow:
        args.dim //= args.n_kv_heads
        args.n_heads //= args.n_kv_heads
        args.n_kv_heads = 1


def shrink_deepseek_v3(args: Any, narrow: bool) -> None:
    args.dim = args.inter_dim = args.moe_inter_dim = args.kv_lora_rank = 64
    # The experts have a Triton kernel to compile, and do not run on a CPU.
    args.n_dense_layers = 0 if torch.cuda.is_available() else args.n_layers
    if narrow:
        args.n_heads = 2


class Model:
    def __init__(self, row: Row, options: dict[str, Any], slim: bool) -> None:
        package, flavor = TORCHTITAN_MODELS[row.model]
        build, flavors = PACKAGES[package]
        args = copy.deepcopy(flavors[flavor])
        args.n_layers = 1 if slim else options["layers"]
        args.vocab_size, args.max_seq_len = VOCABULARY, row.length
        args.moe_impl = "standard"  # Its trainer sets this.
        if slim or options["narrow"]:
            shrink = shrink_llama3 if package == "llama3" else shrink_deepseek_v3
            shrink(args, options["narrow"])
        self.attends = options["side"] != "none"
        if not self.attends:
            args.attn_type = "sdpa"  # This path asks for no mask.
        self.module = build(args)
        with torch.no_grad():
            self.module.init_weights()
        # As under FSDP, the buffers keep their types: the rotary table is complex.
        for weight in self.module.parameters():
            weight.data = weight.data.bfloat16()
        if not self.attends:
            for layer in self.module.layers.values():
                layer.attention.inner_attention = NoAttention()
        self.first_attention = self.module.layers["0"].attention

    def forward(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The loss and the logits. A document ends with token 0."""
        masks = self.build_masks(tokens, positions) if self.attends else None
        logits = self.module(tokens, attention_masks=masks)
        labels = tokens[0].roll(-1)
        return torch.nn.functional.cross_entropy(logits[0].float(), labels), logits

    def build_masks(self, tokens: Tensor, positions: Tensor) -> object:
        return self.module.get_attention_masks(tokens, TOKENIZER)
