"""What became of a test, from pytest's reports of it."""

from dataclasses import dataclass
from typing import Any

from flexfork.testing.launch import SLOW_VARIABLE


@dataclass(frozen=True)
class Outcome:
    # passed, failed, error (outside the test's body), xfailed, skipped or slow.
    # A watched run adds waiting, started, crashed, hung and missing.
    kind: str
    message: str = ""


def is_slow(report: Any) -> bool:
    """Whether PyTorch's `slowTest` left the test out."""
    return bool(report.skipped) and f"run with {SLOW_VARIABLE}" in str(report.longrepr)


def after(report: Any, so_far: Outcome) -> Outcome:
    """A test has a report for its setup, its body, each subtest and its teardown."""
    if so_far.kind in ("failed", "error"):
        return so_far
    if report.failed:
        crash = getattr(report.longrepr, "reprcrash", None)
        message = crash.message if crash else str(report.longrepr)
        return Outcome("failed" if report.when == "call" else "error", message)
    if hasattr(report, "wasxfail") and report.skipped:
        return Outcome("xfailed")
    if report.skipped:
        reason = report.longrepr[-1] if isinstance(report.longrepr, tuple) else ""
        return Outcome("slow" if is_slow(report) else "skipped", reason)
    return Outcome("passed") if report.when == "call" else so_far
