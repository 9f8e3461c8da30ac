"""Reports a mask_mod or score_mod that reads a tensor from another device than the query's."""

from collections.abc import Sequence
from typing import Any, TYPE_CHECKING

import torch
from torch._dynamo.exc import TorchRuntimeError
from torch._dynamo.variables.base import VariableTracker


if TYPE_CHECKING:
    from torch._dynamo.symbolic_convert import InstructionTranslator


_REMEDIES = {
    "mask_mod": "Move the mask and its captures with block_mask.to(query.device), or build it there.",
    "score_mod": "Move that tensor to the query's device.",
}


class DeviceCheckedMod(VariableTracker):
    """Wraps the function while it is traced, which shows what it really reads."""

    def __init__(self, mod: VariableTracker, name: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.mod = mod
        self.kind = "score_mod" if name == "score_mod" else "mask_mod"

    def call_function(
        self, tx: "InstructionTranslator", args: Sequence[Any], kwargs: dict[str, Any]
    ) -> VariableTracker:
        tracer = tx.output.current_tracer
        try:
            return self.mod.call_function(tx, args, kwargs)
        finally:
            # Also after a failure: fake tensors reject some mixtures, but not by this name.
            self._check(tracer, args[-1].as_proxy().node.meta["example_value"].device)

    def _check(self, tracer: Any, device: torch.device) -> None:
        for proxy in tracer.lifted_freevars:
            tensor = proxy.node.meta.get("example_value")
            if not isinstance(tensor, torch.Tensor) or tensor.device == device:
                continue
            if tensor.dim() == 0 and tensor.device.type == "cpu":
                continue  # a CPU scalar goes with any device
            raise TorchRuntimeError(
                f"flex_attention's {self.kind} captures a tensor of shape {tuple(tensor.shape)} "
                f"on {tensor.device}, but the query is on {device}. {_REMEDIES[self.kind]}"
            )
