"""Times DeviceMesh in a small and a large cluster, on the fake process group.

The mesh is (dp, cp, tp) = (ranks / 64, 8, 8), so the sliced and flattened dimensions keep
their size. It measures whichever torch it runs on: `flexfork run` gives the patched one.
"""

import argparse
import copy
import cProfile
import itertools
import pickle
import pstats
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore


NAMES = ("dp", "cp", "tp")
SIDE = 8


@contextmanager
def fake_cluster(ranks: int) -> Iterator[None]:
    dist.init_process_group(
        "fake", store=FakeStore(), rank=ranks // 3, world_size=ranks
    )
    yield
    dist.destroy_process_group()


def microseconds(operation: Callable[[], object]) -> float:
    """The CPU time of one call, in a batch of at least 20 ms."""
    timer = timeit.Timer(operation, timer=time.process_time)
    timer.timeit(1)
    calls = 1
    while (seconds := timer.timeit(calls)) < 0.02:
        calls *= 2
    return seconds / calls * 1e6


def mesh_factory(ranks: int, shuffled: bool) -> Callable[[], DeviceMesh]:
    shape = (ranks // SIDE**2, SIDE, SIDE)
    if not shuffled:
        return lambda: init_device_mesh("cpu", shape, mesh_dim_names=NAMES)
    order = torch.randperm(ranks, generator=torch.Generator().manual_seed(0))
    return lambda: DeviceMesh("cpu", order.view(shape), mesh_dim_names=NAMES)


def measure(create: Callable[[], DeviceMesh]) -> dict[str, float]:
    root = create()
    first, second, plane = root["tp"], root["tp"], root["cp", "tp"]
    x, y, earlier = (
        DTensor.from_local(torch.ones(4), mesh, [Shard(0)])
        for mesh in (first, second, root["tp"])
    )
    # DTensor's cache then holds another slice, which each lookup has to compare.
    _ = earlier + earlier
    names = (f"flat{index}" for index in itertools.count())

    def first_hash() -> int:
        first._hash = None
        return hash(first)

    def flatten() -> None:
        # Left in the root, each flattened mesh would slow down the next.
        name = next(names)
        plane._flatten(name)
        dist.destroy_process_group(root._flatten_mapping.pop(name).get_group())

    operations: dict[str, Callable[[], object]] = {
        "slice": lambda: root["tp"],
        "==": lambda: first == second,
        "first hash": first_hash,
        "deepcopy": lambda: copy.deepcopy(first),
        "DTensor add across equal slices": lambda: x + y,
        "flatten cp and tp": flatten,
        "create": create,
    }
    figures = {"pickle (bytes)": float(len(pickle.dumps(first)))}
    for name, operation in operations.items():
        figures[f"{name} (us)"] = microseconds(operation)
    return figures


def print_profile(create: Callable[[], DeviceMesh]) -> None:
    create()["cp", "tp"]._flatten()  # The first slice imports modules.
    with cProfile.Profile(time.process_time) as profile:
        create()["cp", "tp"]._flatten()
    pstats.Stats(profile).strip_dirs().sort_stats("cumulative").print_stats(16)


def cluster_size(text: str) -> int:
    ranks = int(text)
    if ranks <= 0 or ranks % SIDE**2:
        raise argparse.ArgumentTypeError(f"must be a positive multiple of {SIDE**2}")
    return ranks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", type=cluster_size, default=1024, help="ranks")
    parser.add_argument("--large", type=cluster_size, default=2**20, help="ranks")
    parser.add_argument("--rounds", type=int, default=7, help="the best one counts")
    parser.add_argument("--shuffled", action="store_true", help="use irregular ranks")
    parser.add_argument(
        "--profile",
        action="store_true",
        help="profile creating and flattening the large mesh instead",
    )
    args = parser.parse_args()
    torch.set_num_threads(1)

    if args.profile:
        with fake_cluster(args.large):
            print_profile(mesh_factory(args.large, args.shuffled))
        return

    # The sizes take turns, so that a busy moment of the machine favours neither.
    small: dict[str, float] = {}
    large: dict[str, float] = {}
    for _ in range(args.rounds):
        for ranks, best in ((args.small, small), (args.large, large)):
            with fake_cluster(ranks):
                for name, figure in measure(mesh_factory(ranks, args.shuffled)).items():
                    best[name] = min(figure, best.get(name, figure))

    print(f"| torch {torch.__version__} | {args.small:,} | {args.large:,} | Ratio |")
    print("| --- | --- | --- | --- |")
    for name in small:
        ratio = large[name] / small[name]
        print(f"| {name} | {small[name]:,.1f} | {large[name]:,.1f} | {ratio:,.2f} |")


if __name__ == "__main__":
    main()
