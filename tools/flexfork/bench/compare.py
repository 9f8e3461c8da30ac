"""Runs the worker on stock and on patched torch, and lays their times side by side."""

import json
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from flexfork.errors import FlexforkError
from flexfork.view import environment


WORKLOADS = ("causal", "window", "documents", "decode")


def _report(side: str, worker: "subprocess.Popen[str]") -> Any:
    assert worker.stdout is not None
    for line in worker.stdout:
        if line.startswith("{"):
            return json.loads(line)
    raise FlexforkError(f"the benchmark stopped on {side} torch. See its error above.")


def measure(view: Path, options: Mapping[str, Any]) -> dict[str, Any]:
    """Both sides compile at once. Then each has the device to itself."""
    # -P: the worker's folder must not shadow modules.
    script = Path(__file__).with_name("worker.py")
    command = [sys.executable, "-P", str(script), json.dumps(options)]
    with ExitStack() as stack:
        workers = {}
        for side, env in (("stock", environment()), ("patched", environment(view))):
            pipe = subprocess.PIPE
            worker = subprocess.Popen(
                command, env=env, stdin=pipe, stdout=pipe, text=True
            )
            workers[side] = stack.enter_context(worker)
            stack.callback(worker.kill)
        for side, worker in workers.items():
            _report(side, worker)
        results = {}
        for side, worker in workers.items():
            print(file=worker.stdin, flush=True)
            results[side] = _report(side, worker)
            worker.wait()  # Its exit is busy, and would slow the other side.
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
