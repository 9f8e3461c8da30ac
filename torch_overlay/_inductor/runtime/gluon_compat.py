"""Triton's and Gluon's names. Without Triton, modules of device code can be imported, but not run."""

from typing import Any


class _Absent:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self


try:
    import triton
    import triton.language as tl
    from triton._C.libtriton import ir
    from triton.experimental import gluon
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.language._core import builtin
    from triton.experimental.gluon.language.nvidia.hopper import (
        async_copy,
        fence_async_shared,
        mbarrier,
        tma,
        warpgroup_mma,
        warpgroup_mma_wait,
    )
except ImportError:
    triton = tl = ir = gluon = gl = builtin = async_copy = mbarrier = tma = _Absent()
    fence_async_shared = warpgroup_mma = warpgroup_mma_wait = _Absent()


__all__ = [
    "async_copy",
    "builtin",
    "fence_async_shared",
    "gl",
    "gluon",
    "ir",
    "mbarrier",
    "tl",
    "tma",
    "triton",
    "warpgroup_mma",
    "warpgroup_mma_wait",
]
