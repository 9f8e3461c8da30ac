"""Counts the work and traffic of ContextParallelPlan, and times its planning and attention.

One process plays any rank of any number, with collectives that move no data. `count` reads the
plans' reports and times the planning, and `machines` does so for a 2-D mesh. `attend` times each rank's attention in turn, with its
packing and unpacking but without the transfer, beside that of the whole sequence. `overlap` times
how much of a transfer `head_groups` hides, with a delay standing in for the link.
"""

import argparse
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from stand_in_link import StandInLink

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
def as_rank(rank: int, shape: tuple[int, ...], device: str) -> Iterator[DeviceMesh]:
    ranks = math.prod(shape)
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    try:
        yield init_device_mesh(device, shape)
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
    with as_rank(ranks - 1, (ranks,), args.device) as mesh:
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


def busiest_link(layout: Layout, gpus: int) -> int:
    """The most units that a rank sends to other machines, or receives, under a 1-D plan."""
    machine = torch.arange(len(layout.units)) // gpus
    crossing = layout.needs.sum(2) * (machine[:, None] != machine)
    return int(max(crossing.sum(0).max(), crossing.sum(1).max()))


def machines(args: argparse.Namespace) -> None:
    length, ranks, gpus = args.length or 1 << 20, args.ranks or 64, args.gpus
    print(
        "| Mask | Between machines, 1-D | 2-D | Ratio | Within a machine | Busiest / mean "
        "| Planning, ms | With max_keys |\n" + "| --- " * 8 + "|"
    )
    shards = [
        torch.empty(
            1, n, length // ranks, HEAD_DIM, dtype=torch.bfloat16, device="meta"
        )
        for n in (HEADS, KV_HEADS, KV_HEADS)
    ]
    with as_rank(ranks - 1, (ranks // gpus, gpus), args.device) as mesh:
        for name in args.masks:
            rows = []
            for seed in range(1 if MASKS[name] is None else args.seeds):
                mask = make_mask(name, length, seed, args.device)
                flat = Layout(read_runs(mask), (length,) * 2, (128, 128), ranks, True)
                plan = functools.partial(ContextParallelPlan, mask, mesh)
                report = plan().report
                within, between = report.sent_bytes(*shards)
                # A link is as busy as its busier direction.
                both_ways = max(*report.sent, *report.received) / max(report.sent)
                fitted = functools.partial(plan, max_keys=max(report.keys))
                rows.append(
                    [
                        busiest_link(flat, gpus) * flat.unit * MIB_A_TOKEN,
                        max(between) * both_ways / 2**20,
                        max(within) / 2**20,
                        report.imbalance,
                        *(milliseconds(x, args.device, 3) for x in (plan, fitted)),
                    ]
                )
            before, after, inside, work, *ms = map(statistics.mean, zip(*rows))
            print(
                f"| {name} | {before:.0f} | {after:.0f} | {before / after:.1f} | "
                f"{inside:.0f} | {work:.3f} | {ms[0]:.0f} | {ms[1]:.0f} |",
                flush=True,
            )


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
        with as_rank(rank, (ranks,), args.device) as mesh:
            plan = ContextParallelPlan(mask, mesh, max_keys=args.max_keys)
            if args.fit_keys:
                plan = ContextParallelPlan(mask, mesh, max_keys=max(plan.report.keys))
            shards.append(plan.block_mask)
    rounds = []
    with StandInLink(args.device).installed():
        for _ in range(1 + args.rounds):
            timers = [timed_step(attention, mask, args)]
            for rank, shard in enumerate(shards):
                with as_rank(rank, (ranks,), args.device):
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


def pass_times(
    attention: Callable[..., Tensor], mask: BlockMask, link: StandInLink, rounds: int
) -> list[float]:
    """The median milliseconds of the forward and of the backward."""
    *qkv, grad = inputs(mask.seq_lengths[0], link.device)
    times = []
    for _ in range(1 + rounds):
        start = link.start_pass(0)
        out = attention(*qkv, block_mask=mask, enable_gqa=True)
        middle = link.start_pass(1)
        torch.autograd.grad(out, qkv, grad)
        times.append((middle - start, link.now() - middle))
    return [statistics.median(each) for each in zip(*times[1:])]


def overlap(args: argparse.Namespace) -> None:
    length, ranks = args.length or 1 << 17, args.ranks or 8
    print(
        "| Mask | head_groups | Forward, ms | Hidden | Backward, ms | Hidden |\n"
        + "| --- " * 6
        + "|"
    )
    attention = torch.compile(flex_attention, backend=args.backend, dynamic=False)
    link = StandInLink(args.device)
    with as_rank(ranks - 1, (ranks,), args.device) as mesh, link.installed():
        for name in args.masks:
            mask = make_mask(name, length, 0, args.device)
            plan = functools.partial(
                ContextParallelPlan, mask, mesh, exchange="all_to_all"
            )
            for groups in (1, 4, KV_HEADS):
                local = plan(head_groups=groups).block_mask
                link.set_durations([0, 0])
                alone = pass_times(attention, local, link, args.rounds)
                link.set_durations(alone)
                both = pass_times(attention, local, link, args.rounds)
                cells = [f"{a:.1f} | {2 - b / a:.0%}" for a, b in zip(alone, both)]
                print(f"| {name} | {groups} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = {f.__name__: f for f in (count, machines, attend, overlap)}
    parser.add_argument("what", nargs="?", choices=commands, default="count")
    parser.add_argument("--masks", nargs="+", choices=MASKS, default=list(MASKS))
    parser.add_argument(
        "--length", type=int, help="default: 1048576, or 131072 where attention runs"
    )
    parser.add_argument(
        "--ranks", type=int, help="default: 64, or 8 where attention runs"
    )
    parser.add_argument("--gpus", type=int, default=8, help="in a machine")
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
    commands[args.what](args)


if __name__ == "__main__":
    main()
