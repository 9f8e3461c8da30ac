"""The part of `flexfork test` that chooses and counts the tests, inside pytest."""

import json
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import pytest

from flexfork.testing.durations import record_durations
from flexfork.testing.outcomes import after, is_slow, Outcome


# pytest's options that leave tests out.
_NARROWING = (
    "file_or_dir keyword markexpr deselect ignore ignore_glob lf stepwise "
    "collectonly setuponly setupplan"
).split()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("flexfork")
    group.addoption(
        "--flexfork-default", action="append", help="a test to run if none is named"
    )
    group.addoption("--flexfork-device", help="run only the tests of this device")
    group.addoption(
        "--flexfork-whole", help="count the CUDA tests in this file, if all were chosen"
    )
    group.addoption(
        "--record-durations",
        action="store_true",
        help="note the long tests in records/, so that later runs start them first",
    )


def _is_whole(config: pytest.Config) -> bool:
    return not any(config.getoption(name, None) for name in _NARROWING)


def pytest_configure(config: pytest.Config) -> None:
    if not config.getoption("file_or_dir"):
        config.args = config.getoption("flexfork_default")
    if not hasattr(config, "workerinput"):
        if config.getoption("record_durations") and not _is_whole(config):
            raise pytest.UsageError("--record-durations needs a run of all the tests.")
        config.pluginmanager.register(_Tally(config))


def device_of(item: pytest.Item) -> str:
    # PyTorch's device-type instantiation sets this attribute.
    device = getattr(getattr(item, "cls", None), "device_type", None)
    return "cuda" if device == "cuda" else "cpu"


def pytest_collection_modifyitems(
    config: pytest.Config, items: list[pytest.Item]
) -> None:
    for item in items:
        item.user_properties.append(("device", device_of(item)))
    if wanted := config.getoption("flexfork_device"):
        if others := [item for item in items if device_of(item) != wanted]:
            config.hook.pytest_deselected(items=others)
        items[:] = [item for item in items if device_of(item) == wanted]


@pytest.hookimpl(tryfirst=True)
def pytest_report_teststatus(report: Any) -> tuple[str, str, str] | None:
    return ("slow", "-", "SLOW") if is_slow(report) else None


class _Tally:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.outcomes: dict[tuple[str, str], Outcome] = defaultdict(lambda: Outcome(""))
        self.seconds: dict[str, dict[str, float]] = defaultdict(dict)

    def _counts(self, device: str) -> Counter[str]:
        kinds = (o.kind for (on, _), o in self.outcomes.items() if on == device)
        return Counter(kind if kind in ("skipped", "slow") else "ran" for kind in kinds)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.skipped:
            self.outcomes["cpu", report.nodeid] = Outcome("skipped")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        device = "cuda" if ("device", "cuda") in report.user_properties else "cpu"
        key = device, report.nodeid
        self.outcomes[key] = after(report, self.outcomes[key])
        if report.when == "call":
            self.seconds[device][report.nodeid] = report.duration

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        cuda, cpu = self._counts("cuda"), self._counts("cpu")
        slow = cuda["slow"] + cpu["slow"]
        terminalreporter.write_line(
            f"flexfork: {cuda['ran']} tests ran on CUDA and {cpu['ran']} on the CPU; "
            f"{cuda['skipped'] + cpu['skipped']} were skipped, "
            f"{cuda['skipped']} of them CUDA tests"
            + (f"; {slow} slow ones were left out, which --slow runs" if slow else "")
        )

    def pytest_sessionfinish(self) -> None:
        if (path := self.config.getoption("flexfork_whole")) and _is_whole(self.config):
            Path(path).write_text(json.dumps(self._counts("cuda")))
        if self.config.getoption("record_durations"):
            for device, seconds in self.seconds.items():
                record_durations(self.config.rootpath, device, seconds)
