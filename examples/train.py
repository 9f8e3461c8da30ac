"""Trains a DeepSeek-style language model on text files.

Start it with python on one device, or with torchrun on several. The ranks that --pp,
--fsdp, --cp and --tp leave over replicate the model. On one GPU it needs no patch, unless
it is traced. It prints the loss, tokens a second and rank 0's peak memory.
"""

import argparse
import gc
import os
import resource
import sys
import time
from dataclasses import fields
from pathlib import Path
from typing import Any

from data import Corpus, read_documents
from model import CONFIGS, Model
from trainer import Layout, Trainer

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    get_state_dict,
    set_state_dict,
    StateDictOptions,
)


WARMUP_STEPS = 20
# With an entry for each parameter, a checkpoint loads in any other layout.
FLAT = StateDictOptions(flatten_optimizer_state_dict=True)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, but is {text}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--text", type=Path, help="a folder of text files (default: Python's sources)")
    add("--device", choices=["cpu", "cuda"], help="default: cuda if there is one")
    add(
        "--size",
        choices=CONFIGS,
        help="gpu has head dimensions 192/128 and bf16 (default: tiny on cpu, gpu on cuda)",
    )
    add("--rows", type=positive, default=4, help="of a batch, over all ranks")
    add("--length", type=positive, help="of a row (default: 256 if tiny, else 8192)")
    add("--steps", type=positive, default=200)
    add("--learning-rate", type=float, help="default: 3e-3 if tiny, else 3e-4")
    add("--fsdp", type=positive, default=1, help="ranks that shard the parameters")
    add("--tp", type=positive, default=1, help="ranks that split the heads")
    add("--pp", type=positive, default=1, help="pipeline stages")
    add("--microbatches", type=positive, default=2, help="of a pipeline")
    add("--cp", type=positive, default=1, help="ranks that split each row")
    add("--cp-gpus", type=positive, default=1, help="of those, the ones in a machine")
    add("--ep", action="store_true", help="split the experts over replicas and --cp")
    add("--checkpointing", action="store_true", help="recompute layers in the backward")
    add(
        "--execution",
        choices=["eager", "compiled", "traced"],
        help="compiled runs torch.compile(fullgraph=True) on each layer; traced runs "
        "trace_step and its passes, and compiles only attention "
        "(default: eager on cpu, compiled on cuda)",
    )
    add("--backend", choices=["inductor", "aot_eager"], default="inductor")
    add(
        "--save",
        type=Path,
        help="a folder for distributed checkpoints; the run resumes from the newest "
        "whole one, in any layout",
    )
    add("--save-every", type=positive, default=100, metavar="STEPS")
    add("--log-every", type=positive, default=10, metavar="STEPS")
    args = parser.parse_args()
    args.device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    args.size = args.size or ("gpu" if args.device == "cuda" else "tiny")
    args.execution = args.execution or (
        "compiled" if args.device == "cuda" else "eager"
    )
    args.length = args.length or (256 if args.size == "tiny" else 8192)
    if args.learning_rate is None:
        args.learning_rate = 3e-3 if args.size == "tiny" else 3e-4
    return args


def join_ranks(device: str) -> None:
    backend = "nccl" if device == "cuda" else "gloo"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


def warmed_up(learning_rate: float, step: int) -> float:
    return learning_rate * min(1, step / WARMUP_STEPS)


def state_of(trainer: Trainer) -> dict[str, Any]:
    model, optimizer = get_state_dict(trainer.model, trainer.optimizer, options=FLAT)
    return {"model": model, "optimizer": optimizer}


def resume(trainer: Trainer, folder: Path) -> int:
    """Loads the newest checkpoint that was written to its end, and returns its step."""
    steps = [int(path.parent.name[5:]) for path in folder.glob("step-*/.metadata")]
    if not steps:
        return 0
    state = state_of(trainer)
    dcp.load(state, checkpoint_id=folder / f"step-{max(steps)}")
    set_state_dict(
        trainer.model,
        trainer.optimizer,
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
        options=FLAT,
    )
    return max(steps)


def peak_gibibytes(device: str) -> float:
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def train(args: argparse.Namespace) -> None:
    layout = Layout(**{f.name: getattr(args, f.name) for f in fields(Layout)})
    torch.manual_seed(0)
    with torch.device(args.device):
        model = Model(CONFIGS[args.size])
    try:
        corpus = Corpus(read_documents(args.text), args.length)
        trainer = Trainer(model, layout, args.rows, args.length)
    except ValueError as error:
        sys.exit(str(error))

    logged_step = resume(trainer, args.save) if args.save else 0
    if logged_step and dist.get_rank() == 0:
        print(f"resumed after step {logged_step}")
    logged_time = time.perf_counter()
    for step in range(logged_step + 1, args.steps + 1):
        rate = warmed_up(args.learning_rate, step)
        loss = trainer.step(*corpus.batch(step, args.rows), rate)
        is_due = step in (1, args.steps) or step % args.log_every == 0
        if is_due and dist.get_rank() == 0:
            loss, now = loss.item(), time.perf_counter()
            speed = (step - logged_step) * trainer.tokens_a_step / (now - logged_time)
            print(
                f"step {step}/{args.steps}  loss {loss:.4f}  {speed:,.0f} tokens/s  "
                f"{peak_gibibytes(args.device):.2f} GiB",
                flush=True,
            )
            logged_step, logged_time = step, now
        if args.save and (step == args.steps or step % args.save_every == 0):
            dcp.save(state_of(trainer), checkpoint_id=args.save / f"step-{step}")


if __name__ == "__main__":
    arguments = parse_arguments()
    join_ranks(arguments.device)
    try:
        train(arguments)
    except ImportError as error:
        sys.exit(f"{error}. Traced execution and --cp need patched torch.")
    finally:
        dist.destroy_process_group()
        # Garbage still holds the groups, and a gloo thread that outlives Python aborts.
        gc.collect()
