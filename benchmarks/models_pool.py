"""The workers of models.py. They compile side by side, and are paused while one is timed."""

import itertools
import json
import os
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from typing import Any

from models_configs import Figures, Row, TURNS


class Worker:
    def __init__(
        self, command: Sequence[str], env: dict[str, str], rows: Sequence[Row]
    ) -> None:
        self.rows = rows
        self.log = tempfile.TemporaryFile("w+", errors="replace")
        self.process: Any = subprocess.Popen(
            [*command, json.dumps(rows)],
            env=env | {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            text=True,
            # Signals then reach its compilers too.
            preexec_fn=os.setpgrp,
        )
        # Spent warming up, without the pauses.
        self.seconds = 0.0
        # Empty until it is ready, or has failed.
        self.prepared: dict[Row, Figures] = {}

    def fileno(self) -> int:
        return self.process.stdout.fileno()

    def has_ended(self) -> bool:
        return self.process.returncode is not None

    def send(self, number: signal.Signals) -> None:
        if not self.has_ended():
            os.killpg(self.process.pid, number)

    def end(self) -> None:
        self.send(signal.SIGKILL)
        self.process.wait()
        with suppress(BrokenPipeError):
            self.process.stdin.close()
        self.process.stdout.close()
        self.log.close()

    def reply(self, timeout: float) -> Any:
        """Ends a worker that gives none, and returns an error."""
        error = "It ran out of time."
        if select.select([self], [], [], timeout)[0]:
            if (line := self.process.stdout.readline()).endswith("\n"):
                return json.loads(line)
            self.log.seek(0)
            error = f"It ended: {' '.join(self.log.read().split())[-400:]}"
        self.end()
        return {"error": error}

    def finish_warm_up(self) -> None:
        reply = self.reply(0)
        replies = [reply] * len(self.rows) if self.has_ended() else reply
        self.prepared = dict(zip(self.rows, replies))

    def measure(self, row: Row, turn: int, timeout: float) -> Figures:
        """Turn 0 builds the row's model, and the others time it."""
        if "error" in self.prepared[row]:
            return self.prepared[row]
        with suppress(BrokenPipeError):
            print(json.dumps([*row, turn]), file=self.process.stdin, flush=True)
        return self.prepared[row] | self.reply(timeout)


class Pool:
    def __init__(
        self,
        start: Callable[[str, list[Row]], Worker],
        jobs: int,
        compile_timeout: float,
        run_timeout: float,
    ) -> None:
        self.start, self.jobs = start, jobs
        self.compile_timeout, self.run_timeout = compile_timeout, run_timeout
        self.workers: dict[tuple[str, Row | None], Worker] = {}
        # These sides compile nothing, so one worker serves all their rows.
        self.shared = {"sdpa", "none"}

    def _keys(self, row: Row) -> list[tuple[str, Row | None]]:
        return [(side, None if side in self.shared else row) for side in row.sides()]

    def _compiling(self) -> list[Worker]:
        return [worker for worker in self.workers.values() if not worker.prepared]

    def _is_ready(self, row: Row) -> bool:
        return all(
            key in self.workers and self.workers[key].prepared
            for key in self._keys(row)
        )

    def _fill(self, rows: list[Row]) -> None:
        """Starts whole rows in order, and the first even if it exceeds the bound."""
        for row in rows:
            missing = [key for key in self._keys(row) if key not in self.workers]
            if row != rows[0] and len(self.workers) + len(missing) > self.jobs:
                return
            for side, own in missing:
                served = [own] if own else [x for x in rows if side in x.sides()]
                self.workers[side, own] = self.start(side, served)

    def _wait(self) -> None:
        compiling, start = self._compiling(), time.monotonic()
        left = self.compile_timeout - max(worker.seconds for worker in compiling)
        replied = select.select(compiling, [], [], max(left, 0))[0]
        waited = time.monotonic() - start
        for worker in compiling:
            worker.seconds += waited
            if worker in replied or worker.seconds >= self.compile_timeout:
                worker.finish_warm_up()
        for (side, own), worker in list(self.workers.items()):
            # Any of its rows may be at fault, so from now on each gets its own worker.
            if not own and worker.has_ended():
                self.shared.remove(side)
                del self.workers[side, own]

    def _measure(self, row: Row) -> dict[str, Figures]:
        paused = self._compiling()
        for worker in paused:
            worker.send(signal.SIGSTOP)
        sides: dict[str, Figures] = {}
        for turn, (side, own) in itertools.product(range(TURNS + 1), self._keys(row)):
            if turn == 0 or "error" not in sides[side]:
                worker = self.workers[side, own]
                sides[side] = worker.measure(row, turn, self.run_timeout)
        for worker in paused:
            worker.send(signal.SIGCONT)
        return sides

    def run(
        self, rows: Sequence[Row]
    ) -> Generator[tuple[Row, dict[str, Figures]], None, None]:
        """Yields each row's figures by side, as soon as its workers are ready."""
        left = list(dict.fromkeys(rows))
        # Rows that lacked memory beside paused warm-ups, and wait until there are none.
        large: set[Row] = set()
        try:
            while left:
                self._fill(left)
                is_alone = not self._compiling()
                allowed = [row for row in left if is_alone or row not in large]
                row = next(filter(self._is_ready, allowed), None)
                if row is None:
                    self._wait()
                    continue
                sides = self._measure(row)
                if not is_alone and any(x.get("lacked memory") for x in sides.values()):
                    large.add(row)
                else:
                    left.remove(row)
                    yield row, sides
                for key in self._keys(row):
                    if self.workers[key].has_ended() or (key[1] and row not in left):
                        self.workers.pop(key).end()
        finally:
            for worker in self.workers.values():
                worker.end()
