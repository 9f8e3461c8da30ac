"""How attention shares a GPU with a collective. Run it with `flexfork run`, on an H100 or H200.

The collective's stand-in is a kernel of 16 blocks of 512 threads on a stream of high priority,
which keeps its multiprocessors for a given time.
"""

import statistics
from collections.abc import Callable
from functools import partial

import triton
import triton.language as tl

import torch
import torch._functorch.config
from torch.nn.attention.flex_attention import create_block_mask, flex_attention


BLOCKS = 16
# Long enough for the host to queue everything behind it.
HEAD_START_MS = 4.0


@triton.jit(do_not_specialize=["nanoseconds"])
def _stay(turns: tl.tensor, nanoseconds: tl.tensor) -> None:
    end = tl.extra.cuda.globaltimer() + nanoseconds
    count = 0
    while tl.extra.cuda.globaltimer() < end:
        count += 1
    tl.store(turns + tl.program_id(0), count)


def occupy(blocks: int, milliseconds: float) -> None:
    turns = torch.empty(blocks, dtype=torch.int32, device="cuda")
    _stay[(blocks,)](turns, int(milliseconds * 1e6), num_warps=16)


def now() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def directions(heads: int, length: int) -> dict[str, Callable]:
    size = 1, heads, length, 128
    *qkv, cotangent = (
        torch.randn(size, device="cuda").bfloat16().requires_grad_() for _ in range(4)
    )
    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, length, length)
    attend = torch.compile(flex_attention, dynamic=False)
    forward = partial(attend, *qkv, None, mask, kernel_options={"BACKEND": "HOPPER"})
    backward = partial(
        torch.autograd.grad, forward(), qkv, cotangent.detach(), retain_graph=True
    )
    backward()
    return {"forward": forward, "backward": backward}


def duration(step: Callable, side: torch.cuda.Stream, held_ms: float = 0) -> float:
    torch.cuda.synchronize()
    if held_ms:
        with torch.cuda.stream(side):
            occupy(BLOCKS, HEAD_START_MS + held_ms)
    occupy(1, HEAD_START_MS)
    start, _, end = now(), step(), now()
    torch.cuda.synchronize()
    return start.elapsed_time(end)


def wait(step: Callable, side: torch.cuda.Stream, after_ms: float) -> float:
    """Until the collective's last block starts, if it is launched so far into the step."""
    torch.cuda.synchronize()
    occupy(1, HEAD_START_MS)
    # This timer takes its place before attention does.
    with torch.cuda.stream(side):
        occupy(1, HEAD_START_MS + after_ms)
        ready = now()
        occupy(BLOCKS, 0)
        started = now()
    step()
    torch.cuda.synchronize()
    return ready.elapsed_time(started)


def main() -> None:
    torch._functorch.config.donated_buffer = False  # for retain_graph
    side = torch.cuda.Stream(priority=-1)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    names = ["Heads", "Tokens", "Kernel", "Alone, ms", "Median wait, ms"]
    names += ["Longest wait, ms", f"Slowdown with {BLOCKS} multiprocessors held"]
    print("|", " | ".join(names), "|\n" + "| --- " * len(names) + "|")
    for heads, length in ((32, 8192), (32, 32768)):
        for name, step in directions(heads, length).items():
            alone = statistics.median(duration(step, side) for _ in range(7))
            held = statistics.median(duration(step, side, 2 * alone) for _ in range(7))
            waits = [wait(step, side, alone * n / 10) for n in range(1, 10)]
            figures = alone, statistics.median(waits), max(waits), held / alone
            cells = " | ".join(f"{x:.2f}" for x in figures)
            print(f"| {heads} | {length:,} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
