"""What the lowerings of FlexAttention's kernels in Python modules ask about a call."""

import torch
from torch._inductor import config
from torch._inductor.ir import Subgraph


# These say nothing of how to tile, or are promises that those kernels do without.
NEUTRAL_OPTIONS = frozenset(
    """BLOCKS_ARE_CONTIGUOUS FLOAT32_PRECISION IS_DIVISIBLE OUTPUT_LOGSUMEXP OUTPUT_MAX
    PRESCALE_QK ROWS_GUARANTEED_SAFE WRITE_DQ""".split()
)


def is_deterministic() -> bool:
    return torch.are_deterministic_algorithms_enabled() or config.deterministic


def hides_nothing(mask_graph: Subgraph) -> bool:
    (visible,) = mask_graph.graph_module.graph.output_node().all_input_nodes
    return visible.target is torch.ops.aten.full.default and bool(visible.args[1])
