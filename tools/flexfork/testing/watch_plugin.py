"""The part of `watch_pytest` that runs inside pytest."""

import json
import re
import zlib
from collections.abc import Generator
from pathlib import Path

import pytest

from flexfork.testing.outcomes import after, Outcome
from flexfork.testing.watch import OUTCOMES_FILE, Plan, PLAN_FILE


_IMPORT_FAILURE = re.compile(r"\b(ImportError|ModuleNotFoundError)\b")
_ABSENT_NAME = re.compile(
    r"(?:no attribute|not have the attribute|unexpected keyword argument|NameError: name) "
    r"\W*(\w+)|config\.(?:\w+\.)*(\w+) does not exist"
)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--flexfork-watch", help="the folder of the plan and the outcomes")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Watch(Path(config.getoption("flexfork_watch"))))


class _Watch:
    def __init__(self, folder: Path) -> None:
        self.plan = Plan(**json.loads((folder / PLAN_FILE).read_text()))
        self.log = folder / OUTCOMES_FILE
        self.current = Outcome("started")

    def _is_missing(self, outcome: Outcome) -> bool:
        if self.plan.new_names is None or outcome.kind not in ("failed", "error"):
            return False
        absent = map("".join, _ABSENT_NAME.findall(outcome.message))
        is_new = not set(absent).isdisjoint(self.plan.new_names)
        return is_new or bool(_IMPORT_FAILURE.search(outcome.message))

    def _write(self, outcome: Outcome, *tests: str) -> str:
        kind = "missing" if self._is_missing(outcome) else outcome.kind
        with self.log.open("a") as log:
            log.writelines(f"{json.dumps([t, kind, outcome.message])}\n" for t in tests)
        return kind

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._write(after(report, self.current), report.nodeid)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        plan = self.plan
        only = None if plan.only is None else set(plan.only)
        items[:] = [
            item
            for item in items
            if (only is None or item.nodeid in only)
            and zlib.crc32(item.nodeid.encode()) % plan.shards == plan.shard
        ]
        items.sort(key=lambda item: not item.name.startswith(plan.first))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._write(Outcome("waiting"), *(item.nodeid for item in session.items))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item
    ) -> Generator[None, object, object]:
        self.current = Outcome("started")
        self._write(self.current, item.nodeid)
        result = yield
        kind = self._write(self.current, item.nodeid)
        if kind == "failed" and self.plan.new_names is not None:
            item.session.shouldfail = "stopping at the first failure"
        return result

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.current = after(report, self.current)
