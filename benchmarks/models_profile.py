"""Splits a step's GPU time between attention, mask building and the rest."""

import re
from collections import Counter
from collections.abc import Callable

import torch
from torch.profiler import profile, ProfilerActivity


LISTED = 12


def kernel_microseconds(run: Callable[[], object]) -> Counter[str]:
    """By name. Without a GPU, operators stand in for kernels."""
    on_gpu = torch.cuda.is_available()
    activity = ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU
    with profile(activities=[activity]) as profiler:
        run()
        if on_gpu:
            torch.cuda.synchronize()
    times: Counter[str] = Counter()
    for event in profiler.key_averages():
        spent = event.self_device_time_total if on_gpu else event.self_cpu_time_total
        times[event.key] += round(spent)
    return +times


def shorten(name: str) -> str:
    """A C++ kernel's name has its operator last."""
    words = re.findall(r"\w*(?:Functor|_kernel|Kernel)\w*", name)
    return (name if "<" not in name or not words else words[-1])[:48]


def describe(step: Callable[[], object], masks: Callable[[], object]) -> list[str]:
    whole, mask = kernel_microseconds(step), kernel_microseconds(masks)
    attention: Counter[str] = Counter()
    others: Counter[str] = Counter()
    for name, spent in (whole - mask).items():
        # Inductor compiles only attention and the masks, and not all its names say flex.
        is_attention = name.startswith("triton_") or "flex" in name
        (attention if is_attention else others)[shorten(name)] += spent

    def line(title: str, times: Counter[str], count: int) -> str:
        parts = [f"{name} {us / 1000:.2f}" for name, us in times.most_common(count)]
        return f"{title} {times.total() / 1000:.2f} ms: {', '.join(parts)}"

    return [
        f"busy {whole.total() / 1000:.2f} ms, of which masks {mask.total() / 1000:.2f}",
        line("attention", attention, LISTED),
        line("others", others, LISTED),
    ]
