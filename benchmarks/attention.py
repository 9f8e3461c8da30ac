"""Times compiled FlexAttention, stock and patched, beside cuDNN and FlashAttention-2.

Run it with stock torch on a GPU: the patched torch is a view of it. Figures are useful TFLOP/s
of forward plus backward, in bf16. All cases compile side by side, then take turns on the GPU.
"""

import argparse
import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from attention_cases import MASKS, SHAPES, useful_flops

from flexfork.patching import patched_package
from flexfork.series_file import find_series
from flexfork.upstream import require_installed
from flexfork.view import environment, patched_view


class Worker:
    def __init__(self, stack: ExitStack, env: dict[str, str], *arguments: str) -> None:
        self.process = stack.enter_context(
            subprocess.Popen(
                [
                    sys.executable,
                    Path(__file__).with_name("attention_worker.py"),
                    *arguments,
                ],
                env=env | {"TORCHINDUCTOR_COMPILE_THREADS": "1"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
        )

    def reply(self) -> str:
        assert self.process.stdout is not None
        return self.process.stdout.readline().strip() or sys.exit(
            "A worker failed; see above."
        )

    def milliseconds(self, kernel: str, mask: str) -> float:
        print(kernel, mask, file=self.process.stdin, flush=True)
        return float(self.reply())


def print_row(
    name: str, mask: str, columns: list[tuple[Worker, str]], rounds: int
) -> None:
    times = [
        [w.milliseconds(kernel, mask) for w, kernel in columns] for _ in range(rounds)
    ]
    speeds = [
        useful_flops(SHAPES[name], mask) / statistics.median(t) / 1e9
        for t in zip(*times)
    ]
    cells = [f"{speed:.0f}".replace("nan", "-") for speed in speeds]
    print(
        "|",
        " | ".join([name, mask, *cells, f"{speeds[1] / speeds[0]:.2f}"]),
        "|",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument(
        "--rounds", type=int, default=3, help="timings to take the median of"
    )
    args = parser.parse_args()

    series = find_series()
    installed = require_installed(series)
    files = patched_package(series, installed, series.patches)
    with ExitStack() as stack:
        view = stack.enter_context(patched_view(installed, files))
        stock, patched = environment(), environment(view)
        workers = {
            name: (
                Worker(stack, stock, name, "flex"),
                Worker(stack, patched, name, "flex"),
                Worker(stack, stock, name, "cudnn", "flash"),
            )
            for name in args.shapes
        }
        (gpu,) = {worker.reply() for group in workers.values() for worker in group}
        print(f"{gpu}, torch {installed.version()}\n")
        print(
            "| Head dimension | Mask | Stock | Patched | cuDNN | FA2 | Patched ÷ stock |"
        )
        print("| --- | --- | --- | --- | --- | --- | --- |")
        for name, (old, new, peers) in workers.items():
            columns = [(old, "flex"), (new, "flex"), (peers, "cudnn"), (peers, "flash")]
            for mask in MASKS:
                print_row(name, mask, columns, args.rounds)


if __name__ == "__main__":
    main()
