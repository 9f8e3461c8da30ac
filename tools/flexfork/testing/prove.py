"""Shows that a patch's tests fail without it and pass with it."""

import ast
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from flexfork.patching import patched_package
from flexfork.series import Patch, Series, TEST_HELPERS
from flexfork.testing.jobs import Jobs
from flexfork.testing.launch import cold_environment, require_packages
from flexfork.testing.watch import Plan, Run, watch_pytest
from flexfork.upstream import TorchFolder
from flexfork.view import patched_view


@dataclass(frozen=True)
class Verdict:
    holds: bool
    reason: str
    log: str = ""
    passed: tuple[str, ...] = ()  # as pytest names them


def _run(
    series: Series,
    installed: TorchFolder,
    files: Mapping[str, bytes],
    patch: Patch,
    jobs: Jobs,
    plan: Plan,
    *options: str,
) -> Run:
    require_packages("pytest", "expecttest", "numpy")
    jobs.require_time()
    # pytest's log capture would bury each failure under torch's empty trace records.
    arguments = ["-p", "no:logging", f"--rootdir={series.root}", *options]
    with patched_view(installed, files) as view, cold_environment(view) as env:
        return watch_pytest(
            jobs, arguments + patch.test_files(), env, series.root, plan
        )


def passes_in_full(
    series: Series, installed: TorchFolder, files: Mapping[str, bytes], patch: Patch
) -> bool:
    """Whether the patch's tests all run, and pass, on torch with those files."""
    run = _run(
        series, installed, files, patch, Jobs(), Plan(), "--exitfirst", "--tb=no"
    )
    kinds = {outcome.kind for outcome in run.outcomes.values()}
    return not run.status and kinds - {"slow"} == {"passed"}


def _is_empty(name: str, source: bytes) -> bool:
    if not name.endswith(".py"):
        return not source.strip()
    try:
        body = ast.parse(source).body
    except SyntaxError:
        return False
    only_text = all(
        isinstance(n, ast.Expr) and isinstance(n.value, ast.Constant) for n in body
    )
    return only_text and not name.endswith("/__init__.py")


def _run_without(
    series: Series, installed: TorchFolder, patch: Patch, jobs: Jobs
) -> Run:
    base = installed.base()
    files = patched_package(series, installed, series.stack(patch, base)[:-1])
    # Emptied and not removed, so that a test of their mere presence proves nothing.
    for name, source in patch.modules(base).items():
        files[name] = series.read(source) if name.startswith(TEST_HELPERS) else b""
    added = [
        line
        for name, (lines, _) in series.changes(patch, base).items()
        if name.startswith("torch/")
        for line in lines
    ]
    plan = Plan(
        first=patch.reproduction,
        new_names=sorted({*re.findall(r"\w+", "\n".join(added))}),
    )
    options = ("--continue-on-collection-errors", "--tb=line")
    return _run(series, installed, files, patch, jobs, plan, *options)


def prove(
    series: Series,
    installed: TorchFolder,
    patch: Patch,
    quick: bool = False,
    jobs: Jobs | None = None,
    known_to_pass: Collection[str] | None = None,
) -> Verdict:
    """`known_to_pass` comes from a passing run of all its tests, and saves another."""
    base, jobs = installed.base(), jobs or Jobs()
    for name, source in patch.modules(base).items():
        if _is_empty(name, series.read(source)):
            return Verdict(False, f"{source} is empty")

    def run_with(only: list[str] | None = None) -> tuple[Collection[str], str | None]:
        """The tests that passed, and the log if any failed."""
        if known_to_pass is not None:
            return known_to_pass, None
        files = patched_package(series, installed, series.stack(patch, base))
        run = _run(series, installed, files, patch, jobs, Plan(only))
        return run.tests("passed"), run.log if run.status else None

    if base in patch.fixed_upstream or patch.is_test_code:
        state = series.state(patch, base)
        passed, log = run_with()
        if log is not None or not passed:
            return Verdict(False, f"{state}, but its tests do not pass", log or "")
        return Verdict(True, f"{state}; {len(passed)} passed")

    without = _run_without(series, installed, patch, jobs)
    witnesses, missing = (
        without.tests("failed", "crashed", "hung"),
        without.tests("missing"),
    )
    if not witnesses and not missing:
        reason = (
            "no test fails without it (a skip or an error in setting up is no proof)"
        )
        return Verdict(False, reason, without.log)
    # One test cannot vouch for a module.
    is_enough = quick and witnesses and not patch.modules(base)
    passed, log = run_with(witnesses if is_enough else None)
    if log is not None:
        return Verdict(False, "its tests fail with it and its needs applied", log)
    changed = witnesses or missing
    if not any(
        test in changed or test.partition("::")[0] in changed for test in passed
    ):
        return Verdict(
            False, f"{changed[0]} fails without it, but does not run with it"
        )
    how = "new, so without it tests only miss a module, attribute or keyword"
    if witnesses:
        verb = {"failed": "fails", "crashed": "crashes", "hung": "hangs"}
        how = f"{witnesses[0].rpartition('::')[2]} {verb[without.outcomes[witnesses[0]].kind]} without it"
    return Verdict(True, f"{how}; {len(passed)} passed with it")
