"""Runs warp-specialized Gluon kernels on CPU tensors, in Triton's interpreter.

Each role of each resident program is a thread, and one runs at a time, in a seeded random order.
Copies and matmuls take effect at any time that their waits allow, and shared memory holds NaN
until then. So a missing wait gives wrong numbers, and a deadlock raises. Layouts are ignored:
this shows what a kernel computes, and not what the compiler makes of it. It has no bfloat16.
"""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import operator
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np  # type: ignore[import-not-found]

from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime import gluon_helpers
from torch._inductor.runtime.gluon_compat import gluon, tl
from torch.testing._internal.common_flex_triton import interpreted_triton
from torch.utils._triton import has_triton_package


if has_triton_package():
    import triton
    from triton.runtime.interpreter import (
        _get_np_dtype,
        interpreter_builder,
        TensorHandle,
    )


# A role that polls global memory this often, while no other can run, waits for ever.
_MOST_IDLE_TURNS = 1000


def to_tensor(data: np.ndarray, dtype: tl.dtype) -> tl.tensor:
    block = tl.block_type(dtype, list(data.shape)) if data.ndim else dtype
    return tl.tensor(TensorHandle(np.array(data, ndmin=1), dtype), block)


def _plain(x: Any) -> Any:
    if isinstance(x, tl.tensor):
        return x.handle.data if x.shape else x.handle.data.item()
    return x.value if isinstance(x, tl.constexpr) else x


@dataclasses.dataclass
class _Shared:
    data: np.ndarray
    dtype: tl.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    def index(self, i: Any) -> _Shared:
        return _Shared(self.data[_plain(i)], self.dtype)

    def slice(self, start: int, length: int, dim: int = 0) -> _Shared:
        return _Shared(
            self.data[(*dim * [np.s_[:]], np.s_[start : start + length])], self.dtype
        )

    def permute(self, order: Sequence[int]) -> _Shared:
        return _Shared(self.data.transpose(order), self.dtype)

    def reshape(self, shape: Sequence[int]) -> _Shared:
        return _Shared(self.data.reshape(shape), self.dtype)

    def load(self, layout: None) -> tl.tensor:
        return to_tensor(self.data, self.dtype)

    def store(self, value: tl.tensor) -> None:
        self.data[...] = _plain(value)


def _allocate(dtype: tl.dtype, shape: Sequence[Any], layout: Any) -> _Shared:
    sizes = list(map(_plain, shape))
    if dtype == tl.int64:
        barriers = np.array([_Barrier() for _ in range(sizes[0])])
        return _Shared(barriers[:, None], dtype)
    garbage = np.nan if dtype.is_floating() else -(2**30)
    return _Shared(np.full(sizes, garbage, _get_np_dtype(dtype)), dtype)


@dataclasses.dataclass
class _Barrier:
    count: int = 0
    arrivals: int = 0
    bytes: int = 0
    phase: int = 0

    def update(self, arrivals: int = 0, bytes: int = 0) -> None:
        self.arrivals += arrivals
        self.bytes += bytes
        if self.arrivals == self.count and not self.bytes:
            self.arrivals, self.phase = 0, 1 - self.phase


class _Descriptor:
    def __init__(
        self, base: tl.tensor, shape: Any, strides: Any, block: Any, layout: None
    ) -> None:
        self.dtype = base.dtype.element_ty
        self.block_type = SimpleNamespace(shape=list(map(_plain, block)))
        dtype = _get_np_dtype(self.dtype)
        steps = [_plain(stride) * dtype.itemsize for stride in strides]
        if any(address % 16 for address in (_plain(base), *steps[:-1])):
            raise AssertionError("TMA needs an address and strides of 16 bytes")
        first = np.frombuffer(
            (ctypes.c_char * dtype.itemsize).from_address(_plain(base)), dtype
        )
        self.data = np.lib.stride_tricks.as_strided(
            first, list(map(_plain, shape)), steps
        )

    def overlap(self, corner: Any, block: _Shared) -> tuple[np.ndarray, np.ndarray]:
        """What is inside the tensor: its part there, and the block's."""
        starts = map(_plain, corner)
        inside = self.data[tuple(slice(i, i + n) for i, n in zip(starts, block.shape))]
        return inside, block.data[tuple(map(slice, inside.shape))]


@dataclasses.dataclass
class _Matmul:
    compute: Callable[[], np.ndarray]
    result: np.ndarray | None = None
    is_awaited: bool = False

    def value(self) -> np.ndarray:
        if self.result is None:
            self.result = self.compute()
        return self.result


class _Role(threading.Thread):
    def __init__(self, gpu: Gpu, function: Callable[..., Any], args: Any) -> None:
        super().__init__(daemon=True)
        self.gpu, self.work = gpu, lambda: function(*args)
        self.program = interpreter_builder.grid_idx
        self.turn = threading.Semaphore(0)
        self.is_ready: Callable[[], bool] = lambda: True
        self.matmuls: list[_Matmul] = []
        self.unread: list[Callable[[], None]] = []
        self.unwritten: list[Callable[[], None]] = []

    def run(self) -> None:
        self.turn.acquire()
        try:
            with np.errstate(all="ignore"):
                self.work()
            self.gpu.wait_for_tma_writes()
        except Exception as error:
            self.gpu.error = error
        self.gpu.roles.remove(self)
        self.gpu.turn.release()


class Gpu:
    """Stands in for Gluon's functions that wait, or that work in the background."""

    def __init__(self, resident: int, seed: int) -> None:
        self.resident, self.random = resident, random.Random(seed)
        self.roles: list[_Role] = []
        self.copies: list[Callable[[], None]] = []
        self.turn = threading.Semaphore(0)
        self.error: Exception | None = None
        self.idle_turns = 0
        self.role: Any = None  # or the copy, whose turn it is

    def warp_specialize(self, roles: Any, warps: Any, registers: Any) -> None:
        """Returns when the next program can start, so nothing may follow it in a kernel."""
        program = interpreter_builder.grid_idx
        for function, args in roles:
            self.roles.append(_Role(self, function, args))
            self.roles[-1].start()
        is_last = program[0] + 1 == interpreter_builder.grid_dim[0]
        while len({role.program for role in self.roles}) >= (
            1 if is_last else self.resident
        ):
            ready = [role for role in self.roles if role.is_ready()]
            if not (ready or self.copies) or self.idle_turns > _MOST_IDLE_TURNS:
                raise AssertionError("the kernel hangs")
            self.role = self.random.choice([*ready, *self.copies])
            if isinstance(self.role, _Role):
                interpreter_builder.grid_idx = self.role.program
                self.role.turn.release()
                self.turn.acquire()
            else:
                self.copies.remove(self.role)
                self.role()
            if self.error:
                raise self.error

    def pause(self, until: Callable[[], bool] = lambda: True) -> None:
        role = self.role
        role.is_ready = until
        self.idle_turns += 1
        self.turn.release()
        role.turn.acquire()

    def init(self, barrier: _Shared, count: int) -> None:
        barrier.data[0].count = _plain(count)

    def wait(self, barrier: _Shared, phase: Any, pred: Any = True) -> None:
        if pred:
            self.pause(lambda: barrier.data[0].phase != _plain(phase))

    def arrive(self, barrier: _Shared, pred: Any = True) -> None:
        if pred:
            barrier.data[0].update(arrivals=1)
            self.idle_turns = 0
            self.pause()

    def expect(self, barrier: _Shared, bytes: Any) -> None:
        barrier.data[0].update(arrivals=1, bytes=_plain(bytes))

    def tma_load(
        self, source: _Descriptor, corner: Any, barrier: _Shared, block: _Shared
    ) -> None:
        def finish() -> None:
            inside, target = source.overlap(corner, block)
            block.data[...] = 0
            target[...] = inside
            barrier.data[0].update(bytes=-block.data.nbytes)

        block.data[...] = np.nan
        self.copies.append(finish)

    def tma_add(self, target: _Descriptor, corner: Any, block: _Shared) -> None:
        inside, source = target.overlap(corner, block)

        def read() -> None:
            values = source.copy()
            self.role.unwritten.append(lambda: np.add(inside, values, out=inside))

        self.role.unread.append(read)

    def _finish(self, operations: list[Callable[[], None]]) -> None:
        self.pause()
        while operations:
            operations.pop(0)()

    def store_wait(self, pendings: int) -> None:
        self._finish(self.role.unread)

    def wait_for_tma_writes(self) -> None:
        self._finish(self.role.unread)
        self._finish(self.role.unwritten)

    def mma(
        self, a: Any, b: _Shared, acc: Any, *, is_async: bool, use_acc: Any = True
    ) -> _Matmul:
        def compute() -> np.ndarray:
            left = a.data if isinstance(a, _Shared) else _plain(a)
            start = acc.value() if isinstance(acc, _Matmul) else _plain(acc)
            product = left.astype(np.float32) @ b.data.astype(np.float32)
            return start + product if use_acc else product

        self.role.matmuls.append(matmul := _Matmul(compute))
        if self.random.random() < 0.5:
            matmul.value()
        return matmul

    def mma_wait(self, outstanding: Any, deps: Sequence[Any]) -> Any:
        self.pause()
        while len(self.role.matmuls) > outstanding:
            matmul = self.role.matmuls.pop(0)
            matmul.value()
            matmul.is_awaited = True
        if any(isinstance(x, _Matmul) and not x.is_awaited for x in deps):
            raise AssertionError("a matmul's result is read while it may be running")
        done = [
            to_tensor(x.value(), tl.float32) if isinstance(x, _Matmul) else x
            for x in deps
        ]
        return done[0] if len(done) == 1 else tuple(done)


class _Language:
    """Gluon's functions as Triton's, less their layouts."""

    allocate_shared_memory = staticmethod(_allocate)

    def __init__(self, gpu: Gpu) -> None:
        self.warp_specialize = gpu.warp_specialize

    def __getattr__(self, name: str) -> Any:
        if name.endswith("Layout") or name == "num_warps":
            return lambda *args, **kwargs: None
        if name in ("arange", "zeros", "full"):
            return lambda *args: getattr(tl, name)(*args[: 3 if name == "full" else 2])
        return getattr(tl, name)

    def convert_layout(self, x: tl.tensor, layout: None) -> tl.tensor:
        return x

    def split(self, x: tl.tensor) -> list[tl.tensor]:
        # The interpreter's atomics misread the strided views that its split returns.
        return [to_tensor(_plain(half).copy(), x.dtype) for half in tl.split(x)]

    def full_like(self, x: tl.tensor, value: Any) -> tl.tensor:
        return tl.full(x.shape, value, x.dtype)

    def multiple_of(self, x: tl.tensor, multiple: Any) -> tl.tensor:
        # After max_contiguous, the hint is about the first value of each run.
        starts = x.handle.data.ravel()[:: x.handle.attr.get("run", 1)]
        if np.any(starts % np.max(multiple).astype(starts.dtype)):
            raise AssertionError(f"a value is no multiple of {multiple}")
        return x

    def max_contiguous(self, x: tl.tensor, count: Any) -> tl.tensor:
        if np.any(np.diff(_plain(x).reshape(-1, int(count))) != 1):
            raise AssertionError(f"the values are not in runs of {count}")
        x.handle.set_attr("run", int(count))
        return x


def _nothing(*args: Any) -> None:
    pass


@contextlib.contextmanager
def emulated_gluon(
    modules: Sequence[ModuleType], resident: int, seed: int = 0
) -> Iterator[Gpu]:
    """Makes Inductor generate and run Gluon kernels, whose device code is in ``modules``."""
    gpu = Gpu(resident, seed)
    stand_ins = {
        "gl": _Language(gpu),
        "mbarrier": SimpleNamespace(
            MBarrierLayout=_nothing,
            init=gpu.init,
            wait=gpu.wait,
            arrive=gpu.arrive,
            expect=gpu.expect,
        ),
        "tma": SimpleNamespace(
            make_tensor_descriptor=_Descriptor,
            store_wait=gpu.store_wait,
            tensor_descriptor=_Descriptor,
        ),
        "async_copy": SimpleNamespace(mbarrier_arrive=_nothing),
        "fence_async_shared": _nothing,
        "warpgroup_mma": gpu.mma,
        "warpgroup_mma_wait": gpu.mma_wait,
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(interpreted_triton())
        for module in (*modules, gluon_helpers):
            for name in stand_ins.keys() & vars(module):
                stack.enter_context(mock.patch.object(module, name, stand_ins[name]))
        helpers = mock.patch.multiple(
            gluon_helpers,
            async_load=lambda target, pointers: target.store(tl.load(pointers)),
            atomic_add=lambda pointer, value, *args, sem: tl.atomic_add(
                *tl.broadcast(pointer, value), *args
            ),
            broadcast_to=lambda *args: tl.broadcast_to(*args),
            compare=lambda a, symbol, b: getattr(
                operator, gluon_helpers.COMPARISONS[symbol]
            )(a, b),
            full=lambda *args: tl.full(*args),
            reciprocal=lambda x: 1.0 / x,
            sync_threads=_nothing,
            tma_add=gpu.tma_add,
            tma_load=gpu.tma_load,
        )
        stack.enter_context(helpers)
        stack.enter_context(mock.patch.object(gluon, "jit", triton.jit))
        stack.enter_context(
            mock.patch.object(tl.block_type, "layout", None, create=True)
        )
        attribute = lambda constant, name: getattr(vars(constant).get("value"), name)
        stack.enter_context(
            mock.patch.object(tl.constexpr, "__getattr__", attribute, create=True)
        )
        # A module that was loaded for compiling cannot be interpreted, nor the reverse.
        PyCodeCache.cache_clear()
        stack.callback(PyCodeCache.cache_clear)
        yield gpu
