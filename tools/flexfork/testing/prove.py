"""Shows that a patch's tests fail without it and pass with it."""

import json
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from flexfork.files import scratch_folder
from flexfork.patching import patched_package
from flexfork.series import Patch, Series
from flexfork.testing.suites import pytest_command, pytest_environment
from flexfork.upstream import TorchFolder
from flexfork.view import patched_view


@dataclass(frozen=True)
class Verdict:
    holds: bool
    reason: str
    log: str = ""


@dataclass(frozen=True)
class _Run:
    status: int
    outcomes: dict[str, str]
    log: str

    def tests(self, outcome: str) -> list[str]:
        return [test for test, seen in self.outcomes.items() if seen == outcome]


def _run(
    series: Series,
    installed: TorchFolder,
    files: Mapping[str, bytes],
    tests: Sequence[str],
    *options: str,
) -> _Run:
    with scratch_folder() as scratch, patched_view(installed, files) as view:
        report = scratch / "outcomes.json"
        done = subprocess.run(
            [
                *pytest_command(series, tests),
                f"--flexfork-outcomes={report}",
                "-q",
                *options,
            ],
            env=pytest_environment(view),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        outcomes = json.loads(report.read_text()) if report.exists() else {}
    return _Run(done.returncode, outcomes, done.stdout)


def passes_in_full(
    series: Series, installed: TorchFolder, files: Mapping[str, bytes], patch: Patch
) -> bool:
    """Whether the patch's tests all run, and pass, on torch with those files."""
    run = _run(series, installed, files, patch.test_files(), "--exitfirst", "--tb=no")
    return not run.status and set(run.outcomes.values()) == {"passed"}


def prove(
    series: Series, installed: TorchFolder, patch: Patch, quick: bool = False
) -> Verdict:
    """With `quick`, only the test that failed without the patch runs with it."""
    tests = patch.test_files()

    def run_with(applied: Sequence[str], tests: Sequence[str], *options: str) -> _Run:
        patches = series.select([*applied, *patch.test_needs])
        files = patched_package(series, installed, patches)
        return _run(series, installed, files, tests, *options)

    if installed.base() in patch.fixed_upstream or patch.is_test_code:
        state = series.state(patch, installed.base())
        if quick:
            return Verdict(True, f"{state}; not run")
        run = run_with([patch.name], tests)
        if run.status or not run.tests("passed"):
            return Verdict(False, f"{state}, but its tests do not pass", run.log)
        return Verdict(True, f"{state}; {len(run.tests('passed'))} passed")

    options = ("--flexfork-stop", "--continue-on-collection-errors", "--tb=line")
    without = run_with(patch.needs, tests, *options)
    if not without.tests("failed"):
        reason = "no test fails without it (an import error or a skip is no proof)"
        return Verdict(False, reason, without.log)
    witness = without.tests("failed")[0]
    run = run_with([patch.name], [witness] if quick else tests)
    if run.status:
        return Verdict(False, "its tests fail with it and its needs applied", run.log)
    if witness not in run.tests("passed"):
        return Verdict(
            False, f"{witness} fails without it, but does not run with it", run.log
        )
    name = witness.rpartition("::")[2]
    return Verdict(
        True, f"{name} fails without it; {len(run.tests('passed'))} passed with it"
    )
