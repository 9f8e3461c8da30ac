"""Times models of transformers and torchtitan, unedited, on stock and patched torch and with SDPA.

Run it with stock torch installed. Each model has a few layers of its real shapes, with random
weights. A training step takes packed documents, and includes building their mask. The time in
attention is what a step loses if attention and the mask are left out. Rows compile side by side,
and each is timed when it is ready, with the others paused. Its sides take turns.
"""

import argparse
import importlib.util
import json
import math
import os
import signal
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

from models_configs import Figures, MODELS, Row, TORCHTITAN_MODELS
from models_pool import Pool, Worker

from flexfork.patching import patched_package
from flexfork.series_file import find_series
from flexfork.upstream import require_installed
from flexfork.view import environment, patched_view


# Relative errors, in bfloat16.
TOLERANCES = {"loss": 0.01, "logits": 0.1, "gradients": 0.1}
TIMED = ("stock", "patched", "sdpa")
WORKER_BYTES = 4 << 30


def error(key: str, side: Figures, patched: Figures) -> float:
    """Infinite if either side lacks the values, or has one that is not finite."""
    if key not in side or key not in patched:
        return math.inf
    relative = math.dist(side[key], patched[key]) / (math.hypot(*side[key]) or math.nan)
    return relative if math.isfinite(relative) else math.inf


def check(sides: dict[str, Figures]) -> tuple[bool, str]:
    """Patched torch must agree with each peer that ran, and differ from no attention."""
    patched = sides["patched"]
    peers = [sides[x] for x in ("stock", "sdpa") if "ms" in sides.get(x, {})]
    errors = {
        key: max((error(key, x, patched) for x in peers), default=math.inf)
        for key in TOLERANCES
    }
    control = error("gradients", sides["none"], patched)
    agrees = all(errors[key] < bound for key, bound in TOLERANCES.items())
    note = ", ".join(f"{key} {value:.1e}" for key, value in errors.items())
    note = f"errors: {note} ({control:.1e} without attention)"
    return agrees and TOLERANCES["gradients"] < control < math.inf, note


def report(row: Row, sides: dict[str, Figures]) -> bool:
    """Prints a row, and returns whether patched torch ran and is right."""

    def figures(key: str) -> list[float]:
        return [sides.get(side, {}).get(key, math.nan) for side in TIMED]

    def show(task: str, key: str, note: str) -> None:
        cells = ["-" if math.isnan(x) else f"{x:.1f}" for x in figures(key)]
        print(f"| {row.model} | {task} | {' | '.join(cells)} | {note} |")

    if row.length:
        stock, patched, _ = figures("ms")
        rest = sides["none"].get("ms", math.nan)
        agrees, errors = check(sides)
        share = (patched - rest) / (stock - rest)
        note = f"{share:.2f} of stock's time in attention ({rest:.1f} ms without)"
        show(f"{row.length} tokens", "ms", f"{note}; {errors}")
    else:
        agrees = "ms" in sides["patched"]
        graphs = " / ".join(f"{x:.0f}" for x in figures("graphs")).replace("nan", "-")
        note = "CPU time of a slim model, beside other compiles that share its cache"
        show("first generate", "first", f"{graphs} graphs; {note}")
        show("generate", "ms", "")
    for side, results in sides.items():
        if "error" in results:
            print(f"  {side} FAILED: {results['error']}")
        if late := results.get("late graphs"):
            print(f"  {side}: the real model compiled {late} more graphs, untimed")
        for line in results.get("profile", []):
            print(f"  {side}: {line}")
    sys.stdout.flush()
    return agrees


def default_jobs() -> int:
    """More than the cores, since a ready worker waits for the rest of its row."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(len(os.sched_getaffinity(0)) * 3 // 2, memory // WORKER_BYTES)


def parse_arguments() -> dict[str, Any]:
    parser = argparse.ArgumentParser(description=__doc__)
    models = [*TORCHTITAN_MODELS, *MODELS]
    parser.add_argument(
        "--models",
        nargs="+",
        choices=models,
        default=models if importlib.util.find_spec("torchtitan") else list(MODELS),
        help="they start in this order; default: all that are installed",
    )
    parser.add_argument("--lengths", nargs="*", type=int, default=[8192, 32768])
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument(
        "--prompt", type=int, default=1024, help="tokens, to generate; 0 leaves it out"
    )
    parser.add_argument(
        "--narrow", action="store_true", help="shrink all but the heads, for a CPU"
    )
    parser.add_argument(
        "--profile", action="store_true", help="split the first length by GPU kernel"
    )
    parser.add_argument(
        "--jobs", type=int, default=default_jobs(), help="live workers; a row has four"
    )
    for name, seconds in (("compile", 900), ("run", 120)):
        parser.add_argument(
            f"--{name}-timeout",
            type=float,
            default=seconds,
            help="seconds, for a reply",
        )
    return vars(parser.parse_args())


def main() -> None:
    options = parse_arguments()
    rows = [
        Row(model, length)
        for model in options["models"]
        for length in [*options["lengths"], None]
        if (length or options["prompt"])
        # torchtitan tunes its kernels for each length, which takes minutes.
        and (model in MODELS or [length] == options["lengths"][:1])
    ]
    # The workers are in process groups of their own, so only we can end them.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped before the last row."))
    series = find_series()
    installed = require_installed(series)
    print(
        "| Model | Task | Stock, ms | Patched, ms | SDPA, ms | |\n" + "| --- " * 6 + "|"
    )
    files = patched_package(series, installed, series.patches)
    with patched_view(installed, files) as view:

        def start(side: str, rows: list[Row]) -> Worker:
            script = str(Path(__file__).with_name("models_worker.py"))
            command = [sys.executable, script, json.dumps(options | {"side": side})]
            views = [view] if side in ("patched", "none") else []
            return Worker(command, environment(*views), rows)

        timeouts = options["compile_timeout"], options["run_timeout"]
        with closing(Pool(start, options["jobs"], *timeouts).run(rows)) as results:
            agreements = [report(row, sides) for row, sides in results]
    if not all(agreements):
        sys.exit("Patched torch failed, or no other side confirms its results.")


if __name__ == "__main__":
    main()
