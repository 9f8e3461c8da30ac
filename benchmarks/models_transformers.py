"""A model of transformers, as models_worker.py runs it."""

from typing import Any

from models_configs import ALTERNATING, MODELS, Row, VOCABULARY
from transformers import (
    AttentionInterface,
    AutoConfig,
    AutoModelForCausalLM,
    masking_utils,
)

import torch
from torch import Tensor


def no_attention(_: Any, q: Tensor, k: Tensor, v: Tensor, *a: Any, **kw: Any) -> Any:
    """It keeps the projections in the backward. transformers builds no mask for it."""
    return q.transpose(1, 2) + (k[:, :1] + v[:, :1]).transpose(1, 2), None


AttentionInterface.register("none", no_attention)


class Model:
    def __init__(self, row: Row, options: dict[str, Any], slim: bool) -> None:
        kind, sizes = MODELS[row.model]
        self.alternates = row.model in ALTERNATING
        layers, side = options["layers"], options["side"]
        if options["narrow"]:
            group = sizes["num_attention_heads"] // sizes["num_key_value_heads"]
            sizes = sizes | {"num_attention_heads": group, "num_key_value_heads": 1}
        if slim or options["narrow"]:
            sizes = sizes | {"hidden_size": 64, "intermediate_size": 64}
        if slim and row.length:
            layers = min(layers, 1 + self.alternates)
        tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "eos_token_id": None}
        config = AutoConfig.for_model(kind, num_hidden_layers=layers, **tokens, **sizes)
        self.module = AutoModelForCausalLM.from_config(
            config,
            attn_implementation=side if side in ("sdpa", "none") else "flex_attention",
            dtype=torch.bfloat16,
        )
        self.first_attention = self.module.model.layers[0].self_attn

    def forward(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The loss and the logits. A document begins where the positions start again."""
        masks = None
        # gpt-oss does not look for documents in the positions, so it is given their masks.
        if self.module.config.model_type == "gpt_oss":
            masks = self.build_masks(tokens, positions)
        output = self.module(
            tokens, masks, position_ids=positions, labels=tokens, use_cache=False
        )
        return output.loss, output.logits

    def build_masks(self, tokens: Tensor, positions: Tensor) -> object:
        """Repeats what forward does for its masks."""
        builders = {"full_attention": masking_utils.create_causal_mask}
        if self.alternates:
            builders["sliding_attention"] = (
                masking_utils.create_sliding_window_causal_mask
            )
        return {
            kind: build(
                config=self.module.config,
                inputs_embeds=tokens.new_empty(*tokens.shape, 0, dtype=torch.bfloat16),
                attention_mask=None,
                past_key_values=None,
                position_ids=positions,
            )
            for kind, build in builders.items()
        }
