"""The part of `flexfork test` and `flexfork prove` that runs inside pytest."""

import json
import re
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest


_IMPORT_FAILURE = re.compile(r"\b(ImportError|ModuleNotFoundError)\b")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("flexfork")
    group.addoption(
        "--flexfork-default", action="append", help="a test to run if none is named"
    )
    group.addoption("--flexfork-device", help="run only the tests of this device")
    group.addoption(
        "--flexfork-outcomes", type=Path, help="write each outcome to this JSON file"
    )
    group.addoption(
        "--flexfork-stop", action="store_true", help="stop at the first real failure"
    )


def pytest_configure(config: pytest.Config) -> None:
    if not config.getoption("file_or_dir"):
        config.args = config.getoption("flexfork_default")
    config.pluginmanager.register(_Tally(config))


def pytest_collection_modifyitems(
    config: pytest.Config, items: list[pytest.Item]
) -> None:
    wanted = config.getoption("flexfork_device")
    others = []
    for item in items:
        # PyTorch's device-type instantiation sets this attribute.
        device = getattr(getattr(item, "cls", None), "device_type", None)
        device = "cuda" if device == "cuda" else "cpu"
        item.user_properties.append(("device", device))
        if wanted not in (None, device):
            others.append(item)
    if others:
        config.hook.pytest_deselected(items=others)
        items[:] = [item for item in items if item not in others]


class _Tally:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.outcomes: dict[str, str] = {}
        self.on_cuda: set[str] = set()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item
    ) -> Generator[None, object, object]:
        result = yield
        if (
            self.config.getoption("flexfork_stop")
            and self.outcomes.get(item.nodeid) == "failed"
        ):
            item.session.shouldfail = "stopping at the first failure"
        return result

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.outcomes[report.nodeid] = "skipped" if report.skipped else "error"

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if ("device", "cuda") in report.user_properties:
            self.on_cuda.add(report.nodeid)
        if self.outcomes.get(report.nodeid) in ("failed", "error"):
            return
        if report.failed:
            crash = getattr(getattr(report.longrepr, "reprcrash", None), "message", "")
            is_real = report.when == "call" and not _IMPORT_FAILURE.search(crash)
            self.outcomes[report.nodeid] = "failed" if is_real else "error"
        elif report.skipped or report.when == "call":
            self.outcomes[report.nodeid] = report.outcome

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        skipped = {
            test for test, outcome in self.outcomes.items() if outcome == "skipped"
        }
        ran = {test for test in self.outcomes if "::" in test} - skipped
        terminalreporter.write_line(
            f"flexfork: {len(ran & self.on_cuda)} tests ran on CUDA and "
            f"{len(ran - self.on_cuda)} on the CPU; {len(skipped)} were skipped, "
            f"{len(skipped & self.on_cuda)} of them CUDA tests"
        )

    def pytest_sessionfinish(self) -> None:
        if path := self.config.getoption("flexfork_outcomes"):
            path.write_text(json.dumps(self.outcomes))
