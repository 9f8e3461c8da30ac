"""The cells of the composability table. A cell names its features, as in "tp+pp"."""

import argparse
import itertools
from typing import NamedTuple


FEATURES = {
    "fsdp": "FSDP",
    "tp": "Tensor",
    "pp": "Pipeline",
    "ep": "Expert",
    "cp": "Context",
    "machines": "Across machines",
    "checkpointing": "Checkpointing",
    "compiled": "Compiled",
    "traced": "Traced",
}
# "machines" gives context parallelism a second dimension, so it is only in stacks.
PAIRED = [feature for feature in FEATURES if feature != "machines"]
PARALLELISMS = ("fsdp", "tp", "pp", "ep", "cp", "machines")
STACKS = [
    "cp+machines+checkpointing+compiled",
    "fsdp+cp+machines+traced",
    "fsdp+tp+pp+checkpointing+compiled",
    "fsdp+tp+ep+cp+checkpointing+traced",
    "fsdp+tp+pp+ep+cp+checkpointing+compiled",
    "fsdp+tp+pp+ep+cp+checkpointing+traced",
]
# A step is either compiled or traced.
PAIRS = [
    "+".join(pair)
    for pair in itertools.combinations(PAIRED, 2)
    if pair != ("compiled", "traced")
]
CELLS = [*PAIRED, *PAIRS, *STACKS]


class Result(NamedTuple):
    cell: str
    verdict: str  # "right", "wrong", "error" or "not offered"
    detail: str


def add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--backend",
        choices=["aot_eager", "inductor"],
        default="aot_eager",
        help="of compiled cells; only with inductor do traced cells compile attention",
    )
    parser.add_argument(
        "--timeout", type=float, default=900, help="seconds that a cell may take"
    )


def parse_cell(text: str) -> str:
    """Puts the features in their usual order."""
    features = set(text.split("+"))
    if not features <= FEATURES.keys() or features >= {"compiled", "traced"}:
        raise argparse.ArgumentTypeError(
            f"{text!r} is no cell. Join some of {', '.join(FEATURES)} with '+', and "
            "take at most one of the last two."
        )
    if "machines" in features:
        features.add("cp")
    return "+".join(feature for feature in FEATURES if feature in features)


def ranks_of(cell: str) -> int:
    """Two for each parallelism. In a stack, the experts lie on the context's ranks."""
    features = set(cell.split("+"))
    shared = len(features) > 2 and features >= {"ep", "cp"}
    return 2 ** (len(features.intersection(PARALLELISMS)) - shared)
