"""One side of some rows of models.py. Requests and replies are lines of JSON.

It compiles with slim models, whose attention has the real shapes and strides, and replies once.
Then it checks the real model of each row that it is asked for, and times it a turn at a time.
"""

import gc
import importlib
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from models_configs import Figures, MODELS, Row, TURNS, VOCABULARY
from models_profile import describe

import torch
import torch._dynamo
from torch import Tensor


DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROMPTS, NEW_TOKENS = 4, 16
SAMPLES = 1024


def graphs() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def milliseconds(run: Callable[[], object]) -> list[float]:
    """The times of one turn's runs. The turns add up to a second or more."""

    def now() -> float:
        getattr(torch, DEVICE).synchronize()
        return 1000 * time.perf_counter()

    times: list[float] = []
    compiled = graphs()
    run()  # It takes back the memory that the last turn gave up.
    while sum(times) < 1000 / TURNS:
        start = now()
        run()
        times.append(now() - start)
    if graphs() != compiled:
        raise RuntimeError("It compiled while it was timed.")
    return times


def route_at_random(router: torch.nn.Module, args: Any) -> Any:
    """Or else a last bit would send a token to other experts on another side."""
    generator = torch.Generator(DEVICE).manual_seed(0)
    return torch.empty_like(args[0]).normal_(generator=generator), *args[1:]


def make_model(row: Row, options: dict[str, Any], slim: bool) -> Any:
    library = "transformers" if row.model in MODELS else "torchtitan"
    build = importlib.import_module(f"models_{library}").Model
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = build(row, options, slim)
    for name, module in model.module.named_modules():
        if name.endswith(".router"):
            module.register_forward_pre_hook(route_at_random)
    model.module.train(bool(row.length))
    return model


def sample(tensor: Tensor) -> list[float]:
    generator = torch.Generator().manual_seed(0)
    places = torch.randint(tensor.numel(), (SAMPLES,), generator=generator)
    return tensor.flatten()[places].tolist()


def packed_documents(length: int) -> tuple[Tensor, Tensor]:
    """Tokens and positions. Each document ends with token 0."""
    torch.manual_seed(length)
    sizes = torch.empty(length).log_normal_(7, 1).ceil().long()
    # A short row gets two documents too.
    sizes[0].clamp_(max=length // 2)
    sizes = sizes[: int((sizes.cumsum(0) < length).sum()) + 1]
    positions = torch.cat([torch.arange(n) for n in sizes.tolist()])[None, :length]
    tokens = torch.randint(1, VOCABULARY, (1, length))
    tokens[positions.roll(-1) == 0] = 0
    return tokens.to(DEVICE), positions.to(DEVICE)


def train(model: Any, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    model.module.zero_grad()
    loss, logits = model.forward(*batch)
    loss.backward()
    return loss, logits


def generate(model: Any, length: int) -> Callable[[], object]:
    # Token 0 would count as padding.
    prompts = torch.randint(1, VOCABULARY, (PROMPTS, length), device=DEVICE)
    return partial(model.module.generate, prompts, max_new_tokens=NEW_TOKENS)


def warm_up(row: Row, options: dict[str, Any]) -> Figures:
    model = make_model(row, options, slim=True)
    if row.length:
        train(model, packed_documents(row.length))
        return {}
    # The clock would count the time that this process is paused, or waits for a core.
    start = sum(os.times()[:4])
    generate(model, options["prompt"])()
    return {"first": 1000 * (sum(os.times()[:4]) - start), "graphs": graphs()}


def check_step(model: Any, batch: tuple[Tensor, Tensor]) -> Figures:
    loss, logits = train(model, batch)
    # With random weights the loss hardly depends on attention, but these do.
    weights = model.first_attention.parameters()
    return {
        "loss": [loss.item()],
        "logits": sample(logits),
        "gradients": [x for w in weights if w.dim() == 2 for x in sample(w.grad)],
    }


def profile_step(model: Any, batch: tuple[Tensor, Tensor]) -> Figures:
    step, masks = partial(train, model, batch), partial(model.build_masks, *batch)
    alone = statistics.median(milliseconds(masks))
    lines = [f"masks alone take {alone:.2f} ms by the clock", *describe(step, masks)]
    return {"profile": lines}


def measure(row: Row, options: dict[str, Any]) -> Iterator[Figures]:
    """Yields the figures so far: once the model has run, and then after each turn."""
    model, compiled = make_model(row, options, slim=False), graphs()
    figures: Figures = {}
    run: Callable[[], object]
    if row.length:
        batch = packed_documents(row.length)
        run, figures = partial(train, model, batch), check_step(model, batch)
    else:
        run = generate(model, options["prompt"])
        run()
    figures["late graphs"] = graphs() - compiled
    times: list[float] = []
    for _ in range(TURNS):
        model.module.zero_grad()  # The other sides need the memory.
        yield figures
        times += milliseconds(run)
        figures["ms"] = statistics.median(times)
    # Last, since a profiler can slow the launches that follow it.
    profile = options["profile"] and options["side"] in ("stock", "patched")
    if profile and [row.length] == options["lengths"][:1]:
        split = attempt(partial(profile_step, model, batch))
        figures["profile"] = split.get("profile") or [split["error"]]
    yield figures


def free_memory() -> None:
    gc.collect()
    # After a fault in a kernel this raises, and the worker ends.
    torch.cuda.empty_cache()


def attempt(work: Callable[[], Figures]) -> Figures:
    """Leaves the GPU's memory to the other workers, whatever happens."""
    try:
        figures = work()
    except Exception as error:  # each side refuses in its own way
        text = " ".join(f"{type(error).__name__}: {error}".split())
        lacked_memory = "out of memory" in text or "ALLOC_FAILED" in text
        figures = {"error": text[:400], "lacked memory": lacked_memory}
    free_memory()
    return figures


def prepare(row: Row, options: dict[str, Any]) -> Figures:
    """Other workers' warm-ups can fill the GPU for a while."""
    for _ in range(5):
        figures = attempt(partial(warm_up, row, options))
        if not figures.get("lacked memory"):
            break
        time.sleep(3)
    # Later collections skip what the imports and compiles left.
    gc.freeze()
    return figures


def main() -> None:
    options, rows = map(json.loads, sys.argv[1:])
    # Libraries print too.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # Past the limit, eager attention would be timed.
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    # A compile takes long, and needs none of the freed activations.
    torch._dynamo.callback.on_compile_start(lambda _: torch.cuda.empty_cache())
    prepared = [prepare(Row(*row), options) for row in rows]
    print(json.dumps(prepared), file=replies, flush=True)
    for line in sys.stdin:
        *row, turn = json.loads(line)
        if turn == 0:
            turns = measure(Row(*row), options)
        figures = attempt(turns.__next__)
        if turn == TURNS:
            del turns
            free_memory()
        print(json.dumps(figures), file=replies, flush=True)


if __name__ == "__main__":
    main()
