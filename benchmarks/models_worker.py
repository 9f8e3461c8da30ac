"""One side of models.py. It prints each figure as a line of JSON."""

import json
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any

from models_configs import MODELS
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

import torch
from torch import Tensor


DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# A real vocabulary's logits would outweigh a few layers.
VOCABULARY = 1024
PROMPTS, NEW_TOKENS = 4, 16


def milliseconds(run: Callable[[], object]) -> float:
    def now() -> float:
        getattr(torch, DEVICE).synchronize()
        return 1000 * time.perf_counter()

    start = now()
    run()
    return now() - start


def make_model(options: dict[str, Any], attention: str) -> Any:
    kind, sizes = MODELS[options["model"]]
    if options["narrow"]:
        group = sizes["num_attention_heads"] // sizes["num_key_value_heads"]
        sizes = sizes | {"num_attention_heads": group, "num_key_value_heads": 1}
        sizes |= {"hidden_size": 64, "intermediate_size": 64}
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "eos_token_id": None}
    config = AutoConfig.for_model(
        kind, num_hidden_layers=options["layers"], **tokens, **sizes
    )
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(
            config, attn_implementation=attention, dtype=torch.bfloat16
        )


def time_step(model: Any, length: int) -> tuple[float, float]:
    """The best of three steps after a warm-up, and the loss."""
    torch.manual_seed(length)
    tokens = torch.randint(VOCABULARY, (1, length), device=DEVICE)
    sizes = torch.empty(length).log_normal_(7, 1).ceil().long()
    sizes = sizes[: int((sizes.cumsum(0) < length).sum()) + 1]
    # transformers finds the documents where the positions start again.
    positions = torch.cat([torch.arange(n) for n in sizes.tolist()])[None, :length]
    inputs = {"position_ids": positions.to(DEVICE), "labels": tokens}
    losses = []

    def step() -> None:
        model.zero_grad()
        losses.append(model(tokens, use_cache=False, **inputs).loss)
        losses[-1].backward()

    return min([milliseconds(step) for _ in range(4)][1:]), losses[0].item()


def no_attention(_: Any, q: Tensor, k: Tensor, v: Tensor, *a: Any, **kw: Any) -> Any:
    """It keeps the projections in the backward. transformers builds no mask for it."""
    return q.transpose(1, 2) + (k[:, :1] + v[:, :1]).transpose(1, 2), None


def say(figures: dict[str, float]) -> None:
    print(json.dumps(figures), flush=True)


def main() -> None:
    options = json.loads(sys.argv[1])
    AttentionInterface.register("none", no_attention)
    model = make_model(options, options["attention"]).eval()

    prompts = torch.randint(VOCABULARY, (PROMPTS, options["prompt"]), device=DEVICE)
    generate = lambda: model.generate(prompts, max_new_tokens=NEW_TOKENS)
    first = milliseconds(generate)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    say({"first generate": first, "graphs": graphs, "generate": milliseconds(generate)})

    model.train()
    for length in options["lengths"]:
        try:
            step, loss = time_step(model, length)
        except torch.OutOfMemoryError:
            traceback.print_exc(limit=0)
            continue
        say({f"step {length}": step, f"loss {length}": loss})
    model = make_model(options, "none")
    say({f"rest {n}": time_step(model, n)[0] for n in options["lengths"]})


if __name__ == "__main__":
    main()
