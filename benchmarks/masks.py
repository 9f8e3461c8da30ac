"""Times create_block_mask on common masks, beside evaluating every pair as stock torch does.

Times are medians in milliseconds, and each mask is checked against stock's wherever that runs.
The ratio is of stock's compiled builder to the slower of our compiled routes, or else to eager.
Memory is the result's, plus what the call holds beside it.
"""

import argparse
import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import (
    _dense_to_ordered,
    and_masks,
    BlockMask,
    create_block_mask,
    create_mask,
    or_masks,
)


MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
MIB = 2**20
# Past this length, tuning stock's compiled kernels takes minutes.
TUNED_UP_TO = 131072
COMPILED_ROUTES = ("compile", "_compile=True")


def make_masks(length: int, device: str) -> dict[str, MaskMod]:
    # Documents have log-normal lengths, with a median of 2,000 tokens.
    normal = torch.randn(length // 256 + 8, generator=torch.Generator().manual_seed(0))
    sizes = torch.exp(7.6 + normal).long().clamp(min=16)
    offsets = sizes.cumsum(0).to(device)
    positions = torch.arange(length, device=device)
    ids = torch.searchsorted(offsets, positions, right=True).int()[None]
    unsorted = ids * 7919 % 10007
    padded = ids.where(positions < length * 0.9, -1)
    prefix = torch.tensor([length // 5], device=device)
    width, half = math.isqrt(length), length // 2

    def causal(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return q >= kv

    def window(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return (q >= kv) & (q - kv < 1024)

    def document(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return (q >= kv) & (ids[b, q] == ids[b, kv])

    def by_offsets(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        first, second = (torch.searchsorted(offsets, x, right=True) for x in (q, kv))
        return (q >= kv) & (first == second)

    def with_padding(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return (q >= kv) & (padded[b, q] == padded[b, kv]) & (padded[b, kv] >= 0)

    def neighbourhood(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        rows, columns = q // width - kv // width, q % width - kv % width
        return (rows.abs() <= 6) & (columns.abs() <= 6)

    def block_diffusion(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        q_clean, kv_clean = q >= half, kv >= half
        q_block, kv_block = q % half // 16, kv % half // 16
        own = (q_block == kv_block) & (q_clean == kv_clean)
        noisy_to_clean = (q_block > kv_block) & kv_clean & ~q_clean
        return own | noisy_to_clean | (q_block >= kv_block) & kv_clean & q_clean

    return {
        "causal": causal,
        "sliding-window": window,
        "prefix-lm": or_masks(causal, lambda b, h, q, kv: kv < prefix[b]),
        "document": document,
        "document-offsets": by_offsets,
        "document-unsorted": lambda b, h, q, kv: unsorted[b, q] == unsorted[b, kv],
        "document-padded": with_padding,
        "chunked": lambda b, h, q, kv: (q >= kv) & (q // 2000 == kv // 2000),
        "dilated": lambda b, h, q, kv: ((q - kv).abs() < 2048) & ((q - kv) % 4 == 0),
        "sink-tokens": lambda b, h, q, kv: (q >= kv) & ((kv < 4) | (q - kv < 1024)),
        "neighbourhood": neighbourhood,
        "block-diffusion": block_diffusion,
        "document-window": and_masks(document, window),
        # No interval rule applies, so every block is sampled and half are evaluated.
        "no-rule": lambda b, h, q, kv: (q ^ kv) >= half,
    }


def stock(mask_mod: MaskMod, length: int, device: str) -> BlockMask:
    """The operators of stock torch's create_block_mask."""
    dense = create_mask(mask_mod, 1, 1, length, length, device)
    dense = torch.nn.functional.pad(dense, (0, -length % 128) * 2)
    blocks = dense.size(-1) // 128
    pairs = dense.view(1, 1, blocks, 128, blocks, 128).transpose(3, 4).sum((-2, -1))
    partial, full = (pairs > 0) & (pairs < 128**2), pairs == 128**2
    lists = *_dense_to_ordered(partial.char()), *_dense_to_ordered(full.char())
    return BlockMask.from_kv_blocks(*lists, 128, mask_mod, (length, length))


def tables(mask: BlockMask) -> list[Tensor]:
    return [x for x in mask.as_tuple() if isinstance(x, Tensor)]


def seconds(build: Callable[[], BlockMask], device: str) -> float:
    # The CPU is timed on one thread, by the time that it spends on this process.
    clock = time.process_time if device == "cpu" else time.perf_counter
    start = clock()
    build()
    if device != "cpu":
        torch.cuda.synchronize()
    return clock() - start


def milliseconds(
    builds: dict[str, Callable[[], BlockMask]], device: str, budget: float
) -> dict[str, float]:
    """Takes turns, so that a drift in the machine's speed touches all alike."""
    times: dict[str, list[float]] = {name: [] for name in builds}
    while running := [name for name in builds if sum(times[name]) < budget]:
        for name in running:
            times[name].append(seconds(builds[name], device))
    return {name: 1e3 * statistics.median(each) for name, each in times.items()}


def peak_mib(build: Callable[[], BlockMask], device: str) -> float:
    """The most memory held during a call, the result included."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        build()
        return (torch.cuda.max_memory_allocated() - before) / MIB
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        build()
    events = [
        e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"
    ]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events)) / MIB


def measure(mask_mod: MaskMod, length: int, args: argparse.Namespace) -> dict[str, str]:
    """The cells of a row, by their columns."""
    device = args.device
    torch.compiler.reset()
    arguments = mask_mod, 1, 1, length, length, device, 128
    eager = functools.partial(create_block_mask, *arguments)
    builds: dict[str, Callable[[], BlockMask]] = {"eager": eager}
    compact = functools.partial(eager, compact=True)
    cells = {"first call": f"{seconds(eager, device) * 1e3:.1f}"}
    if length <= args.stock_up_to:
        builds["stock"] = functools.partial(stock, mask_mod, length, device)
    if args.through_compile:
        builds["compile"] = functools.partial(
            torch.compile(create_block_mask), *arguments
        )
        builds["_compile=True"] = functools.partial(eager, _compile=True)
    if args.compiled:
        options: Any = {"triton.autotune_pointwise": length <= TUNED_UP_TO}
        compiled = torch.compile(stock, dynamic=False, options=options)
        builds["stock compiled"] = functools.partial(compiled, mask_mod, length, device)
    for name in list(builds)[1:]:
        if not all(map(torch.equal, tables(eager()), tables(builds[name]()))):
            raise AssertionError(f"the eager mask differs from the one of {name}")

    ms = milliseconds(builds | {"compact": compact}, device, args.seconds)
    cells |= {name: f"{each:.2f}" for name, each in ms.items()}
    if args.compiled:
        ours = max(ms.get(name, 0) for name in COMPILED_ROUTES) or ms["eager"]
        cells["ratio"] = f"{ms['stock compiled'] / ours:.2f}"
    for name, build in (("MiB", eager), ("compact MiB", compact)):
        result = sum(x.nbytes for x in tables(build())) / MIB
        cells[name] = f"{result:.1f}+{peak_mib(build, device) - result:.1f}"
    return cells


def main() -> None:
    names = list(make_masks(128, "cpu"))
    parser = argparse.ArgumentParser(description=__doc__)
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=("cpu", "cuda"), default=default_device)
    parser.add_argument(
        "--masks",
        nargs="+",
        choices=names,
        default=names[:-1],
        metavar="MASK",
        help=f"any of {', '.join(names)} (default: all but the last)",
    )
    parser.add_argument("--lengths", nargs="+", type=int, default=[1024, 8192, 131072])
    parser.add_argument(
        "--stock-up-to",
        type=int,
        default=8192,
        metavar="LENGTH",
        help="stock takes 10 to 26 bytes for each pair (default: %(default)s)",
    )
    parser.add_argument(
        "--through-compile",
        action="store_true",
        help="also call ours through torch.compile, and with _compile=True",
    )
    parser.add_argument(
        "--compiled",
        action="store_true",
        help="also time stock under torch.compile, which compiles for each row",
    )
    parser.add_argument(
        "--seconds",
        type=float,
        default=0.1,
        help="time spent on each figure (default: %(default)s)",
    )
    args = parser.parse_args()

    if args.device == "cpu":
        torch.set_num_threads(1)
    print(
        torch.__version__,
        "CPU" if args.device == "cpu" else torch.cuda.get_device_name(),
    )
    columns = ["first call", "eager", "compact", "stock"]
    columns += COMPILED_ROUTES * args.through_compile
    columns += ["stock compiled", "ratio"] * args.compiled + ["MiB", "compact MiB"]

    def show(mask: str, tokens: object, cells: list[str]) -> None:
        print(f"{mask:17} {tokens:>8}", *(f"{x:>14}" for x in cells), flush=True)

    show("mask", "tokens", columns)
    for length in args.lengths:
        masks = make_masks(length, args.device)
        for name in args.masks:
            cells = measure(masks[name], length, args)
            show(name, length, [cells.get(x, "-") for x in columns])


if __name__ == "__main__":
    main()
