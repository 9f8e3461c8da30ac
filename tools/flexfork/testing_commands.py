"""The commands that run tests."""

import os
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from flexfork.errors import FlexforkError
from flexfork.series import Patch, Series
from flexfork.testing.changed import find_changes
from flexfork.testing.jobs import HANG_SECONDS, Jobs, OutOfTime
from flexfork.testing.launch import pytest_environment, require_packages, SLOW_VARIABLE
from flexfork.testing.machine import find_gpu, worker_limit
from flexfork.testing.prove import prove, Verdict
from flexfork.testing.suites import run_suites
from flexfork.testing.upstream_suites import (
    compare_upstream,
    find_test_files,
    require_checkout_of,
)
from flexfork.upstream import require_installed
from flexfork.upstreaming.certify import certify, Record, rotated
from flexfork.upstreaming.export import export_base
from flexfork.upstreaming.verify import verify


# How many patches of the record an audit checks again, whatever the time.
AUDITED = 3


def _take_slow(args: Namespace) -> None:
    if args.slow:
        os.environ[SLOW_VARIABLE] = "1"


def _jobs(
    workers: int | None, hang_seconds: float | None, device: str | None = None
) -> Jobs:
    gpu = find_gpu(pytest_environment(), device)
    count = worker_limit(gpu) if workers is None else max(1, workers)
    return Jobs(count, hang_seconds or HANG_SECONDS)


def _test_upstream(series: Series, args: Namespace) -> int:
    checkout, paths = Path(args.upstream[0]), args.upstream[1:]
    parser = ArgumentParser(
        "flexfork test --upstream", add_help=False, allow_abbrev=False
    )
    parser.add_argument(
        "-n", "--numprocesses", type=lambda n: None if n == "auto" else int(n)
    )
    ours, pytest_arguments = parser.parse_known_args(args.rest)
    for word in pytest_arguments:
        if not word.startswith("-") and (word.startswith("test/") or ".py" in word):
            raise FlexforkError(
                f"put {word} right after the checkout: --upstream CHECKOUT PATH..."
            )
    installed = require_installed(series)
    if not installed.read("torch/version.py"):
        raise FlexforkError(
            f"the sources in {installed.location} hide the built torch. "
            "Run this in another folder, and take that one off PYTHONPATH."
        )
    require_checkout_of(checkout, installed.require_stock(series))
    comparison = compare_upstream(
        series,
        installed,
        series.select(args.only),
        checkout,
        find_test_files(checkout, paths),
        args.device,
        pytest_arguments,
        _jobs(ours.numprocesses, args.hang_seconds, args.device),
    )
    print(*comparison.report(), sep="\n")
    return 0 if comparison.holds else 1


def test_command(series: Series, args: Namespace) -> int:
    _take_slow(args)
    wants_changes = args.changed or args.since is not None
    if args.upstream:
        if wants_changes:
            raise FlexforkError(
                "--upstream does not go with --changed. Choose patches with --only."
            )
        return _test_upstream(series, args)
    if args.hang_seconds:
        raise FlexforkError("--hang-seconds goes with --upstream.")
    changes = find_changes(series, args.since) if wants_changes else None
    if changes:
        print(changes, flush=True)
    installed = require_installed(series)
    return run_suites(
        series, installed, args.only, args.device, args.rest, changes, args.autotune
    )


def _report(
    patches: Sequence[Patch], judge: Callable[[Patch], Verdict], bad: str, jobs: Jobs
) -> tuple[int, list[str]]:
    """The exit status, and the patches for which there was no time."""

    def in_time(patch: Patch) -> Verdict | None:
        try:
            return judge(patch)
        except OutOfTime:
            return None

    status, late = 0, []
    with jobs.map(in_time, patches) as verdicts:
        for patch, verdict in zip(patches, verdicts):
            if verdict is None:
                late.append(patch.name)
                continue
            label = "ok" if verdict.holds else bad
            if verdict.log:
                print(verdict.log.removesuffix("\n"))
            print(f"{label}: {patch.name}: {verdict.reason}", flush=True)
            status |= not verdict.holds
    return status, late


def prove_command(series: Series, args: Namespace) -> int:
    _take_slow(args)
    patches = [series.named(name) for name in args.patches] or series.patches
    installed = require_installed(series)
    installed.require_stock(series)
    jobs = _jobs(args.workers, args.hang_seconds)
    judge = lambda patch: prove(series, installed, patch, args.quick, jobs)
    return _report(patches, judge, "NOT PROVED", jobs)[0]


def verify_command(series: Series, args: Namespace) -> int:
    _take_slow(args)
    installed = require_installed(series)
    base = installed.require_stock(series)
    patches = [series.named(name) for name in args.patches]
    for patch in patches:
        export_base(series, patch, base)
    if not patches:
        patches = [p for p in series.patches if series.open_bases(p)[:1] == [base]]
        if others := len(series.patches) - len(patches):
            print(f"{others} patches are exported for another base than {base}")
    jobs = _jobs(args.workers, args.hang_seconds)
    judge = lambda patch: verify(series, installed, patch, args.reproduction, jobs)
    return _report(patches, judge, "FAILED", jobs)[0]


def _audit(
    series: Series, record: Record, jobs: Jobs, turn: int, seconds: float | None
) -> int:
    """Writes nothing. Only patches that are themselves unchanged may wait for another run."""
    installed = require_installed(series)
    changed, disturbed = record.differences()
    share = rotated(record.open_patches, turn * AUDITED)[:AUDITED]
    changed = [patch for patch in changed if patch not in share]
    disturbed = [patch for patch in rotated(disturbed, turn) if patch not in share]
    groups = {
        f"The turn of {turn}": share,
        f"Changed since {record.path} was written": changed,
        "Unchanged, but their stacks changed": disturbed,
    }
    for title, patches in groups.items():
        print(f"{title}: {', '.join(p.name for p in patches) or 'none'}", flush=True)
    timed = (
        jobs if seconds is None else replace(jobs, deadline=time.monotonic() + seconds)
    )
    judge = lambda p: certify(series, installed, p, jobs if p in share else timed)
    chosen = share + changed + disturbed
    status, late = _report(chosen, judge, "FAILED", jobs)
    print(
        f"Covered {len(chosen) - len(late)} of the {len(record.open_patches)} patches open on {record.base}"
    )
    remedy = (
        f"With torch {record.base}, run `flexfork certify` and commit {record.path}."
    )
    if unproved := [patch.name for patch in changed if patch.name in late]:
        print(
            f"FAILED: no time for these changed patches: {', '.join(unproved)}. {remedy}"
        )
    if waiting := [name for name in late if name not in unproved]:
        print(
            f"No time for these, whose stacks changed: {', '.join(waiting)}. {remedy}"
        )
    return 1 if status or unproved else 0


def certify_command(series: Series, args: Namespace) -> int:
    _take_slow(args)
    require_packages("pytest", "expecttest", "numpy")
    installed = require_installed(series)
    record = Record(series, installed.require_stock(series))
    jobs = _jobs(args.workers, args.hang_seconds)
    if args.audit is not None:
        if args.patches:
            raise FlexforkError("--audit chooses the patches itself. Name none.")
        return _audit(series, record, jobs, args.audit, args.seconds)
    if args.seconds is not None:
        raise FlexforkError("--seconds goes with --audit.")
    series.require_checkout()
    patches = [series.named(name) for name in args.patches]
    for patch in patches:
        export_base(series, patch, record.base)
    if not patches:
        changed, disturbed = record.differences()
        patches = changed + disturbed
        recorded = len(record.open_patches) - len(patches)
        print(
            f"{len(patches)} patches to certify; {recorded} are as {record.path} has them",
            flush=True,
        )
    judge = lambda patch: record.certify(installed, patch, jobs)
    return _report(patches, judge, "FAILED", jobs)[0]
