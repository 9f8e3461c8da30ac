from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ContextParallelReport:
    """What a plan asks of each rank in one forward call, counted from the mask.

    Traffic is in tokens: multiply by the bytes of one token's keys and values over the whole
    batch. The backward moves as much the other way.

    Attributes:
        work: the blocks that each rank computes, over the batches and heads of the mask.
        received: the tokens that each rank receives.
        sent: the tokens that each rank sends.
        keys: the tokens that each rank attends over, its own included.
        all_gather: the tokens that an all-gather would bring each rank.
        collective: ``"all_to_all"``, ``"all_gather"`` or ``"none"``.
    """

    work: tuple[int, ...]
    received: tuple[int, ...]
    sent: tuple[int, ...]
    keys: tuple[int, ...]
    all_gather: int
    collective: str

    @property
    def imbalance(self) -> float:
        """The busiest rank's work over the mean."""
        total = sum(self.work)
        return max(self.work) * len(self.work) / total if total else 1.0

    def __str__(self) -> str:
        rows = [
            ("rank", "blocks", "received", "sent", "keys"),
            *zip(range(len(self.work)), self.work, self.received, self.sent, self.keys),
        ]
        summary = (
            f"collective: {self.collective}, busiest / mean: {self.imbalance:.2f}, "
            f"an all-gather brings {self.all_gather} tokens"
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
        traffic.set(xlabel="rank", ylabel="tokens")
        traffic.locator_params(axis="x", integer=True)
        traffic.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncol=3)
        return figure
