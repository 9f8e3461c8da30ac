"""Times transformers' models, unedited, on stock and patched torch and with SDPA.

Run it with stock torch installed. Each model has a few layers of its real shapes, with random
weights. A training step takes packed documents, and includes building their mask. The time in
attention is what a step loses if attention and the mask are left out.
"""

import argparse
import json
import math
import subprocess
import sys
from pathlib import Path
from typing import Any

from models_configs import MODELS

from flexfork.patching import patched_package
from flexfork.series_file import find_series
from flexfork.upstream import require_installed
from flexfork.view import environment, patched_view


# Relative errors, in bfloat16.
TOLERANCES = {"loss": 0.01, "logits": 0.1, "gradients": 0.1}
TIMED = ("stock", "patched", "sdpa")


def run_worker(views: list[Path], **options: Any) -> dict[str, Any]:
    """Empty if this side cannot run the model."""
    script = Path(__file__).with_name("models_worker.py")
    process = subprocess.run(
        [sys.executable, script, json.dumps(options)],
        env=environment(*views),
        stdout=subprocess.PIPE,
        text=True,
    )
    lines = [line for line in process.stdout.splitlines() if line.startswith("{")]
    return {k: v for line in lines for k, v in json.loads(line).items()}


def error(key: str, side: dict[str, Any], patched: dict[str, Any]) -> float:
    """Infinite if either side lacks the values, or has one that is not finite."""
    if key not in side or key not in patched:
        return math.inf
    relative = math.dist(side[key], patched[key]) / math.hypot(*side[key])
    return relative if math.isfinite(relative) else math.inf


def check(length: int, sides: dict[str, dict[str, Any]]) -> tuple[bool, str]:
    """Patched torch must agree with each peer that ran, and differ from no attention."""
    patched = sides["patched"]
    peers = [sides[x] for x in ("stock", "sdpa") if f"step {length}" in sides[x]]
    errors = {
        key: max(
            (error(f"{key} {length}", x, patched) for x in peers), default=math.inf
        )
        for key in TOLERANCES
    }
    control = error(f"gradients {length}", sides["none"], patched)
    agrees = all(errors[key] < bound for key, bound in TOLERANCES.items())
    note = ", ".join(f"{key} {value:.1e}" for key, value in errors.items())
    note = f"errors: {note} ({control:.1e} without attention)"
    return agrees and TOLERANCES["gradients"] < control < math.inf, note


def report(name: str, lengths: list[int], sides: dict[str, dict[str, Any]]) -> bool:
    """Prints a model's rows, and returns whether patched torch ran and is right."""

    def figures(key: str) -> list[float]:
        return [sides[side].get(key, math.nan) for side in TIMED]

    def row(task: str, values: list[float], note: str) -> None:
        cells = ["-" if math.isnan(x) else f"{x:.1f}" for x in values]
        print(f"| {name} | {task} | {' | '.join(cells)} | {note} |", flush=True)

    agrees = "generate" in sides["patched"]
    for length in lengths:
        stock, patched, _ = steps = figures(f"step {length}")
        rest = sides["none"].get(f"step {length}", math.nan)
        right, errors = check(length, sides)
        agrees &= right
        share = (patched - rest) / (stock - rest)
        note = f"{share:.2f} of stock's time in attention; {errors}"
        row(f"{length} tokens", steps, note)
    graphs = " / ".join(f"{x:.0f}" for x in figures("graphs"))
    row("first generate", figures("first generate"), f"{graphs} graphs")
    row("generate", figures("generate"), "")
    return agrees


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--lengths", nargs="+", type=int, default=[8192, 32768])
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--prompt", type=int, default=1024, help="tokens, to generate")
    parser.add_argument(
        "--narrow", action="store_true", help="shrink all but the heads, for a CPU"
    )
    options = vars(parser.parse_args())
    series = find_series()
    installed = require_installed(series)
    print(
        "| Model | Task | Stock, ms | Patched, ms | SDPA, ms | |\n" + "| --- " * 6 + "|"
    )
    agrees = True
    files = patched_package(series, installed, series.patches)
    with patched_view(installed, files) as view:
        for name in options.pop("models"):
            sides = {
                side: run_worker(views, model=name, attention=attention, **options)
                for side, views, attention in (
                    ("stock", [], "flex_attention"),
                    ("patched", [view], "flex_attention"),
                    ("sdpa", [], "sdpa"),
                    ("none", [view], "none"),
                )
            }
            agrees &= report(name, options["lengths"], sides)
    if not agrees:
        sys.exit("Patched torch failed, or no other side confirms its results.")


if __name__ == "__main__":
    main()
