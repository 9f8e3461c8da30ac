"""One run of training.py. It compiles, then answers each line of its input with one of JSON."""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from data import Corpus, document_mask, read_documents
from model import CONFIGS, Model
from train import join_ranks, warmed_up
from trainer import Layout, Trainer

import torch
import torch.distributed as dist
from torch._inductor import config as inductor_config
from torch.nn.attention.flex_attention import create_block_mask


def timed(function: Callable[[], Any]) -> tuple[Any, float]:
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = function()
    torch.cuda.synchronize()
    return result, (time.perf_counter() - start) * 1e3


def compiled_builder() -> Callable[..., Any]:
    tuned = {"triton.autotune_pointwise": True}
    compiled = torch.compile(create_block_mask, options=tuned)
    return partial(document_mask, create=compiled)


class Worker:
    def __init__(self, length: int, compile_mask: bool) -> None:
        torch.manual_seed(0)
        with torch.device("cuda"):
            model = Model(CONFIGS["gpu"])
        self.trainer = Trainer(model, Layout(execution="compiled"), 1, length)
        self.corpus, self.step = Corpus(read_documents(), length), 0
        self.builders: dict[str, Callable[..., Any]] = {"eager": document_mask}
        if compile_mask:
            self.builders["compiled"] = compiled_builder()
        self.first_weights = [x.detach().clone() for x in model.parameters()]
        self.learning_rate = 0.0
        for step in (-2, -1):  # These compile.
            self.trainer.step(*self.corpus.batch(step, 1), learning_rate=0.0)
        torch.cuda.empty_cache()

    def device(self) -> str:
        return torch.cuda.get_device_name()

    def mask(self) -> tuple[str, float]:
        """Takes the fastest way to build masks from here on."""
        rows = [self.corpus.batch(step, 1)[0].cuda() for step in range(9)]
        times = {
            name: statistics.median(timed(partial(build, row))[1] for row in rows)
            for name, build in self.builders.items()
        }
        name = min(times, key=times.__getitem__)
        self.trainer.make_mask = self.builders[name]
        torch.cuda.empty_cache()
        return name, times[name]

    def restart(self, learning_rate: str, nudge: str) -> None:
        """Goes back to the first weights, each changed by about ``nudge`` of itself."""
        self.learning_rate, self.step = float(learning_rate), 0
        self.trainer.optimizer.state.clear()
        for param, first in zip(self.trainer.model.parameters(), self.first_weights):
            param.detach().copy_(first * (1 + float(nudge) * torch.randn_like(first)))

    def train(self, steps: str) -> list[tuple[float, float]]:
        return [timed(self._take_step) for _ in range(int(steps))]

    def _take_step(self) -> float:
        self.step += 1
        rate = warmed_up(self.learning_rate, self.step)
        return self.trainer.step(*self.corpus.batch(self.step, 1), rate).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("length", type=int)
    parser.add_argument(
        "--compile-mask",
        action="store_true",
        help="try a compiled create_block_mask too",
    )
    parser.add_argument(
        "--only-mask", action="store_true", help="compile that into the cache, and end"
    )
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU, and torch finds none.")
    # While other runs use the GPU, tuning a layer's elementwise kernels is slow and random.
    inductor_config.triton.autotune_pointwise = False
    if args.only_mask:
        compiled_builder()(torch.ones(1, args.length, dtype=torch.long).cuda())
        return
    join_ranks("cuda")
    worker, milliseconds = timed(partial(Worker, args.length, args.compile_mask))
    print(
        f"torch {torch.__version__} compiled for {args.length} tokens in {milliseconds / 1e3:.0f} s",
        file=sys.stderr,
    )
    for line in sys.stdin:
        request, *arguments = line.split()
        print(json.dumps(getattr(worker, request)(*arguments)), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
