from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from ._heads import key_span, query_spans


class LinkBytes(NamedTuple):
    """What each rank sends in one forward call, in the mesh's order, by the kind of link."""

    within_machines: tuple[int, ...]
    between_machines: tuple[int, ...]


@dataclass(frozen=True)
class ContextParallelReport:
    """What a plan asks of each rank in one forward call, counted from the mask.

    Traffic is in tokens: multiply by the bytes of one token's keys and values over the whole
    batch. The backward moves as much the other way. On a 2-D mesh each entry is for a machine,
    and so counts the links between machines; ``sent_bytes`` gives both kinds for each GPU.

    Attributes:
        work: the blocks that each rank computes, over the batches and heads of the mask.
        received: the tokens that each rank receives.
        sent: the tokens that each rank sends.
        keys: the tokens that each rank attends over, its own included.
        all_gather: the tokens that an all-gather would bring each rank.
        collective: ``"all_to_all"``, ``"all_gather"`` or ``"none"``.
        gpus_per_machine: the ranks that trade tokens for heads. It is 1 on a 1-D mesh.
    """

    work: tuple[int, ...]
    received: tuple[int, ...]
    sent: tuple[int, ...]
    keys: tuple[int, ...]
    all_gather: int
    collective: str
    gpus_per_machine: int = 1

    @property
    def imbalance(self) -> float:
        """The busiest rank's work over the mean."""
        total = sum(self.work)
        return max(self.work) * len(self.work) / total if total else 1.0

    def sent_bytes(self, query: Tensor, key: Tensor, value: Tensor) -> LinkBytes:
        """For inputs with the shapes and dtypes of these shards, and no logsumexp."""
        spans = query_spans(query.size(1), self.gpus_per_machine)
        group = query.size(1) // key.size(1)
        heads = [(span.size, key_span(span, group).size) for span in spans]
        # The bytes of one head of a shard.
        queries, keys = query[:, 0].nbytes, key[:, 0].nbytes + value[:, 0].nbytes
        outputs = queries // query.size(3) * value.size(3)
        inputs = [q * queries + k * keys for q, k in heads]
        within = [
            sum(inputs) - own + (len(spans) - 1) * q * outputs
            for own, (q, _) in zip(inputs, heads)
        ]
        token = keys // key.size(2)
        between = [tokens * k * token for tokens in self.sent for _, k in heads]
        return LinkBytes(tuple(within * len(self.sent)), tuple(between))

    @property
    def _holder(self) -> str:
        return "machine" if self.gpus_per_machine > 1 else "rank"

    def __str__(self) -> str:
        rows = [
            (self._holder, "blocks", "received", "sent", "keys"),
            *zip(range(len(self.work)), self.work, self.received, self.sent, self.keys),
        ]
        summary = (
            f"collective: {self.collective}, busiest / mean: {self.imbalance:.2f}, "
            f"an all-gather brings {self.all_gather} tokens"
        )
        if (gpus := self.gpus_per_machine) > 1:
            summary += (
                f"\nwithin a machine, each of {gpus} GPUs trades {gpus - 1}/{gpus} of its "
                "inputs and its output; between machines:"
            )
        table = ["".join(f"{cell:>10}" for cell in row) for row in rows]
        return "\n".join([summary, *table])

    def plot(self, figure: Any = None) -> Any:
        """Draws work and traffic by rank on a matplotlib figure, and returns that."""
        if figure is None:
            try:
                from matplotlib.figure import Figure
            except ImportError as error:
                raise ImportError(
                    "Plotting needs matplotlib. Install it, or print the report."
                ) from error
            figure = Figure(layout="constrained")
        work, traffic = figure.subplots(2, sharex=True)
        ranks = range(len(self.work))
        work.bar(ranks, self.work)
        work.set(ylabel="blocks", title=f"busiest / mean: {self.imbalance:.2f}")
        traffic.bar(ranks, self.received, -0.4, align="edge", label="received")
        traffic.bar(ranks, self.sent, 0.4, align="edge", label="sent")
        traffic.axhline(self.all_gather, color="gray", ls="--", label="all-gather")
        traffic.set(xlabel=self._holder, ylabel="tokens")
        traffic.locator_params(axis="x", integer=True)
        traffic.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncol=3)
        return figure
