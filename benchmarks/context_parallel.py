"""Counts the work and traffic of ContextParallelPlan, and times its planning and attention.

One process plays any rank of any number, with collectives that move no data. `count` reads the
plans' reports and times the planning. `attend` times each rank's attention in turn, with its
packing and unpacking but without the transfer, beside that of the whole sequence. `overlap` counts
how much of a transfer the attention on a rank's own keys could hide.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor.experimental import (
    ContextParallelPlan,
    create_packed_block_mask,
)
from torch.distributed.tensor.experimental._context_parallel._block_runs import (
    read_runs,
)
from torch.distributed.tensor.experimental._context_parallel._layout import Layout
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.testing._internal.distributed.fake_pg import FakeStore


# The mean of the logarithm of a document's length. Its deviation is 1.
MASKS = {"documents-7": 7.0, "documents-9": 9.0, "causal": None}
HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
MIB_A_TOKEN = 2 * KV_HEADS * HEAD_DIM * torch.bfloat16.itemsize / 2**20
# Assumed by `overlap`: a forward's speed, and links within and between machines.
TFLOPS, LINKS_GB_S = 500, (400, 50)


def make_mask(
    name: str, length: int, seed: int, device: str, compact: bool = True
) -> BlockMask:
    offsets = torch.tensor([0, length])
    if (mu := MASKS[name]) is not None:
        generator = torch.Generator().manual_seed(seed)
        sizes = torch.empty(length).log_normal_(mu, 1.0, generator=generator)
        ends = sizes.ceil().long().cumsum(0)
        offsets = torch.cat([offsets[:1], ends[ends < length], offsets[1:]])
    return create_packed_block_mask(offsets.to(device), compact=compact)


@contextmanager
def as_rank(rank: int, ranks: int, device: str) -> Iterator[DeviceMesh]:
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    try:
        yield init_device_mesh(device, (ranks,))
    finally:
        dist.destroy_process_group()


def milliseconds(run: Callable[[], object], device: str, repeats: int) -> float:
    """The median after a warm-up: wall time on a GPU, and this process's time on the CPU."""

    def now() -> float:
        if device == "cpu":
            return time.process_time()
        torch.cuda.synchronize()
        return time.perf_counter()

    run()
    times = []
    for _ in range(repeats):
        start = now()
        run()
        times.append(now() - start)
    return 1000 * statistics.median(times)


def count_plan(mask: BlockMask, mesh: DeviceMesh, balance: bool) -> list[float]:
    def plan() -> ContextParallelPlan:
        return ContextParallelPlan(mask, mesh, balance=balance)

    report = plan().report
    return [
        report.imbalance,
        statistics.mean(report.received) * MIB_A_TOKEN,
        max(report.received) * MIB_A_TOKEN,
        max(report.sent) * MIB_A_TOKEN,
        report.all_gather * MIB_A_TOKEN,
        milliseconds(plan, mesh.device_type, repeats=3),
    ]


def count(args: argparse.Namespace) -> None:
    length, ranks = args.length or 1 << 20, args.ranks or 64
    print(
        "| Mask | balance | Busiest / mean | MiB a rank | Most MiB | Most sent "
        "| All-gather / ours | Planning, ms | Slowest seed, ms |\n" + "| --- " * 9 + "|"
    )
    with as_rank(ranks - 1, ranks, args.device) as mesh:
        for name in args.masks:
            figures: dict[bool, list[list[float]]] = {False: [], True: []}
            for seed in range(1 if MASKS[name] is None else args.seeds):
                mask = make_mask(name, length, seed, args.device)
                for balance, rows in figures.items():
                    rows.append(count_plan(mask, mesh, balance))
                del mask
            for balance, rows in figures.items():
                work, mean, most, sent, everything, ms = map(
                    statistics.mean, zip(*rows)
                )
                saving = everything / mean if mean else float("inf")
                print(
                    f"| {name} | {balance} | {work:.3f} | {mean:.0f} | {most:.0f} | "
                    f"{sent:.0f} | {saving:.1f} | {ms:.0f} | "
                    f"{max(row[-1] for row in rows):.0f} |"
                )


def overlap(args: argparse.Namespace) -> None:
    length, ranks = args.length or 1 << 20, args.ranks or 64
    ms_a_block = 4 * 128**2 * HEAD_DIM * HEADS / (TFLOPS * 1e9)
    links = [f"Transfer at {x} GB/s, ms | Hidden, ms" for x in LINKS_GB_S]
    header = f"| Mask | On own keys | Attention, ms | {' | '.join(links)} |"
    print(header + "\n" + "| --- " * (header.count("|") - 1) + "|")
    for name in args.masks:
        rows = []
        for seed in range(1 if MASKS[name] is None else args.seeds):
            runs = read_runs(make_mask(name, length, seed, args.device))
            layout = Layout(runs, (length, length), (128, 128), ranks, balance=True)
            _, row, start, stop = map(torch.cat, zip(*runs))
            owners = layout.units.flatten().argsort() // layout.units.size(1)
            owned = torch.nn.functional.one_hot(owners).cumsum(0)
            owned = torch.nn.functional.pad(owned, (0, 0, 1, 0))
            blocks = owned[stop, owners[row]] - owned[start, owners[row]]
            own = torch.zeros_like(layout.work).index_add_(0, owners[row], blocks)
            # Both directions, for a backward of 2.5 times the forward's work.
            passes = torch.tensor([[1.0], [2.5]]) * ms_a_block
            whole, local = passes * layout.work, passes * own
            units = layout.needs.sum((1, 2)).maximum(layout.needs.sum((0, 2))).max()
            figures = [own.sum() / layout.work.sum(), whole.amax(1).sum()]
            for link in LINKS_GB_S:
                transfer = units * layout.unit * MIB_A_TOKEN * 2**20 / (link * 1e6)
                serial = (whole + transfer).amax(1)
                overlapped = (whole - local + local.maximum(transfer)).amax(1)
                figures += [2 * transfer, (serial - overlapped).sum()]
            rows.append(torch.stack(figures))
        share, *times = torch.stack(rows).mean(0).tolist()
        print(f"| {name} | {share:.0%} | {' | '.join(f'{x:.1f}' for x in times)} |")


@functools.cache
def noise(size: int, device: str) -> Tensor:
    return torch.randn(size, dtype=torch.bfloat16, device=device)


@contextmanager
def receiving_noise(device: str) -> Iterator[None]:
    """Collectives take no time. They give random numbers, since a GPU is faster on zeros."""

    def rows(x: Tensor, count: int) -> Tensor:
        size = count * x.size(1)
        return noise(1 << size.bit_length(), device)[:size].view(count, x.size(1))

    results = {
        "all_to_all_single": lambda x, sizes, *_: rows(x, sum(sizes)),
        "all_gather_into_tensor": lambda x, ranks, _: rows(x, len(x) * ranks),
        "reduce_scatter_tensor": lambda x, op, ranks, _: rows(x, len(x) // ranks),
    }
    with torch.library._scoped_library("_c10d_functional", "IMPL") as library:
        for name, result in results.items():
            library.impl(name, result, device.upper())
        yield


@functools.cache
def inputs(length: int, device: str) -> list[Tensor]:
    """Query, key, value and the output's gradient, laid out as projections leave them."""
    return [
        torch.randn(1, length, heads, HEAD_DIM, dtype=torch.bfloat16, device=device)
        .transpose(1, 2)
        .requires_grad_()
        for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)
    ]


def timed_step(
    attention: Callable[..., Tensor], mask: BlockMask, args: argparse.Namespace
) -> Callable[[], float]:
    """Starts a forward and backward. The result gives their milliseconds, once they end."""
    *qkv, grad = inputs(mask.seq_lengths[0], args.device)

    def step() -> None:
        options = {"BACKEND": args.kernels}
        out = attention(*qkv, block_mask=mask, enable_gqa=True, kernel_options=options)
        torch.autograd.grad(out, qkv, grad)

    if args.device == "cpu":
        before = time.process_time()
        step()
        elapsed = 1000 * (time.process_time() - before)
        return lambda: elapsed
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    step()
    end.record()
    return lambda: start.elapsed_time(end)


def attention_times(
    mask: BlockMask, ranks: int, args: argparse.Namespace
) -> list[float]:
    """Median milliseconds of the whole sequence, then of each rank.

    They take turns with no pause, so that all meet the clock speed of a busy GPU. As in a model,
    the host runs ahead.
    """
    attention = torch.compile(flex_attention, backend=args.backend, dynamic=False)
    shards = []
    for rank in range(ranks):
        with as_rank(rank, ranks, args.device) as mesh:
            plan = ContextParallelPlan(mask, mesh, max_keys=args.max_keys)
            if args.fit_keys:
                plan = ContextParallelPlan(mask, mesh, max_keys=max(plan.report.keys))
            shards.append(plan.block_mask)
    rounds = []
    with receiving_noise(args.device):
        for _ in range(1 + args.rounds):
            timers = [timed_step(attention, mask, args)]
            for rank, shard in enumerate(shards):
                with as_rank(rank, ranks, args.device):
                    timers.append(timed_step(attention, shard, args))
            rounds.append(timers)
    if args.device != "cpu":
        torch.cuda.synchronize()
    return [statistics.median(timer() for timer in each) for each in zip(*rounds[1:])]


def attend(args: argparse.Namespace) -> None:
    length, ranks = args.length or 1 << 17, args.ranks or 8
    print(
        "| Mask | Whole, ms | Slowest rank, ms | Over an even share | Best seed "
        "| Worst seed |\n" + "| --- " * 6 + "|"
    )
    for name in args.masks:
        rows = []
        for seed in range(1 if MASKS[name] is None else args.seeds):
            if args.fit_keys:  # Each packing then has a shape of its own.
                torch.compiler.reset()
            mask = make_mask(name, length, seed, args.device, compact=False)
            whole, *times = attention_times(mask, ranks, args)
            rows.append((whole, max(times), max(times) * ranks / whole))
        ratios = [row[-1] for row in rows]
        figures = (*map(statistics.mean, zip(*rows)), min(ratios), max(ratios))
        print(f"| {name} | {' | '.join(f'{x:.2f}' for x in figures)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "what", nargs="?", choices=["count", "attend", "overlap"], default="count"
    )
    parser.add_argument("--masks", nargs="+", choices=MASKS, default=list(MASKS))
    parser.add_argument(
        "--length", type=int, help="default: 1048576, or 131072 to attend"
    )
    parser.add_argument("--ranks", type=int, help="default: 64, or 8 to attend")
    parser.add_argument("--seeds", type=int, default=10, help="packings of each mask")
    parser.add_argument(
        "--device",
        choices=["cpu", "cuda"],
        default="cuda" if torch.cuda.is_available() else "cpu",
    )
    parser.add_argument("--backend", default="inductor", help="of torch.compile")
    parser.add_argument(
        "--kernels", default="AUTO", help="the BACKEND among kernel_options"
    )
    parser.add_argument("--rounds", type=int, default=3, help="timed, to attend")
    parser.add_argument("--max-keys", type=int, help="of the plans that attend")
    parser.add_argument(
        "--fit-keys", action="store_true", help="attend with the least max_keys"
    )
    args = parser.parse_args()
    torch.set_num_threads(1)
    {"count": count, "attend": attend, "overlap": overlap}[args.what](args)


if __name__ == "__main__":
    main()
