"""For each model, its type in transformers and the sizes that differ from that type's defaults."""

from typing import Any


def _sizes(width: int, hidden: int, heads: int, kv_heads: int, dim: int) -> Any:
    return {
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": dim,
    }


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
