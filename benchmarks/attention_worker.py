"""One process of attention.py: compiles its cases, then times those that it is asked for."""

import json
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

from attention_cases import Case, learned_shape, Shape, SHAPES, TRAINING_MODES
from attention_kernels import Attention, KERNELS, useful_flops
from triton.testing import do_bench

import torch


class Step:
    """One call with its backward. Every kernel gets the same inputs."""

    def __init__(self, attend: Attention, case: Case) -> None:
        shape, self.attend, self.mode = case.shape, attend, case.mode

        def by_token(heads: int, dim: int, length: int = 0) -> torch.Tensor:
            size = shape.batch, length or shape.length, heads, dim
            return torch.randn(size, device="cuda", dtype=torch.bfloat16).transpose(
                1, 2
            )

        torch.manual_seed(0)
        self.cotangent = by_token(shape.heads, shape.value_dim, shape.queries)
        self.inputs = [
            by_token(shape.heads, shape.head_dim, shape.queries),
            by_token(shape.kv_heads, shape.head_dim),
            by_token(shape.kv_heads, shape.value_dim),
        ]
        if shape == SHAPES["latent"]:
            self.inputs[2] = self.inputs[1][..., : shape.value_dim]
        for i in {"forward-fp8": (0, 1, 2), "serve-fp8-cache": (1, 2)}.get(
            self.mode, ()
        ):
            self.inputs[i] = self.inputs[i].to(torch.float8_e4m3fn)
        if learned := learned_shape(case):
            self.inputs.append(0.01 * torch.rand(learned, device="cuda"))
        for x in self.inputs:
            x.requires_grad_(case.mode in TRAINING_MODES)
        torch.use_deterministic_algorithms(case.mode == "deterministic")

    def __call__(self) -> torch.Tensor:
        out = self.attend(*self.inputs)
        if self.mode in TRAINING_MODES:
            return torch.autograd.grad(out, self.inputs, self.cotangent)[0]
        return out


def _wall_milliseconds(step: Callable[[], object], count: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        step()
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start) / count


def milliseconds(step: Step) -> float:
    if step.mode == "host":
        return min(_wall_milliseconds(step, 40) for _ in range(5))
    step()
    if step.mode.startswith("serve"):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        # This empties the GPU's cache before each replay, as the other layers would.
        return do_bench(graph.replay, warmup=10, rep=40, return_mode="median")
    once = _wall_milliseconds(step, 1)
    if once > 100:
        return once
    count = min(24, max(2, int(120 / once)))
    # The GPU waits while the host queues all the steps, so a slow host does not count.
    torch.cuda._sleep(int(6e6 * count * min(once, 4)))
    # The first steps let the clock settle at the power limit.
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for steps, event in ((count // 2, start), (count, end)):
        for _ in range(steps):
            step()
        event.record()
    end.synchronize()
    return start.elapsed_time(end) / count


def profile(step: Step) -> dict[str, float]:
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities) as profiler:
        _wall_milliseconds(step, 10)
    return {
        event.key: event.device_time_total / 1e4 for event in profiler.key_averages()
    }


def prepare(kernel: str, case: Case) -> tuple[Attention | None, dict[str, Any]]:
    """The facts are the first call's seconds, the case's work, and a sample of the result."""
    torch.use_deterministic_algorithms(False)
    attend = KERNELS[kernel](case)
    if attend is None:
        return None, {}
    flops, step, start = useful_flops(case), Step(attend, case), time.perf_counter()
    try:
        sample = step()[-1, -1, -1].float().tolist()
    except Exception as error:  # each refuses in its own way
        if kernel == "Patched":
            raise
        print(f"{kernel} cannot serve {case}: {str(error)[:200]}", file=sys.stderr)
        return None, {}
    seconds = time.perf_counter() - start
    return attend, {"seconds": seconds, "flops": flops, "sample": sample}


def main(kernel: str, listed: str) -> None:
    torch._dynamo.config.recompile_limit = 64
    torch.utils.deterministic.fill_uninitialized_memory = False
    cases = [Case(Shape(*shape), *rest) for shape, *rest in json.loads(listed)]
    answers = sys.stdout

    def answer(value: object) -> None:
        torch.cuda.empty_cache()
        print(json.dumps(value), file=answers, flush=True)

    with redirect_stdout(sys.stderr):
        prepared = []
        for case in cases:
            prepared.append(prepare(kernel, case))
            torch.cuda.empty_cache()  # All workers share the GPU's memory.
        attends, facts = zip(*prepared)
        answer([torch.cuda.get_device_name(), facts])
        for verb, index in map(json.loads, sys.stdin):
            measure = profile if verb == "profile" else milliseconds
            answer(measure(Step(attends[index], cases[index])))


if __name__ == "__main__":
    main(*sys.argv[1:])
