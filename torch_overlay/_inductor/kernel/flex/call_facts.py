"""What the lowerings of FlexAttention's kernels in Python modules ask about a call."""

from typing import Any

import torch
from torch._inductor import config
from torch._inductor.ir import Subgraph, TensorBox


# These say nothing of how to tile, or are promises that those kernels do without.
NEUTRAL_OPTIONS = frozenset(
    """BLOCKS_ARE_CONTIGUOUS DETERMINISTIC FLOAT32_PRECISION IS_DIVISIBLE
    OUTPUT_LOGSUMEXP OUTPUT_MAX PRESCALE_QK ROWS_GUARANTEED_SAFE WRITE_DQ""".split()
)
_EXTRA_INPUTS = ("SINKS", "DROPOUT_QUERIES", "DROPOUT_KEYS")
# In these, the lowering passes on sinks and dropout.
EXTRA_OPTIONS = frozenset(
    [*_EXTRA_INPUTS, "DROPOUT_THRESHOLD", "DROPOUT_SCALE", "DELTAS"]
)


def extra_inputs(options: dict[str, Any]) -> list[TensorBox]:
    return [options[name] for name in _EXTRA_INPUTS if name in options]


def is_deterministic() -> bool:
    return torch.are_deterministic_algorithms_enabled() or config.deterministic


def hides_nothing(mask_graph: Subgraph) -> bool:
    (visible,) = mask_graph.graph_module.graph.output_node().all_input_nodes
    return visible.target is torch.ops.aten.full.default and bool(visible.args[1])
