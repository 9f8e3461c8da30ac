"""Times a training step of the example on stock and on patched torch, and compares their losses.

Run it with stock torch on a GPU: the patched torch is a view of it. A step packs one row of
text, builds its mask, and runs forward, backward and optimizer. Stock builds its masks eagerly
or compiled, whichever is faster. All runs compile side by side, then take turns on the GPU.

A second run of stock, from slightly changed weights, shows how far rounding alone moves the loss.
"""

import argparse
import json
import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from flexfork.patching import patched_package
from flexfork.series_file import find_series
from flexfork.upstream import require_installed
from flexfork.view import environment, patched_view


EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
COMPILE_THREADS = 4  # Of each run.
TURN = 10  # Steps.
# In bfloat16, rounding sends some tokens to other experts, so single losses drift apart.
WINDOW, TOLERANCE = 20, 0.02
NUDGE = 1e-5  # Of each weight: far less than rounding it to bfloat16 changes it.


class Run:
    """One training run, in a process that does what it is asked and then waits."""

    def __init__(self, stack: ExitStack, env: dict[str, str], *options: str) -> None:
        script = Path(__file__).with_name("training_worker.py")
        process = subprocess.Popen(
            [sys.executable, script, *options],
            env=env | {"TORCHINDUCTOR_COMPILE_THREADS": str(COMPILE_THREADS)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.process = stack.enter_context(process)
        self.losses: list[float] = []
        self.milliseconds: list[float] = []

    def ask(self, request: str) -> Any:
        assert self.process.stdout is not None
        print(request, file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline() or sys.exit("A run failed."))

    def restart(self, learning_rate: float, nudge: float = 0.0) -> None:
        self.ask(f"restart {learning_rate} {nudge}")
        self.losses, self.milliseconds = [], []

    def train(self, steps: int) -> None:
        losses, milliseconds = zip(*self.ask(f"train {steps}"))
        self.losses += losses
        self.milliseconds += milliseconds


def print_times(
    length: int, stock: Run, patched: Run, steps: int, learning_rate: float
) -> None:
    for run in (stock, patched):
        run.restart(learning_rate)
    (builder, stock_mask), (_, patched_mask) = stock.ask("mask"), patched.ask("mask")
    for done in range(0, steps, TURN):
        for run in (stock, patched):
            run.train(min(TURN, steps - done))
    # The first step fills the allocator's cache. Both sides had the same batches.
    old, new = (statistics.mean(run.milliseconds[1:]) for run in (stock, patched))
    print(
        f"| {length:,} | {steps - 1} | {old:.1f} | {stock_mask:.1f}, {builder} | {new:.1f} "
        f"| {patched_mask:.1f} | {old / new:.2f} |",
        flush=True,
    )


def losses(
    run: Run, steps: int, learning_rate: float, nudge: float = 0.0
) -> list[float]:
    run.restart(learning_rate, nudge)
    run.train(steps)
    return run.losses


def compare_losses(
    stock: list[float], patched: list[float], nudged: list[float]
) -> bool:
    print(
        "| Steps | Stock, mean loss | Patched | Stock, nudged |\n" + "| --- " * 4 + "|"
    )
    agree = True
    for start in range(0, len(stock), WINDOW):
        old, new, control = (
            statistics.fmean(x[start : start + WINDOW])
            for x in (stock, patched, nudged)
        )
        agree &= abs(new / old - 1) <= TOLERANCE
        last = min(start + WINDOW, len(stock))
        print(
            f"| {start + 1}-{last} | {old:.4f} | {new / old - 1:+.2%} | {control / old - 1:+.2%} |"
        )
    largest = [
        max(abs(new / old - 1) for old, new in zip(stock, other, strict=True))
        for other in (patched, nudged)
    ]
    print(
        f"\nThe means {'agree' if agree else 'DO NOT agree'} within {TOLERANCE:.0%}. "
        f"Single steps differ by up to {largest[0]:.2%}, and nudged ones by {largest[1]:.2%}.",
        flush=True,
    )
    return agree


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", nargs="+", type=int, default=[32768, 8192])
    parser.add_argument(
        "--curve-steps", type=int, default=200, help="steps at the last length"
    )
    parser.add_argument("--steps", type=int, default=21, help="steps at the others")
    parser.add_argument(
        "--learning-rates",
        nargs="+",
        type=float,
        default=[3e-4, 5e-5],
        help="steps are timed at the first, and the losses must agree at the last",
    )
    args = parser.parse_args()
    if min(args.curve_steps, args.steps) < 2:
        parser.error("the first step is not timed, so take at least two")

    series = find_series()
    installed = require_installed(series)
    files = patched_package(series, installed, series.patches)
    with ExitStack() as stack:
        view = stack.enter_context(patched_view(installed, files))
        pairs = [
            (
                Run(stack, environment(EXAMPLES), str(length), "--compile-mask"),
                Run(stack, environment(view, EXAMPLES), str(length)),
            )
            for length in args.lengths
        ]
        # Stock's mask takes longer to compile than its model, so others do that meanwhile.
        helpers = [
            Run(stack, environment(EXAMPLES), str(length), "--only-mask")
            for length in args.lengths
        ]
        (gpu,) = {run.ask("device") for pair in pairs for run in pair}
        for helper in helpers:
            helper.process.wait()
        print(f"{gpu}, torch {installed.version()}\n")
        print(
            "| Tokens | Steps | Stock, ms | Its mask | Patched, ms | Its mask | Stock ÷ patched |"
        )
        print("| --- " * 7 + "|")
        for length, pair in zip(args.lengths, pairs):
            steps = args.curve_steps if pair is pairs[-1] else args.steps
            print_times(length, *pair, steps, args.learning_rates[0])

        (stock, patched), steps = pairs[-1], args.curve_steps
        curves = [stock.losses, patched.losses]
        for index, rate in enumerate(args.learning_rates):
            if index:
                curves = [losses(run, steps, rate) for run in (stock, patched)]
            print(
                f"\nAt {args.lengths[-1]:,} tokens and a learning rate of {rate:g}:\n"
            )
            agree = compare_losses(
                curves[0], curves[1], losses(stock, steps, rate, NUDGE)
            )
    sys.exit(not agree)


if __name__ == "__main__":
    main()
