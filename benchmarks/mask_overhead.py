"""The host's cost of a BlockMask: flattening and rebuilding it, and a compiled call.

Run it with stock torch: the patched torch is a view of it. The two take turns, and each figure
is the least CPU time of many batches, in microseconds.
"""

import argparse
import json
import subprocess
import sys
import time
import timeit
from collections.abc import Callable

from flexfork.patching import patched_package
from flexfork.series_file import find_series
from flexfork.upstream import require_installed
from flexfork.view import environment, patched_view


def microseconds(function: Callable[[], object]) -> float:
    function()
    return (
        min(timeit.repeat(function, timer=time.thread_time, number=200, repeat=25))
        / 200
        * 1e6
    )


def measure(device: str) -> dict[str, float]:
    import torch
    import torch.utils._pytree as pytree
    from torch.nn.attention.flex_attention import (
        and_masks,
        BlockMask,
        create_block_mask,
        flex_attention,
    )

    # So small that the kernel's own time does not count.
    length = 128 if device == "cuda" else 8
    ids = torch.zeros(1, length, dtype=torch.int32, device=device)
    mask = create_block_mask(
        lambda b, h, i, j: (i >= j) & (ids[b, i] == ids[b, j]),
        1,
        1,
        length,
        length,
        device,
    )
    qkv = [torch.randn(1, 1, length, 16, device=device) for _ in range(3)]
    compiled = torch.compile(flex_attention)
    figures = {"compiled call": microseconds(lambda: compiled(*qkv, block_mask=mask))}
    if BlockMask in pytree.SUPPORTED_NODES:
        clones = [leaf.clone() for leaf in pytree.tree_leaves(mask)]
        figures["flatten, and rebuild with other tensors"] = microseconds(
            lambda: pytree.tree_unflatten(clones, pytree.tree_flatten(mask)[1])
        )
        model = torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(1000)))
        model.register_buffer("ids", ids)
        mask.mask_mod = and_masks(
            lambda b, h, i, j: model.ids[b, i] == model.ids[b, j],
            lambda b, h, i, j: i - j < getattr(model[0], "window", length),
        )
        figures["flatten, if two joined functions read a model of 1,000 layers"] = (
            microseconds(lambda: pytree.tree_flatten(mask))
        )
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        print(json.dumps(measure(args.device)))
        return

    series = find_series()
    installed = require_installed(series)
    command = [sys.executable, __file__, "--worker", "--device", args.device]
    with patched_view(
        installed, patched_package(series, installed, series.patches)
    ) as view:
        rounds = [
            [
                json.loads(subprocess.check_output(command, env=env))
                for env in (environment(), environment(view))
            ]
            for _ in range(args.rounds)
        ]
    stock, patched = (
        {name: min(run[name] for run in runs) for name in runs[0]}
        for runs in zip(*rounds)
    )
    print(f"torch {installed.version()}, {args.device}")
    for name, cost in patched.items():
        versus = (
            f"; stock {stock[name]:.1f}, ratio {cost / stock[name]:.2f}"
            if name in stock
            else ""
        )
        print(f"{name}: {cost:.1f} µs{versus}")


if __name__ == "__main__":
    main()
