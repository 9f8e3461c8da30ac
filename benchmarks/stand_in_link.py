"""Stands in for the collectives of a context-parallel exchange: noise arrives after a delay."""

import contextlib
import functools
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor


@functools.cache
def _noise(size: int, device: str) -> Tensor:
    """Random numbers, since a GPU is faster on zeros."""
    return torch.randn(size, dtype=torch.bfloat16, device=device)


@functools.cache
def _gpu_cycles_a_millisecond() -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    torch.cuda._sleep(10**8)
    end.record()
    end.synchronize()
    return 10**8 / start.elapsed_time(end)


class StandInLink:
    """Carries one transfer at a time, beside the device's other work. At first it takes no time."""

    def __init__(self, device: str) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(priority=-1) if device == "cuda" else None
        self._ends: dict[int, Any] = {}  # By the id of a result: a time, or an event.
        self._free_at = 0.0
        # For the forward and the backward.
        self._pass, self._bytes, self._ms_a_byte = 0, [0, 0], [0.0, 0.0]

    def now(self) -> float:
        if self._stream is not None:
            torch.cuda.synchronize()
        return 1000 * time.perf_counter()

    def start_pass(self, index: int) -> float:
        self._pass, self._bytes[index] = index, 0
        return self.now()

    def set_durations(self, milliseconds: Sequence[float]) -> None:
        """Of all transfers of a forward and of a backward, if those move as much as the last."""
        self._ms_a_byte = [ms / max(n, 1) for ms, n in zip(milliseconds, self._bytes)]

    def _receive(self, x: Tensor, rows: int) -> Tensor:
        size = rows * x.size(1)
        result = _noise(1 << size.bit_length(), self.device)[:size].view(
            rows, x.size(1)
        )
        moved = max(x.nbytes, result.nbytes)
        self._bytes[self._pass] += moved
        if not (duration := moved * self._ms_a_byte[self._pass]):
            return result
        if self._stream is None:
            self._free_at = max(self._free_at, self.now()) + duration
            self._ends[id(result)] = self._free_at
            return result
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            torch.cuda._sleep(int(duration * _gpu_cycles_a_millisecond()))
        self._ends[id(result)] = self._stream.record_event()
        return result

    def _wait(self, result: Tensor) -> Tensor:
        end = self._ends.pop(id(result), None)
        if isinstance(end, float):
            time.sleep(max(end - self.now(), 0) / 1000)
        elif end is not None:
            end.wait()
        return result

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        receive = self._receive
        operators = {
            "all_to_all_single": lambda x, sizes, *_: receive(x, sum(sizes)),
            "all_gather_into_tensor": lambda x, ranks, _: receive(x, len(x) * ranks),
            "reduce_scatter_tensor": lambda x, _, ranks, __: receive(
                x, len(x) // ranks
            ),
            "wait_tensor": self._wait,
        }
        with torch.library._scoped_library("_c10d_functional", "IMPL") as library:
            for name, operator in operators.items():
                library.impl(name, operator, self.device.upper())
            yield
