"""Times compiled FlexAttention, stock and patched, beside the kernels written for each mask.

Run it with stock torch on a GPU: the patched torch is a view of it. FlashAttention-4 is a peer
if it is installed. All cases compile side by side, then take turns on the GPU.
"""

import argparse
import importlib.metadata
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

from attention_cases import (
    cache_bytes,
    Case,
    MASKS,
    MODES,
    SERVING,
    SERVING_SWEEP,
    SHAPES,
    SWEEP,
    TABLE,
)

from flexfork.patching import patched_package
from flexfork.series_file import find_series
from flexfork.upstream import require_installed
from flexfork.view import environment, patched_view


# For 16 cores.
WORKERS = {"Stock": 5, "Patched": 6, "FA4": 4, "cuDNN": 1, "FA2": 1}
PEERS = list(WORKERS)[2:]
# Between two kernels' results.
LARGEST_DIFFERENCE = {"bf16": 0.05, "fp8": 0.15}


class Worker:
    def __init__(
        self, stack: ExitStack, env: dict[str, str], kernel: str, cases: Sequence[Case]
    ) -> None:
        self.cases = cases
        script = Path(__file__).with_name("attention_worker.py")
        cold_cache = stack.enter_context(tempfile.TemporaryDirectory())
        self.process = stack.enter_context(
            subprocess.Popen(
                [sys.executable, script, kernel, json.dumps(cases)],
                env=env
                | {
                    "OMP_NUM_THREADS": "1",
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


class Column:
    """One kernel on one torch, with its cases dealt out to workers."""

    def __init__(
        self, stack: ExitStack, env: dict[str, str], kernel: str, cases: Sequence[Case]
    ) -> None:
        count = min(len(cases), WORKERS[kernel])
        self.workers = [
            Worker(stack, env, kernel, cases[i::count]) for i in range(count)
        ]
        # Of the cases that it serves.
        self.facts: dict[Case, dict[str, Any]] = {}
        self.gpu = ""

    def wait_until_ready(self) -> None:
        for worker in self.workers:
            self.gpu, facts = worker.reply()
            self.facts |= {case: f for case, f in zip(worker.cases, facts) if f}

    def ask(self, verb: str, case: Case) -> Any:
        worker = next(w for w in self.workers if case in w.cases)
        request = json.dumps([verb, worker.cases.index(case)])
        print(request, file=worker.process.stdin, flush=True)
        return worker.reply()


def measure(case: Case, columns: dict[str, Column], rounds: int) -> dict[str, float]:
    """Milliseconds by kernel. Every other round runs in reverse, since the GPU heats up."""
    names = [name for name, column in columns.items() if case in column.facts]
    ours = columns["Patched"].facts[case]["sample"]
    allowed = LARGEST_DIFFERENCE["fp8" if case.mode == "forward-fp8" else "bf16"]
    # Each kernel drops other pairs.
    for name in [] if case.mask == "dropout" else names:
        distance = math.dist(ours, columns[name].facts[case]["sample"])
        if not distance <= allowed * math.hypot(*ours):
            print(f"WARNING: {name} and Patched DISAGREE on {case}", flush=True)
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        for name in names[:: -1 if turn % 2 else 1]:
            times[name].append(columns[name].ask("time", case))
    return {name: statistics.median(times.get(name, [math.nan])) for name in WORKERS}


def print_header(*names: str) -> None:
    print("\n|", " | ".join(names), "|\n" + "| --- " * len(names) + "|")


def print_row(
    labels: Sequence[str], ms: dict[str, float], work: float, *more: float
) -> None:
    """``work`` is shown in units of 10¹² a second."""
    peer = min((ms[n] for n in PEERS if not math.isnan(ms[n])), default=math.nan)
    ratios = [ms["Stock"] / ms["Patched"], peer / ms["Patched"], *more]
    cells = [*(f"{t:.3f}" for t in ms.values()), f"{work / ms['Patched'] / 1e9:.0f}"]
    cells += [f"{x:.2f}" for x in ratios]
    print("|", " | ".join([*labels, *cells]).replace("nan", "-"), "|", flush=True)


def plot(path: Path, title: str, points: list[dict[str, float]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    lengths = [f"{case.shape.length:,}" for case in SWEEP]
    for name in WORKERS:
        speeds = [point[name] for point in points]
        if not all(map(math.isnan, speeds)):
            axes.plot(lengths, speeds, marker="o", label=name)
    axes.set(title=title, xlabel="Tokens", ylabel="Useful TFLOP/s", ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right", ncols=len(WORKERS))
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, choices in (("shapes", SHAPES), ("masks", MASKS), ("modes", MODES)):
        parser.add_argument(
            f"--{name}", nargs="+", choices=choices, help="default: a selection"
        )
    parser.add_argument(
        "--rounds", type=int, default=3, help="timings to take the median of"
    )
    parser.add_argument(
        "--profile", action="store_true", help="also time each of our GPU kernels"
    )
    parser.add_argument(
        "--sweep", type=Path, metavar="PLOT", help="also sweep the length, and plot it"
    )
    parser.add_argument(
        "--serving", action="store_true", help="also time decoding and prefill"
    )
    parser.add_argument(
        "--no-training", action="store_true", help="leave out the first table"
    )
    return parser.parse_args()


def print_serving(columns: dict[str, Column], rounds: int) -> None:
    figures = (*WORKERS, "GB/s or TFLOP/s", "Over stock", "Over the best peer")
    print_header("Shape", "Mask", "Mode", *figures)
    for shape, *rest in SERVING:
        case = Case(SHAPES[shape], *rest)
        is_decoding = 0 < case.shape.queries < 128
        flops = columns["Patched"].facts[case]["flops"]
        work = 1000 * cache_bytes(case) if is_decoding else flops
        print_row([shape, *rest], measure(case, columns, rounds), work)
    print_header("Batch", "Keys", *figures)
    for case in SERVING_SWEEP:
        labels = [str(case.shape.batch), f"{case.shape.length:,}"]
        print_row(labels, measure(case, columns, rounds), 1000 * cache_bytes(case))


def main() -> None:
    args = parse_arguments()
    rows = [] if args.no_training else TABLE
    if args.shapes or args.masks or args.modes:
        rows = [
            (shape, mask, mode)
            for shape in args.shapes or ("64", "128", "192/128", "256")
            for mask in args.masks or MASKS[:3]
            for mode in args.modes or MODES[:1]
        ]
    table = [Case(SHAPES[shape], *rest) for shape, *rest in rows]
    sweep = SWEEP if args.sweep else []
    serving = [Case(SHAPES[shape], *rest) for shape, *rest in SERVING] + SERVING_SWEEP
    cases = list(dict.fromkeys(table + sweep + (serving if args.serving else [])))

    has_fa4 = any(importlib.metadata.distributions(name="flash-attn-4"))
    series = find_series()
    installed = require_installed(series)
    files = patched_package(series, installed, series.patches)
    with ExitStack() as stack:
        view = stack.enter_context(patched_view(installed, files))
        columns = {
            name: Column(stack, environment(*[view] * (name == "Patched")), name, cases)
            for name in WORKERS
            if name != "FA4" or has_fa4
        }
        for column in columns.values():
            column.wait_until_ready()
        old, new = columns["Stock"], columns["Patched"]
        print(f"{new.gpu}, torch {installed.version()}; milliseconds", flush=True)

        figures = (*WORKERS, "TFLOP/s", "Over stock", "Over the best peer")
        if table:
            print_header("Shape", "Mask", "Mode", *figures, "Cold compile ÷ stock's")
        for row, case in zip(rows, table):
            facts = new.facts[case]
            slower = facts["seconds"] / old.facts.get(case, {}).get("seconds", math.nan)
            print_row(row, measure(case, columns, args.rounds), facts["flops"], slower)

        if args.serving:
            print_serving(columns, args.rounds)

        if sweep:
            print_header("Tokens", "Batch", *figures)
            points = []
            for case in sweep:
                length, batch = case.shape.length, case.shape.batch
                ms = measure(case, columns, args.rounds if batch > 1 else 1)
                flops = new.facts[case]["flops"]
                print_row([f"{length:,}", str(batch)], ms, flops)
                points.append({name: flops / t / 1e9 for name, t in ms.items()})
            title = f"Causal, 32/8 heads of 128, forward plus backward: {new.gpu}"
            plot(args.sweep, title, points)

        for row, case in zip(rows, table if args.profile else []):
            kernels = new.ask("profile", case).items()
            parts = [f"{name[:40]} {ms:.3f}" for name, ms in kernels if ms > 0.004]
            print(f"{' '.join(row)}: {', '.join(parts)}", flush=True)


if __name__ == "__main__":
    main()
