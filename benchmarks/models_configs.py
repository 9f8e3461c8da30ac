"""The models of models.py, and the sides that can run each."""

from typing import Any, NamedTuple


# What a worker reports for one side of a row.
Figures = dict[str, Any]


def _sizes(width: int, hidden: int, heads: int, kv_heads: int, dim: int) -> Any:
    return {
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": dim,
    }


# For each, its type in transformers and the sizes that differ from that type's defaults.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama-3-8b": ("llama", _sizes(4096, 14336, 32, 8, 128)),
    "qwen-3-8b": ("qwen3", _sizes(4096, 12288, 32, 8, 128)),
    "gemma-2-9b": ("gemma2", _sizes(3584, 14336, 16, 8, 256)),
    "phi-3-mini": ("phi3", _sizes(3072, 8192, 32, 32, 96)),
    "gpt-oss-20b": (
        "gpt_oss",
        _sizes(2880, 2880, 64, 8, 64) | {"num_local_experts": 32},
    ),
}
# Their layers alternate between a window and full attention, and they have no SDPA.
ALTERNATING = ("gemma-2-9b", "gpt-oss-20b")
# For each, its package in torchtitan and its flavor.
TORCHTITAN_MODELS = {
    "titan-llama-3-8b": ("llama3", "8B_flex"),
    "titan-deepseek-v3-16b": ("deepseek_v3", "16B"),
}
# A real vocabulary's logits would outweigh a few layers.
VOCABULARY = 1024
# The sides of a row are timed in turns, since a GPU's clock drifts by more than they differ.
TURNS = 3


class Row(NamedTuple):
    model: str
    # Of a training step. None stands for generate.
    length: int | None

    def sides(self) -> list[str]:
        # torchtitan's SDPA takes no document mask.
        has_sdpa = self.model in MODELS and self.model not in ALTERNATING
        return ["stock", "patched"] + ["sdpa"] * has_sdpa + ["none"] * bool(self.length)
