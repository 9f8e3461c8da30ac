"""Times regional_inductor's partitioning of a traced step, and counts its compiles.

Run it with stock torch: the patched torch is a view of it. It needs no GPU. Times are CPU
seconds. Stock torch takes minutes at 128 layers.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from flexfork.patching import patched_package
from flexfork.series_file import find_series
from flexfork.upstream import require_installed
from flexfork.view import environment, patched_view


def measure(env: dict[str, str], *arguments: object) -> list[float]:
    worker = Path(__file__).with_name("traced_step_worker.py")
    done = subprocess.run(
        [sys.executable, worker, *map(str, arguments)],
        env=env,
        stdout=subprocess.PIPE,
        text=True,
    )
    if done.returncode:
        sys.exit("A worker failed; see above.")
    return [float(word) for word in done.stdout.split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", type=int, default=[16, 32, 128])
    parser.add_argument(
        "--compiled-layers", type=int, default=61, help="layers to count compiles in"
    )
    parser.add_argument(
        "--rounds", type=int, default=5, help="patched timings to take the best of"
    )
    parser.add_argument("--no-stock", action="store_true", help="skip stock torch")
    args = parser.parse_args()

    series = find_series()
    installed = require_installed(series)
    files = patched_package(series, installed, series.patches)
    with patched_view(installed, files) as view:
        patched = environment(view)
        print(f"torch {installed.version()}\n")
        print("| Layers | Stock | Patched | Stock ÷ patched | Patched ÷ first row |")
        print("| --- | --- | --- | --- | --- |")
        times = []
        for layers in args.layers:
            times += measure(patched, "partition", layers, f"--rounds={args.rounds}")
            cells = [
                str(layers),
                "-",
                f"{times[-1]:.3f}",
                "-",
                f"{times[-1] / times[0]:.1f}",
            ]
            if not args.no_stock:
                (stock,) = measure(environment(), "partition", layers)
                cells[1], cells[3] = f"{stock:.2f}", f"{stock / times[-1]:.0f}"
            print("|", " | ".join(cells), "|", flush=True)
        forward, backward = measure(patched, "compiles", args.compiled_layers)
        print(
            f"\n{args.compiled_layers} identical layers compile attention "
            f"{forward:.0f} time(s) forward and {backward:.0f} time(s) backward."
        )


if __name__ == "__main__":
    main()
