"""Trains the example with every feature, every pair and some stacks, on stock and patched torch.

Run it with stock torch: the patched torch is a view of it. Each cell takes three steps on real
ranks, with a new mask each step, and its loss and gradients are compared with those of the
unsharded eager model. It fails unless every patched cell is right.
"""

import argparse
import json
import random
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from composability_cells import (
    add_run_options,
    CELLS,
    FEATURES,
    PAIRED,
    PAIRS,
    parse_cell,
    ranks_of,
    Result,
    STACKS,
)

from flexfork.patching import patched_package
from flexfork.series_file import find_series
from flexfork.upstream import require_installed
from flexfork.view import environment, patched_view


ROOT = Path(__file__).resolve().parents[1]
START, END = "<!-- composability table -->", "<!-- end of the composability table -->"
SIGNS = {"right": "✓", "wrong": "**wrong**", "error": "error", "not offered": "–"}


def run_worker(first_on_path: list[Path], arguments: list[str]) -> dict[str, Result]:
    script = Path(__file__).with_name("composability_worker.py")
    process = subprocess.run(
        [sys.executable, script, *arguments],
        env=environment(*first_on_path, ROOT / "examples", ROOT),
        stdout=subprocess.PIPE,
        text=True,
    )
    if process.returncode:
        sys.exit("The cells could not be run; see above.")
    # NCCL, too, prints to this stream.
    lines = [line for line in process.stdout.splitlines() if line.startswith('["')]
    return {result.cell: result for result in (Result(*json.loads(x)) for x in lines)}


def table(
    stock: Mapping[str, Result], patched: Mapping[str, Result], title: str
) -> str:
    def signs(cell: str) -> str:
        if cell not in CELLS:
            return ""
        return f"{SIGNS[stock[cell].verdict]} / {SIGNS[patched[cell].verdict]}"

    def row(*fields: str) -> str:
        return f"| {' | '.join(fields)} |"

    lines = [
        f"Stock / patched {title}. ✓ is right, and – is not offered. The diagonal has each feature alone.",
        "",
        row("", *map(FEATURES.__getitem__, PAIRED)),
        row(*["---"] * (len(PAIRED) + 1)),
    ]
    for second in PAIRED:
        cells = [first if first == second else f"{first}+{second}" for first in PAIRED]
        lines.append(row(FEATURES[second], *map(signs, cells)))
    lines += ["", row("Stack", "Ranks", "Stock / patched"), row(*["---"] * 3)]
    for stack in STACKS:
        names = ", ".join(FEATURES[feature] for feature in stack.split("+"))
        lines.append(row(names, str(ranks_of(stack)), signs(stack)))
    return "\n".join(lines)


def with_table(page: str, content: str) -> str:
    before, _, rest = page.partition(START)
    _, end, after = rest.partition(END)
    if not end:
        sys.exit(f"Mark the table's place with the lines {START} and {END}.")
    return f"{before}{START}\n{content}\n{END}{after}"


def sample(count: int, seed: int) -> list[str]:
    return random.Random(seed).sample(PAIRS, min(count, len(PAIRS)))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--cells", nargs="+", type=parse_cell, help=f"some of {'+'.join(FEATURES)}"
    )
    choice.add_argument("--sample", type=int, metavar="N", help="run N random pairs")
    choice.add_argument(
        "--write", type=Path, metavar="PAGE", help="put the whole table into this page"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the sample")
    parser.add_argument(
        "--no-stock", action="store_true", help="run patched torch only"
    )
    add_run_options(parser)
    args = parser.parse_args()
    if args.write and args.no_stock:
        parser.error("the table has stock torch too, so leave out --no-stock")
    if args.sample is not None and args.sample < 1:
        parser.error("a sample needs at least one pair")
    if args.write and not args.write.is_file():
        parser.error(f"there is no page {args.write}")
    return args


def main() -> None:
    args = parse_arguments()
    if args.write:
        with_table(
            args.write.read_text("utf-8"), ""
        )  # Fails now rather than at the end.
    cells = sample(args.sample, args.seed) if args.sample else args.cells or CELLS
    options = [
        f"--{name}={getattr(args, name)}" for name in ("device", "backend", "timeout")
    ]

    series = find_series()
    installed = require_installed(series)
    files = patched_package(series, installed, series.patches)
    with patched_view(installed, files) as view:
        results = {"patched": run_worker([view], [*cells, *options])}
    if not args.no_stock:
        results["stock"] = run_worker([], [*cells, *options, "--stock"])

    for side, of_side in results.items():
        for cell in cells:
            print(f"{side:8}{cell:40} {of_side[cell].verdict:12}{of_side[cell].detail}")
    if cells is CELLS and not args.no_stock:
        ranks = "gloo" if args.device == "cpu" else "NCCL"
        title = f"torch {installed.base()}, on {ranks} ranks, compiled with `{args.backend}`"
        content = table(results["stock"], results["patched"], title)
        print(f"\n{content}")
        if args.write:
            page = with_table(args.write.read_text("utf-8"), content)
            args.write.write_text(page, "utf-8")
    sys.exit(any(result.verdict != "right" for result in results["patched"].values()))


if __name__ == "__main__":
    main()
