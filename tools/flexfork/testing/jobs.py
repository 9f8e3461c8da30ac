"""Runs test processes side by side, and ends those that hang or are no longer wanted."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from flexfork.files import scratch_folder


HANG_SECONDS = 900.0

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class OutOfTime(Exception):
    """The deadline has passed, or the command is ending."""


@dataclass(frozen=True)
class Finished:
    status: int
    log: str
    hung: bool


@dataclass(frozen=True)
class Jobs:
    count: int = 1
    hang_seconds: float = HANG_SECONDS
    deadline: float = float("inf")  # by time.monotonic
    _ending: threading.Event = field(default_factory=threading.Event)

    @contextmanager
    def map(
        self, function: Callable[[_Item], _Result], items: Iterable[_Item]
    ) -> Iterator[Iterator[_Result]]:
        """The results, in order. An error or a signal in the block ends every job."""
        pool = ThreadPoolExecutor(self.count)
        try:
            yield pool.map(function, items)
        except BaseException:
            self._ending.set()
            raise
        finally:
            pool.shutdown(cancel_futures=True)

    def require_time(self) -> None:
        if self._ending.is_set() or time.monotonic() > self.deadline:
            raise OutOfTime

    def run(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        folder: Path,
        progress: Path | None = None,
    ) -> Finished:
        """A process hangs if `progress`, by default its output, stops growing."""
        # With CI set, PyTorch's tests want reporting packages and a list of disabled tests.
        env = {k: v for k, v in env.items() if k not in ("CI", "PYTEST_ADDOPTS")}
        with scratch_folder() as scratch, open(scratch / "log", "wb") as log:
            process = subprocess.Popen(
                command,
                cwd=folder,
                env=env | {"PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            try:
                hung = self._hangs(process, progress or scratch / "log")
            finally:
                # The whole group: ranks and compilers can outlive the test that began them.
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            text = (scratch / "log").read_text(errors="replace")
        return Finished(process.returncode, text, hung)

    def _hangs(self, process: subprocess.Popen[bytes], progress: Path) -> bool:
        size, since = 0, time.monotonic()
        while time.monotonic() - since < self.hang_seconds:
            self.require_time()
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.2)
                return False
            if size != (size := progress.stat().st_size):
                since = time.monotonic()
        return True
