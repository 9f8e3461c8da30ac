"""Runs the worker on stock and on patched torch, and lays their times side by side."""

import itertools
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from flexfork.errors import FlexforkError
from flexfork.testing.machine import find_gpu, worker_limit
from flexfork.view import environment


WORKLOADS = ("causal", "window", "documents", "decode")
# The sides are timed in turns, since a GPU's clock and a host's load drift.
TURNS = 3
# A worker's inputs, outputs and gradients, for each element of the query.
_BYTES_AN_ELEMENT = 24


def _report(side: str, worker: "subprocess.Popen[str]") -> Any:
    assert worker.stdout is not None
    for line in worker.stdout:
        if line.startswith("{"):
            return json.loads(line)
    raise FlexforkError(
        f"the benchmark stopped on {side} torch, with status {worker.wait()}. If no "
        "error stands above, memory may have run out: try fewer --workloads."
    )


def _workers_a_side(shape: Sequence[int] | None) -> int:
    gpu = find_gpu(environment(), None)
    room = worker_limit(gpu)
    if gpu and shape:
        batch, heads, _, length, dim = shape
        need = _BYTES_AN_ELEMENT * batch * heads * length * dim
        room = min(room, gpu.free_bytes // need)
    return max(1, room // 2)


def measure(view: Path, options: Mapping[str, Any]) -> dict[str, Any]:
    """The workers compile side by side. Then each has the device to itself."""
    workloads = options["workloads"]
    sides = {"stock": environment(), "patched": environment(view)}
    shares = min(len(workloads), _workers_a_side(options["shape"]))
    script = Path(__file__).with_name("worker.py")
    with ExitStack() as stack:
        workers = []
        for share, (side, env) in itertools.product(range(shares), sides.items()):
            own = {**options, "workloads": workloads[share::shares]}
            worker = subprocess.Popen(
                # -P: the worker's folder must not shadow modules.
                [sys.executable, "-P", str(script), json.dumps(own)],
                # Or else each worker would start a compiler for every core.
                env={"TORCHINDUCTOR_COMPILE_THREADS": "1", **env},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            workers.append((side, stack.enter_context(worker)))
            stack.callback(worker.kill)
        for side, worker in workers:
            _report(side, worker)
        print("Timing", file=sys.stderr)
        results: dict[str, Any] = {side: {"calls": {}, "times": {}} for side in sides}
        for side, worker in workers * TURNS:
            assert worker.stdin is not None
            with suppress(BrokenPipeError):  # Its missing report raises the error.
                os.write(worker.stdin.fileno(), b"\n")
            report = _report(side, worker)
            results[side]["device"] = report["device"]
            for key in ("calls", "times"):
                results[side][key] |= report[key]
        for _, worker in workers:
            worker.communicate()
        return results


def table(results: Mapping[str, Any], workloads: Sequence[str]) -> Iterator[str]:
    yield f"{results['patched']['device']}. Times include the host's."
    row = "{:<12}{:<48}{:>10}{:>13}{:>10}".format
    yield row("Workload", "Call", "Stock, ms", "Patched, ms", "Speedup")
    errors = []
    for name in workloads:
        times = {side: result["times"][name] for side, result in results.items()}
        errors += [f"{name}, {k}: {v}" for k, v in times.items() if isinstance(v, str)]
        cells = ["error" if isinstance(x, str) else f"{x:.3f}" for x in times.values()]
        ratio = "-" if "error" in cells else f"{times['stock'] / times['patched']:.2f}"
        yield row(name, results["patched"]["calls"][name], *cells, ratio)
    yield from errors
