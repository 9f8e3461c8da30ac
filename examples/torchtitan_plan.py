"""torchtitan 0.2.2's trainer, with a ContextParallelPlan for its context parallelism.

Start it as you would torchtitan.train, on a Llama 3 flavor that uses FlexAttention.
"""

from typing import Any
from unittest import mock

from torchtitan.components.loss import IGNORE_INDEX  # type: ignore[import]
from torchtitan.train import main, Trainer  # type: ignore[import]

import torch
from torch import Tensor
from torch.distributed.tensor.experimental import ContextParallelPlan


class PlanTrainer(Trainer):
    def __init__(self, job_config: Any) -> None:
        if job_config.validation.enable:
            raise ValueError(
                "torchtitan's validator would shard its batches with no plan."
            )
        # The plan's mask fetches the keys, so attention must not gather them as well.
        with mock.patch(
            "torchtitan.models.llama3.infra.parallelize.apply_cp_to_attention_module"
        ):
            super().__init__(job_config)
        if self.parallel_dims.cp_enabled and (
            job_config.model.name != "llama3" or self.model_args.attn_type != "flex"
        ):
            raise ValueError("PlanTrainer needs a llama3 flavor with FlexAttention.")

    def post_dataloading_process(
        self, input_dict: dict[str, Tensor], labels: Tensor
    ) -> tuple[Tensor, Tensor, dict[str, Tensor], dict[str, Any]]:
        if not self.parallel_dims.cp_enabled:
            return super().post_dataloading_process(input_dict, labels)
        tokens = input_dict["input"]
        mask = self.model_parts[0].get_attention_masks(tokens, self.tokenizer)
        plan = ContextParallelPlan(mask, self.parallel_dims.get_mesh("cp"))
        positions = torch.arange(tokens.size(1), device=tokens.device).expand_as(tokens)
        return (
            plan.shard(tokens, dim=1),
            plan.shard(labels, dim=1, fill=IGNORE_INDEX),
            {},
            {
                "attention_masks": plan.block_mask,
                "positions": plan.shard(positions, dim=1),
            },
        )


if __name__ == "__main__":
    main(PlanTrainer)
