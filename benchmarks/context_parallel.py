"""Counts the work and traffic of ContextParallelPlan, and times its planning and attention.

One process plays any rank of any number, with collectives that move no data. `count` reads the
plans' reports and times the planning. `attend` times each rank's attention in turn, with its
packing and unpacking but without the transfer, beside that of the whole sequence.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor.experimental import (
    ContextParallelPlan,
    create_packed_block_mask,
)
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.testing._internal.distributed.fake_pg import FakeStore


# The mean of the logarithm of a document's length. Its deviation is 1.
MASKS = {"documents-7": 7.0, "documents-9": 9.0, "causal": None}
HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
MIB_A_TOKEN = 2 * KV_HEADS * HEAD_DIM * torch.bfloat16.itemsize / 2**20


def make_mask(name: str, length: int, seed: int, device: str) -> BlockMask:
    offsets = torch.tensor([0, length])
    if (mu := MASKS[name]) is not None:
        generator = torch.Generator().manual_seed(seed)
        sizes = torch.empty(length).log_normal_(mu, 1.0, generator=generator)
        ends = sizes.ceil().long().cumsum(0)
        offsets = torch.cat([offsets[:1], ends[ends < length], offsets[1:]])
    return create_packed_block_mask(offsets.to(device), compact=True)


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
        report.all_gather * MIB_A_TOKEN,
        milliseconds(plan, mesh.device_type, repeats=3),
    ]


def count(args: argparse.Namespace) -> None:
    length, ranks = args.length or 1 << 20, args.ranks or 64
    print(
        "| Mask | balance | Busiest / mean | MiB a rank | Most MiB | All-gather / ours "
        "| Planning, ms | Slowest seed, ms |\n" + "| --- " * 8 + "|"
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
                work, mean, most, everything, ms = map(statistics.mean, zip(*rows))
                saving = everything / mean if mean else float("inf")
                print(
                    f"| {name} | {balance} | {work:.3f} | {mean:.0f} | {most:.0f} | "
                    f"{saving:.1f} | {ms:.0f} | {max(row[-1] for row in rows):.0f} |"
                )


def attention_time(mask: BlockMask, args: argparse.Namespace) -> float:
    """Milliseconds of forward and backward."""
    attention = torch.compile(flex_attention, backend=args.backend, dynamic=False)
    q, k, v, grad = (
        torch.randn(1, heads, mask.seq_lengths[0], HEAD_DIM, device=args.device)
        .bfloat16()
        .requires_grad_()
        for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)
    )

    def step() -> None:
        out = attention(q, k, v, block_mask=mask, enable_gqa=True)
        torch.autograd.grad(out, (q, k, v), grad)

    return milliseconds(step, args.device, repeats=5)


def attend(args: argparse.Namespace) -> None:
    length, ranks = args.length or 1 << 17, args.ranks or 8
    print(
        "| Mask | Whole, ms | Slowest rank, ms | Over an even share |\n"
        + "| --- " * 4
        + "|"
    )
    for name in args.masks:
        torch.compiler.reset()
        mask = make_mask(name, length, 0, args.device)
        whole, slowest = attention_time(mask, args), 0.0
        for rank in range(ranks):
            with as_rank(rank, ranks, args.device) as mesh:
                plan = ContextParallelPlan(mask, mesh)
                if args.fit_keys:
                    plan = ContextParallelPlan(
                        mask, mesh, max_keys=max(plan.report.keys)
                    )
                slowest = max(slowest, attention_time(plan.block_mask, args))
        print(
            f"| {name} | {whole:.2f} | {slowest:.2f} | {slowest * ranks / whole:.2f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="?", choices=["count", "attend"], default="count")
    parser.add_argument("--masks", nargs="+", choices=MASKS, default=list(MASKS))
    parser.add_argument(
        "--length", type=int, help="default: 1048576, or 131072 to attend"
    )
    parser.add_argument("--ranks", type=int, help="default: 64, or 8 to attend")
    parser.add_argument("--seeds", type=int, default=10, help="packings to count")
    parser.add_argument(
        "--device",
        choices=["cpu", "cuda"],
        default="cuda" if torch.cuda.is_available() else "cpu",
    )
    parser.add_argument("--backend", default="inductor", help="of torch.compile")
    parser.add_argument(
        "--fit-keys", action="store_true", help="attend with the least max_keys"
    )
    args = parser.parse_args()
    torch.set_num_threads(1)
    {"count": count, "attend": attend}[args.what](args)


if __name__ == "__main__":
    main()
