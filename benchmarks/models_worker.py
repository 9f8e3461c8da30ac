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
SAMPLES = 1024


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


def sample(tensor: Tensor) -> list[float]:
    generator = torch.Generator().manual_seed(0)
    places = torch.randint(tensor.numel(), (SAMPLES,), generator=generator)
    return tensor.flatten()[places].tolist()


def time_step(model: Any, length: int) -> dict[str, Any]:
    """The best of three steps after a warm-up, and what they computed."""
    # As in a job of one length, the kernels get static shapes.
    torch.compiler.reset()
    torch.manual_seed(length)
    tokens = torch.randint(VOCABULARY, (1, length), device=DEVICE)
    sizes = torch.empty(length).log_normal_(7, 1).ceil().long()
    sizes = sizes[: int((sizes.cumsum(0) < length).sum()) + 1]
    # transformers finds the documents where the positions start again.
    positions = torch.cat([torch.arange(n) for n in sizes.tolist()])[None, :length]
    inputs = {"position_ids": positions.to(DEVICE), "labels": tokens}

    def step() -> Any:
        model.zero_grad()
        output = model(tokens, use_cache=False, **inputs)
        output.loss.backward()
        return output

    output = step()
    # With random weights the loss hardly depends on attention, but these do.
    weights = model.model.layers[0].self_attn.parameters()
    return {
        "loss": [output.loss.item()],
        "logits": sample(output.logits),
        "gradients": [x for w in weights if w.dim() == 2 for x in sample(w.grad)],
        "step": min(milliseconds(step) for _ in range(3)),
    }


def no_attention(_: Any, q: Tensor, k: Tensor, v: Tensor, *a: Any, **kw: Any) -> Any:
    """It keeps the projections in the backward. transformers builds no mask for it."""
    return q.transpose(1, 2) + (k[:, :1] + v[:, :1]).transpose(1, 2), None


def say(figures: dict[str, Any]) -> None:
    print(json.dumps(figures), flush=True)


def time_generate(model: Any, length: int) -> dict[str, float]:
    # Token 0 would count as padding.
    prompts = torch.randint(1, VOCABULARY, (PROMPTS, length), device=DEVICE)
    generate = lambda: model.generate(prompts, max_new_tokens=NEW_TOKENS)
    first = milliseconds(generate)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    return {
        "first generate": first,
        "graphs": graphs,
        "generate": milliseconds(generate),
    }


def main() -> None:
    options = json.loads(sys.argv[1])
    AttentionInterface.register("none", no_attention)
    # Past the limit, eager attention would be timed.
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    model = make_model(options, options["attention"])
    if options["attention"] != "none":
        say(time_generate(model.eval(), options["prompt"]))
    for length in options["lengths"]:
        try:
            results = time_step(model.train(), length)
        except torch.OutOfMemoryError:
            traceback.print_exc(limit=0)
            continue
        say({f"{key} {length}": value for key, value in results.items()})


if __name__ == "__main__":
    main()
