"""A script: compiles the workloads, says so, waits for a line, and times them."""

import json
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.benchmark import Timer


# Batch, heads, key heads, tokens and head dimension.
_SHAPES = {"cuda": (2, 32, 8, 8192, 128), "cpu": (1, 4, 2, 1024, 64)}
_REQUESTS = 32


def _mask_mod(name: str, batch: int, length: int, device: str) -> Callable[..., Any]:
    if name == "causal":
        return lambda b, h, i, j: i >= j
    if name == "window":
        return lambda b, h, i, j: (i >= j) & (i - j < 1024)
    if name == "documents":
        ids = (torch.rand(batch, length) < 1 / 1500).cumsum(1).to(device)
        return lambda b, h, i, j: (i >= j) & (ids[b, i] == ids[b, j])
    lengths = torch.randint(1, length + 1, (batch,)).to(device)
    return lambda b, h, i, j: j < lengths[b]


def _prepare(
    name: str, shape: list[int] | None, device: str
) -> tuple[str, Callable[[], Any]]:
    batch, heads, kv_heads, length, dim = shape or _SHAPES[device]
    batch = _REQUESTS if name == "decode" and not shape else batch
    # Stock has no backward on the CPU.
    queries, trains = (1, False) if name == "decode" else (length, device == "cuda")
    torch.manual_seed(0)
    mask_mod = _mask_mod(name, batch, length, device)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    q, k, v = (
        torch.randn(batch, *size, dim, dtype=dtype, device=device, requires_grad=trains)
        for size in ((heads, queries), (kv_heads, length), (kv_heads, length))
    )
    masks: list[Any] = []
    attend = torch.compile(flex_attention, dynamic=False)

    def step() -> None:
        if not masks:  # So that running out of memory here counts as the call's error.
            masks.append(
                create_block_mask(mask_mod, batch, None, queries, length, device)
            )
        out = attend(q, k, v, block_mask=masks[0], enable_gqa=True)
        if trains:
            torch.autograd.grad(out, (q, k, v), q)

    passes = "forward and backward" if trains else "forward"
    return f"{batch} x {heads}/{kv_heads} x {length} x {dim}, {passes}", step


def main() -> None:
    options = json.loads(sys.argv[1])
    device = "cuda" if torch.cuda.is_available() else "cpu"
    calls, steps, times = {}, {}, dict[str, Any]()
    for name in options["workloads"]:
        calls[name], step = _prepare(name, options["shape"], device)
        try:
            step()
            steps[name] = step
        except Exception as error:  # One side may refuse what the other runs.
            times[name] = f"{type(error).__name__}: {error}".splitlines()[0][:200]
    print("{}", flush=True)
    input()
    for name, step in steps.items():
        threads = torch.get_num_threads()
        timer = Timer("step()", globals={"step": step}, num_threads=threads)
        times[name] = 1000 * timer.blocked_autorange(min_run_time=1).median
    title = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(json.dumps({"device": title, "calls": calls, "times": times}), flush=True)


if __name__ == "__main__":
    main()
