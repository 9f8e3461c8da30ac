"""Runs cells of the composability table on the torch that it finds, and prints a JSON line for each.

Needs the project's root and examples/ on PYTHONPATH.
"""

import argparse
import dataclasses
import faulthandler
import importlib.util
import inspect
import itertools
import json
import logging
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from composability_cells import add_run_options, parse_cell, ranks_of, Result
from data import Corpus, document_mask
from model import CONFIGS, Model
from torch_overlay.testing._internal.common_flex_attention import (
    dense_attention_with_lse,
)
from torch_overlay.testing._internal.common_ranks import run_on_ranks
from trainer import Layout, Trainer

import torch
import torch.distributed as dist
import torch.nn.attention.flex_attention as flex
import torch.nn.functional as F
from torch._C._distributed_c10d import _get_work_registry_size
from torch._inductor import config as inductor_config
from torch.distributed.tensor import DTensor, experimental
from torch.multiprocessing.spawn import ProcessException


ROWS, LENGTH, STEPS = 8, 300, 3
LEARNING_RATE = 1e-2
# With the default, Adam would turn the rounding error of a tiny gradient into a full step.
EPSILON = 1e-3
TOLERANCE = 1e-4  # Of the largest entry of each gradient, and of the loss.
HAS_SINKS = "sinks" in inspect.signature(flex.flex_attention).parameters


def new_model() -> Model:
    torch.manual_seed(0)
    return Model(dataclasses.replace(CONFIGS["tiny"], sinks=HAS_SINKS))


def reference_steps() -> list[dict[str, Any]]:
    """Of the unsharded eager model, with dense float64 attention for FlexAttention."""

    def attend(q: Any, k: Any, v: Any, block_mask: Any, sinks: Any = None) -> Any:
        out, lse = dense_attention_with_lse(q, k, v, block_mask)
        if sinks is not None:
            out = out * (lse - sinks[:, None]).sigmoid()[..., None]
        return out.float()

    # Sentences are short enough for each row to hold several.
    sentences = Path(__file__).parents[1].joinpath("LICENSE").read_bytes().split(b".")
    corpus, model, steps = Corpus(sentences, LENGTH), new_model(), []
    optimizer = torch.optim.AdamW(
        model.parameters(), LEARNING_RATE, (0.9, 0.95), EPSILON
    )
    for step in range(STEPS):
        tokens, labels = corpus.batch(step, ROWS)
        mask_mod = document_mask(tokens, create=lambda mask_mod, *_: mask_mod)
        with mock.patch("model.flex_attention", attend):
            logits = model(tokens, torch.arange(LENGTH)[None], mask_mod)
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        values = {name: param.grad for name, param in model.named_parameters()}
        steps.append(
            {"batch": (tokens, labels), "values": values | {"loss": loss.detach()}}
        )
    return steps


def layout_of(cell: str, backend: str) -> Layout:
    features = cell.split("+")
    pp, fsdp, cp, tp = (1 + (name in features) for name in ("pp", "fsdp", "cp", "tp"))
    execution = features[-1] if features[-1] in ("compiled", "traced") else "eager"
    checkpointing = "checkpointing" in features
    gpus = 1 + ("machines" in features)
    sizes = pp, fsdp, cp * gpus, tp
    return Layout(
        *sizes, "ep" in features, checkpointing, execution, backend, cp_gpus=gpus
    )


def errors_of_step(trainer: Trainer, step: dict[str, Any]) -> dict[str, float]:
    tokens, labels = step["batch"]
    values = {"loss": trainer.step(tokens, labels, LEARNING_RATE)}
    for name, param in trainer.model.named_parameters():
        values[re.sub(r"_orig_mod\.|_checkpoint_wrapped_module\.", "", name)] = (
            param.grad
        )
    errors = {}
    for name, value in values.items():
        actual = value.full_tensor() if isinstance(value, DTensor) else value
        expected = step["values"][name]
        error = (actual.cpu() - expected).abs().max() / expected.abs().max()
        errors[name] = error.nan_to_num(torch.inf).item()
    return errors


def check_cell(
    device: str, cell: str, backend: str, steps: list[Any]
) -> tuple[str, str]:
    torch.compiler.reset()
    trainer = Trainer(new_model().to(device), layout_of(cell, backend), ROWS, LENGTH)
    for group in trainer.optimizer.param_groups:
        group["eps"] = EPSILON
    own = [
        (error, name, number)
        for number, step in enumerate(steps, 1)
        for name, error in errors_of_step(trainer, step).items()
    ]
    if leaked := _get_work_registry_size():
        raise RuntimeError(f"nothing waited for {leaked} of the collectives")
    of_ranks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(of_ranks, own)
    errors = list(itertools.chain(*of_ranks))
    if missing := steps[0]["values"].keys() - {name for _, name, _ in errors}:
        return "wrong", f"no rank has {min(missing)}"
    error, name, number = max(errors)
    verdict = "right" if error <= TOLERANCE else "wrong"
    return verdict, f"{name} is off by {error:.1e} in step {number}"


def check_cells(device: str, cells: list[str], args: Any, folder: Path) -> None:
    """Runs on every rank, and appends each cell's result to a file."""
    warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
    logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)
    # Ranks that share a GPU would time their kernels between each other's turns.
    inductor_config.triton.autotune_pointwise = False
    steps = torch.load(folder / "reference")
    if args.stock and device == "cpu":
        mock.patch.object(flex, "_validate_device", lambda *_: None).start()
    for cell in cells:
        faulthandler.dump_traceback_later(args.timeout, exit=True)
        try:
            result = check_cell(device, cell, args.backend, steps)
        except Exception as error:
            record(folder, cell, "error", first_cause(error))
            raise
        record(folder, cell, *result)
        dist.barrier()
        if dist.get_rank() == 0:
            print(f"{cell}: {result[0]}", file=sys.stderr, flush=True)
    faulthandler.cancel_dump_traceback_later()


def first_cause(error: BaseException) -> str:
    """The compiler wraps an error in others that say little."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]


def record(folder: Path, *result: str) -> None:
    with open(folder / "results", "a") as file:
        file.write(json.dumps(result) + "\n")


def run_on_one_pool(cells: list[str], args: Any, folder: Path) -> list[Result]:
    """Runs cells of one size until the first failure, after which ranks may be stuck."""
    (folder / "results").write_text("")
    try:
        run_on_ranks(ranks_of(cells[0]), args.device, check_cells, cells, args, folder)
        failure = None
    except ProcessException as error:
        failure = error
    results: dict[str, Result] = {}
    for line in (folder / "results").read_text().splitlines():
        result = Result(*json.loads(line))
        results.setdefault(result.cell, result)  # Later errors follow from the first.
    if failure and all(result.verdict != "error" for result in results.values()):
        cell = cells[min(len(results), len(cells) - 1)]
        results[cell] = Result(cell, "error", "a rank crashed or ran out of time")
    if failure and not args.stock:
        print(failure, file=sys.stderr)
    return list(results.values())


def is_offered(cell: str) -> bool:
    available = {
        "cp": hasattr(experimental, "ContextParallelPlan"),
        "traced": importlib.util.find_spec("torch.fx.experimental.traced_step"),
    }
    return all(available.get(feature, True) for feature in cell.split("+"))


def run_cells(args: Any, folder: Path) -> Iterator[Result]:
    torch.save(reference_steps(), folder / "reference")
    yield from (Result(c, "not offered", "") for c in args.cells if not is_offered(c))
    offered = sorted(filter(is_offered, dict.fromkeys(args.cells)), key=ranks_of)
    for _, group in itertools.groupby(offered, ranks_of):
        cells = list(group)
        while cells:
            results = run_on_one_pool(cells, args, folder)
            del cells[: len(results)]
            yield from results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cells", nargs="+", type=parse_cell)
    add_run_options(parser)
    parser.add_argument(
        "--stock",
        action="store_true",
        help="lift the guard against FlexAttention's backward on the CPU, and expect errors",
    )
    args = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        for result in run_cells(args, Path(folder)):
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
