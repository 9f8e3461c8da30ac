"""Lays the model out over the ranks, and steps it."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import parallelize
from data import document_mask
from model import Config, Model

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.nn.attention.flex_attention import BlockMask


@dataclass(frozen=True)
class Layout:
    """The ranks that pp, fsdp, cp and tp leave over, dp, replicate the model."""

    pp: int = 1
    fsdp: int = 1
    cp: int = 1
    tp: int = 1
    ep: bool = False  # Splits the experts over dp and cp.
    checkpointing: bool = False
    execution: str = "eager"  # Or "compiled" or "traced".
    backend: str = "inductor"
    microbatches: int = 2
    cp_gpus: int = 1  # Of the ranks of cp, those in one machine. They trade heads.

    def replicas(self, ranks: int, c: Config, rows: int) -> int:
        """Returns dp, once it has checked that everything divides."""
        used = self.pp * self.fsdp * self.cp * self.tp
        dp = max(ranks // used, 1)
        row_parts = self.fsdp * dp * (self.microbatches if self.pp > 1 else 1)
        for name, size, parts in [
            ("ranks", ranks, used),
            ("ranks of --cp", self.cp, self.cp_gpus),
            ("layers", c.layers, self.pp),
            ("heads", c.heads, self.tp),
            ("experts", c.experts, dp * self.cp if self.ep else 1),
            ("rows", rows, row_parts),
        ]:
            if size % parts:
                raise ValueError(
                    f"This layout needs a multiple of {parts} {name}, but has {size}. "
                    "Change either."
                )
        return dp


class Trainer:
    """``model`` must be the same on all ranks. Batches have ``rows`` of ``length`` tokens."""

    def __init__(self, model: Model, layout: Layout, rows: int, length: int) -> None:
        self.model, self.layout, self.tokens_a_step = model, layout, rows * length
        self.device = model.head.weight.device
        dp = layout.replicas(dist.get_world_size(), model.config, rows)
        cp = layout.cp // layout.cp_gpus, layout.cp_gpus
        self.mesh = mesh = init_device_mesh(
            self.device.type,
            (layout.pp, layout.fsdp, dp, *cp, layout.tp),
            mesh_dim_names=("pp", "fsdp", "dp", "cp", "cp_gpus", "tp"),
        )
        self.replicas = mesh["dp", "cp", "cp_gpus"]._flatten("replicas")
        self.make_mask: Callable[[Tensor], BlockMask] = document_mask
        self.traced_step: Callable[..., Any] | None = None

        if layout.pp > 1:
            parallelize.keep_pipeline_stage(model, mesh["pp"])
        if layout.tp > 1:
            parallelize.apply_tensor_parallelism(model, mesh["tp"])
        if layout.ep:
            parallelize.apply_expert_parallelism(model, self.replicas)
        if layout.checkpointing:
            parallelize.apply_checkpointing(model)
        if layout.execution == "compiled":
            parallelize.apply_compile(model, layout.backend)
        if layout.fsdp > 1 and layout.execution == "traced":
            parallelize.apply_traceable_fsdp(model, mesh["fsdp"])
        elif layout.fsdp > 1:
            parallelize.apply_fsdp(model, mesh["fsdp"])
        if layout.pp > 1:
            self.schedule = self._make_schedule()

        by_mesh = defaultdict(list)  # A fused update takes the tensors of one mesh.
        for param in model.parameters():
            by_mesh[getattr(param, "device_mesh", None)].append(param)
        groups = [{"params": params} for params in by_mesh.values()]
        self.optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)

    def _optimize(self, gm: torch.fx.GraphModule) -> None:
        layout = self.layout
        parallelize.optimize_graph(gm, self.model, layout.fsdp > 1, layout.backend)

    def _make_schedule(self) -> Schedule1F1B:
        module, mesh = self.model, self.mesh["pp"]
        if self.layout.execution == "traced":
            from torch.fx.experimental.traced_module import TracedModule

            module = TracedModule(module, self._optimize)
        stage = PipelineStage(
            module,
            mesh.get_local_rank(),
            mesh.size(),
            self.device,
            group=mesh.get_group(),
        )
        return Schedule1F1B(
            stage, self.layout.microbatches, self._loss, scale_grads=False
        )

    def _loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """FSDP averages this over its ranks. Replicas and microbatches add it up."""
        total = F.cross_entropy(
            logits.flatten(0, 1).float(), labels.flatten(), reduction="sum"
        )
        return total * (self.layout.fsdp / self.tokens_a_step)

    def _run_plain(self, tokens: Tensor, labels: Tensor, **inputs: Any) -> Tensor:
        loss = self._loss(self.model(tokens, **inputs), labels)
        loss.backward()
        return loss

    def _run_pipeline(self, tokens: Tensor, labels: Tensor, **inputs: Any) -> Tensor:
        args = [tokens] if self.mesh["pp"].get_local_rank() == 0 else []
        losses: list[Tensor] = []  # Only the last stage has any.
        self.schedule.step(*args, target=labels, losses=losses, **inputs)
        return sum(losses, torch.zeros((), device=self.device))

    def _run_traced(self, tokens: Tensor, labels: Tensor, **inputs: Any) -> Tensor:
        from torch.fx.experimental.traced_step import trace_step

        def step(model: Model, tokens: Tensor, labels: Tensor, inputs: Any) -> Any:
            loss = self._loss(model(tokens, **inputs), labels)
            return loss, torch.autograd.grad(loss, list(model.parameters()))

        if self.traced_step is None:
            self.traced_step = traced = trace_step(
                step, self.model, tokens, labels, inputs
            )
            self._optimize(traced.graph_module)
        loss, gradients = self.traced_step(self.model, tokens, labels, inputs)
        for param, gradient in zip(self.model.parameters(), gradients):
            param.grad = gradient
        return loss

    def _sum_over_replicas(self) -> None:
        for name, param in self.model.named_parameters():
            if not (self.layout.ep and ".experts." in name):
                grad = param.grad
                local = grad.to_local() if isinstance(grad, DTensor) else grad
                dist.all_reduce(local, group=self.replicas.get_group())

    def step(self, tokens: Tensor, labels: Tensor, learning_rate: float) -> Tensor:
        """Takes the whole batch on every rank, and returns its mean loss on every rank."""
        layout, mesh = self.layout, self.mesh
        for part in (mesh["fsdp"], mesh["dp"]):
            tokens, labels = (
                x.chunk(part.size())[part.get_local_rank()] for x in (tokens, labels)
            )
        tokens, labels = tokens.to(self.device), labels.to(self.device)
        positions = torch.ones_like(tokens).cumsum(1) - 1
        mask = self.make_mask(tokens)
        if layout.cp > 1:
            tokens, labels, positions, mask = parallelize.shard_sequence(
                tokens, labels, positions, mask, mesh["cp", "cp_gpus"]
            )

        self.optimizer.zero_grad()
        run = self._run_traced if layout.execution == "traced" else self._run_plain
        run = self._run_pipeline if layout.pp > 1 else run
        loss = run(tokens, labels, positions=positions, mask=mask).detach()
        if self.replicas.size() > 1:
            self._sum_over_replicas()
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.optimizer.step()

        loss = loss / (layout.fsdp * layout.tp)
        dist.all_reduce(loss)
        return loss
