"""A script: compiles the workloads, says so, and times them again for each line of input."""

import json
import signal
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.benchmark import Timer


# Batch, heads, key heads, tokens and head dimension.
_SHAPES = {"cuda": (2, 32, 8, 8192, 128), "cpu": (1, 4, 2, 1024, 64)}
_REQUESTS = 32
# Stock's uncompiled create_block_mask takes about 10 bytes for each pair.
_MAX_EAGER_PAIRS = 2**27


def _mask_mod(name: str, batch: int, length: int, device: str) -> Callable[..., Any]:
    if name == "causal":
        return lambda b, h, i, j: i >= j
    if name == "window":
        window = max(1, min(1024, length // 8))
        return lambda b, h, i, j: (i >= j) & (i - j < window)
    if name == "documents":
        ids = (torch.rand(batch, length) < 1 / 1500).cumsum(1).to(device)
        return lambda b, h, i, j: (i >= j) & (ids[b, i] == ids[b, j])
    lengths = torch.randint(1, length + 1, (batch,)).to(device)
    return lambda b, h, i, j: j < lengths[b]


def _dtype(device: str) -> torch.dtype:
    if device == "cpu":
        return torch.float32
    # Inductor does not compile bfloat16 where the GPU only emulates it.
    has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bfloat16 else torch.float16


def _warm_step(
    name: str, shape: Sequence[int], trains: bool, device: str
) -> Callable[[], None]:
    batch, heads, kv_heads, length, dim = shape
    queries = 1 if name == "decode" else length
    torch.manual_seed(0)
    mask_mod = _mask_mod(name, batch, length, device)
    dtype = _dtype(device)
    q, k, v = (
        torch.randn(batch, *size, dim, dtype=dtype, device=device, requires_grad=trains)
        for size in ((heads, queries), (kv_heads, length), (kv_heads, length))
    )
    build = create_block_mask
    if batch * queries * length > _MAX_EAGER_PAIRS:
        build = torch.compile(build, dynamic=False)
    mask = build(mask_mod, batch, None, queries, length, device)
    attend = torch.compile(flex_attention, dynamic=False, fullgraph=True)

    def step() -> None:
        out = attend(q, k, v, block_mask=mask, enable_gqa=True)
        if trains:
            torch.autograd.grad(out, (q, k, v), q)

    step()
    if device == "cuda":
        torch.cuda.synchronize()  # An error on the device belongs to this workload.
    return step


@contextmanager
def _attempt(name: str, errors: dict[str, str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # One side may refuse what the other runs.
        errors[name] = f"{type(error).__name__}: {error}".splitlines()[0][:200]
    torch.cuda.empty_cache()  # The other workers share the GPU.


def _milliseconds(step: Callable[[], None]) -> list[float]:
    threads = torch.get_num_threads()
    timer = Timer("step()", globals={"step": step}, num_threads=threads)
    return [1000 * x for x in timer.blocked_autorange(min_run_time=0.3).times]


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # The command reports it, once.
    options = json.loads(sys.argv[1])
    device = "cuda" if torch.cuda.is_available() else "cpu"
    title = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    calls, steps, errors = {}, {}, dict[str, str]()
    for name in options["workloads"]:
        shape = list(options["shape"] or _SHAPES[device])
        if name == "decode" and not options["shape"]:
            shape[0] = _REQUESTS
        # Stock has no backward on the CPU.
        trains = name != "decode" and device == "cuda"
        passes = "forward and backward" if trains else "forward"
        calls[name] = "{} x {}/{} x {} x {}, {}".format(*shape, passes)
        with _attempt(name, errors):
            steps[name] = _warm_step(name, shape, trains, device)
    print("{}", flush=True)
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for _ in sys.stdin:
        for name, step in steps.items():
            with _attempt(name, errors):
                samples[name] += _milliseconds(step)
        times = {k: statistics.median(x) for k, x in samples.items() if x} | errors
        print(json.dumps({"device": title, "calls": calls, "times": times}), flush=True)


if __name__ == "__main__":
    main()
