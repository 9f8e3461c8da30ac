"""Times compiled FlexAttention, stock and patched, beside cuDNN and FlashAttention-2.

Run it with stock torch on a GPU: the patched torch is a view of it. Figures are useful TFLOP/s
of forward plus backward, in bf16. All cases compile side by side, then take turns on the GPU.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from attention_cases import Case, MASKS, SHAPES, SWEEP, TABLE, useful_flops

from flexfork.patching import patched_package
from flexfork.series_file import find_series
from flexfork.upstream import require_installed
from flexfork.view import environment, patched_view


JOBS_PER_WORKER = 3


class Worker:
    def __init__(
        self, stack: ExitStack, env: dict[str, str], kernel: str, cases: Sequence[Case]
    ) -> None:
        self.cases = cases
        script = Path(__file__).with_name("attention_worker.py")
        cold_cache = stack.enter_context(tempfile.TemporaryDirectory())
        self.process = stack.enter_context(
            subprocess.Popen(
                [sys.executable, script, json.dumps([(kernel, c) for c in cases])],
                env=env
                | {
                    "TORCHINDUCTOR_COMPILE_THREADS": "1",
                    "TORCHINDUCTOR_CACHE_DIR": cold_cache,
                },
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
        )

    def reply(self) -> Any:
        assert self.process.stdout is not None
        line = self.process.stdout.readline()
        return json.loads(line or sys.exit("A worker failed; see above."))

    def milliseconds(self, case: Case) -> float:
        print(self.cases.index(case), file=self.process.stdin, flush=True)
        return self.reply()


class Column:
    """One kernel on one torch, with its cases dealt out to workers."""

    def __init__(
        self, stack: ExitStack, env: dict[str, str], kernel: str, cases: Sequence[Case]
    ) -> None:
        compiles = kernel in ("flex", "deterministic")
        count = math.ceil(len(cases) / (JOBS_PER_WORKER if compiles else 100))
        self.workers = [
            Worker(stack, env, kernel, cases[i::count]) for i in range(count)
        ]
        self.first_seconds: dict[Case, float] = {}
        self.gpu = ""

    def wait_until_ready(self) -> None:
        for worker in self.workers:
            self.gpu, seconds = worker.reply()
            self.first_seconds.update(zip(worker.cases, seconds))

    def milliseconds(self, case: Case) -> float:
        worker = next((w for w in self.workers if case in w.cases), None)
        return worker.milliseconds(case) if worker else math.nan


def measure(case: Case, columns: Sequence[Column], rounds: int) -> list[float]:
    times = [[column.milliseconds(case) for column in columns] for _ in range(rounds)]
    return [useful_flops(case) / statistics.median(t) / 1e9 for t in zip(*times)]


def print_header(*names: str) -> None:
    print("\n|", " | ".join(names), "|\n" + "| --- " * len(names) + "|")


def print_row(labels: list[str], speeds: list[float], ratios: list[float]) -> None:
    cells = [f"{x:.0f}" for x in speeds] + [f"{x:.2f}" for x in ratios]
    print("|", " | ".join(labels + cells).replace("nan", "-"), "|", flush=True)


def plot(path: Path, title: str, rows: list[list[float]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    lengths = [f"{case.shape.length:,}" for case in SWEEP]
    for name, speeds in zip(("Stock", "Patched", "cuDNN"), zip(*rows)):
        axes.plot(lengths, speeds, marker="o", label=name)
    axes.set(title=title, xlabel="Tokens", ylabel="Useful TFLOP/s", ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shapes", nargs="+", choices=SHAPES, help="default: a selection"
    )
    parser.add_argument(
        "--masks", nargs="+", choices=MASKS, help="default: a selection"
    )
    parser.add_argument(
        "--rounds", type=int, default=3, help="timings to take the median of"
    )
    parser.add_argument(
        "--sweep", type=Path, metavar="PLOT", help="also sweep the length, and plot it"
    )
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    rows = TABLE
    if args.shapes or args.masks:
        rows = [(s, m) for s in args.shapes or SHAPES for m in args.masks or MASKS[:3]]
    table = [Case(SHAPES[name], mask) for name, mask in rows]
    sweep = SWEEP if args.sweep else []
    cases = list(dict.fromkeys(table + sweep))
    for_peers = [case for case in cases if case.mask in MASKS[:3]]

    series = find_series()
    installed = require_installed(series)
    files = patched_package(series, installed, series.patches)
    with ExitStack() as stack:
        view = stack.enter_context(patched_view(installed, files))
        stock, patched = environment(), environment(view)
        old, new, _, cudnn, _ = columns = [
            Column(stack, stock, "flex", cases),
            Column(stack, patched, "flex", cases),
            Column(stack, patched, "deterministic", table),
            Column(stack, stock, "cudnn", for_peers),
            Column(stack, stock, "flash", [c for c in for_peers if c in table]),
        ]
        for column in columns:
            column.wait_until_ready()
        print(f"{old.gpu}, torch {installed.version()}", flush=True)

        print_header(
            *("Head dimension", "Mask", "Stock", "Patched", "Deterministic", "cuDNN"),
            *("FA2", "Patched ÷ stock", "Patched ÷ cuDNN", "Cold compile ÷ stock's"),
        )
        for row, case in zip(rows, table):
            speeds = measure(case, columns, args.rounds)
            compile_ratio = new.first_seconds[case] / old.first_seconds[case]
            ratios = [speeds[1] / speeds[0], speeds[1] / speeds[3], compile_ratio]
            print_row(list(row), speeds, ratios)

        if sweep:
            print_header(
                "Tokens", "Batch", "Stock", "Patched", "cuDNN", "Patched ÷ stock"
            )
            points = []
            for case in sweep:
                length, batch = case.shape.length, case.shape.batch
                speeds = measure(
                    case, [old, new, cudnn], args.rounds if batch > 1 else 1
                )
                print_row([f"{length:,}", str(batch)], speeds, [speeds[1] / speeds[0]])
                points.append(speeds)
            title = f"Causal, 32/8 heads of 128, forward plus backward: {old.gpu}"
            plot(args.sweep, title, points)


if __name__ == "__main__":
    main()
