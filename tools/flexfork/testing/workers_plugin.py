"""Spreads `flexfork test` over the cores, and lets its tests share compiled kernels."""

import gc
import itertools
import math
import os
import sys
import tempfile
from collections.abc import Generator

import pytest

from flexfork.testing.durations import Durations
from flexfork.testing.pytest_plugin import device_of


# A worker takes about half as long to start.
_LEAST_SECONDS_A_WORKER = 30


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("flexfork")
    group.addoption("--flexfork-workers", type=int, default=1, help="at most so many")
    group.addoption("--flexfork-gpu", action="store_true", help="CUDA tests will run")


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    option = config.option
    if hasattr(option, "numprocesses") and not hasattr(config, "workerinput"):
        needs_terminal = option.usepdb or option.trace or option.capture == "no"
        if option.numprocesses is None and not option.tx and not needs_terminal:
            seconds = Durations(config.rootpath).of_arguments(
                option.file_or_dir or option.flexfork_default or [],
                "cuda" if option.flexfork_gpu else "cpu",
            )
            wanted = math.ceil(seconds / _LEAST_SECONDS_A_WORKER)
            if (workers := min(wanted, option.flexfork_workers)) > 1:
                option.numprocesses = workers
        # In batches, the long tests would all go to the first worker.
        option.maxschedchunk = option.maxschedchunk or 1
    return (yield)


def longest_first(seconds: list[float], workers: int) -> list[int]:
    """An order for the tests. Each worker is dealt two at the start: a long and a short."""
    order = sorted(range(len(seconds)), key=lambda index: -seconds[index])
    if len(order) < 2 * workers:
        return order
    pairs = zip(order[:workers], order[-workers:])
    return [*itertools.chain(*pairs), *order[workers:-workers]]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(
    config: pytest.Config, items: list[pytest.Item]
) -> None:
    if hasattr(config, "workerinput"):
        durations = Durations(config.rootpath)
        seconds = [durations.of_test(item.nodeid, device_of(item)) for item in items]
        order = longest_first(seconds, config.workerinput["workercount"])
        items[:] = [items[index] for index in order]


def pytest_collection_finish() -> None:
    # The collector would walk all of torch's modules again and again.
    gc.freeze()


def pytest_sessionstart() -> None:
    # Inductor's TestCase would give each test an empty cache for Triton too.
    os.environ["INDUCTOR_TEST_DISABLE_FRESH_CACHE"] = "1"


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup() -> None:
    """A cached graph would spare a test the passes that it watches or mocks.

    So each has its own folder for Inductor, and shares only binaries: Triton's, which are
    named by their source, and those of compiler_cache.py.
    """
    caches = os.path.dirname(os.environ["TRITON_CACHE_DIR"])
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(dir=caches)
    if utils := sys.modules.get("torch._inductor.utils"):
        utils.clear_caches()
