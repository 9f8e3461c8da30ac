"""Runs the patches' tests with pytest."""

import json
import sys
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from flexfork.errors import FlexforkError
from flexfork.files import scratch_folder
from flexfork.patching import patched_package
from flexfork.series import Patch, Series, TEST_HELPERS
from flexfork.testing.changed import Changes
from flexfork.testing.cuda_record import kernels_in, record_cuda_pass
from flexfork.testing.launch import (
    cold_environment,
    pytest_environment as pytest_environment,
    require_packages,
    write_bytecode,
)
from flexfork.testing.machine import find_gpu, worker_limit
from flexfork.upstream import TorchFolder
from flexfork.view import patched_view, run_to_end


@dataclass(frozen=True)
class _Subject:
    files: dict[str, bytes]  # what a view changes in the installed torch
    patches: list[Patch]  # those whose tests can run


def _say(text: str) -> None:
    print(text, file=sys.stderr)


def pytest_command(series: Series, default_tests: Sequence[str]) -> list[str]:
    require_packages("pytest", "expecttest", "numpy")
    command = [sys.executable, "-m", "pytest", "-p", "flexfork.testing.pytest_plugin"]
    # pytest's log capture would bury each failure under torch's empty trace records.
    command += ["-p", "no:logging", f"--rootdir={series.root}"]
    if not series.is_checkout:
        command += ["-p", "no:cacheprovider"]
    return command + [
        f"--flexfork-default={series.root / test}" for test in default_tests
    ]


def _resolved(series: Series, argument: str) -> str:
    """Lets `test/inductor` name the shipped tests from any folder."""
    path = argument.partition("::")[0]
    is_shipped = path.partition("/")[0] == "test" and (series.root / path).exists()
    return (
        f"{series.root}/{argument}"
        if is_shipped and not Path(path).exists()
        else argument
    )


def _on_stock(series: Series, installed: TorchFolder, patches: list[Patch]) -> _Subject:
    base = installed.require_stock(series)
    stacks = {need.name for patch in patches for need in series.stack(patch, base)}
    applied = series.select([*stacks, *(patch.name for patch in patches)])
    files = patched_package(series, installed, applied)
    _say(f"Testing a patched view of torch {installed.version()}")
    return _Subject(files, patches)


def _on_wheel(
    series: Series,
    installed: TorchFolder,
    applied: Collection[str],
    patches: list[Patch],
    is_by_name: bool,
) -> _Subject:
    """A wheel lacks what only tests need. Helpers can be supplied, but features cannot."""
    base = installed.base()
    _say(f"Testing the installed torch {installed.version()} as it is")

    def is_lacking(patch: Patch) -> bool:
        needs_applying = not patch.is_test_code and base not in patch.fixed_upstream
        return needs_applying and not patch.is_among(applied)

    if absent := [patch.name for patch in patches if is_lacking(patch)]:
        _say(f"It lacks these patches: {', '.join(absent)}")
    runnable = []
    for patch in patches:
        lacking = [p.name for p in series.tested_with([patch]) if is_lacking(p)]
        if not lacking or (is_by_name and is_lacking(patch)):
            runnable.append(patch)
        elif not is_lacking(patch):
            _say(
                f"Left out: the tests of {patch.name}, which need {', '.join(lacking)}"
            )
    helpers = {
        name: series.read(source)
        for patch in series.patches
        for name, source in patch.modules(base).items()
        if name.startswith(TEST_HELPERS)
    }
    files = {
        name: text for name, text in helpers.items() if installed.read(name) != text
    }
    if files:
        _say(f"A view of it supplies {len(files)} test helpers")
    return _Subject(files, runnable)


def run_suites(
    series: Series,
    installed: TorchFolder,
    only: Sequence[str] | None,
    device: str | None,
    pytest_arguments: Sequence[str],
    changes: Changes | None = None,
    autotune: bool = False,
) -> int:
    patches = series.select(only)
    if stamp := installed.stamp():
        subject = _on_wheel(series, installed, stamp.patches, patches, only is not None)
    else:
        subject = _on_stock(series, installed, patches)
    chosen = subject.patches
    if changes:
        chosen = [p for p in chosen if p in changes.touched + changes.dependents]
    tests = [test for patch in chosen for test in patch.test_files()]
    is_whole = len(chosen) == len(series.patches) and only is None
    if only is None and (changes is None or changes.tool):
        tests += ["test/tools"] if (series.root / "test/tools").is_dir() else []
    if not tests and changes:
        return 0
    if not tests:
        raise FlexforkError(
            "no test can run on this torch. Install a wheel with more patches."
        )

    with ExitStack() as stack:
        views = []
        if subject.files:
            views.append(stack.enter_context(patched_view(installed, subject.files)))
            write_bytecode(views[0], subject.files)
        torch = TorchFolder(views[0]) if views else installed
        env = stack.enter_context(cold_environment(*views, autotune=autotune))
        command = pytest_command(series, tests)
        gpu = find_gpu(env, device)
        command += ["-p", "flexfork.testing.workers_plugin"]
        command += [f"--flexfork-workers={worker_limit(gpu)}"]
        command += ["--flexfork-gpu"] if gpu else []
        command += [f"--flexfork-device={device}"] if device else []
        counts_file = stack.enter_context(scratch_folder()) / "counts.json"
        kernels = ""
        if device == "cuda" and is_whole and torch.base() in series.bases:
            kernels = kernels_in(series, torch)
            command.append(f"--flexfork-whole={counts_file}")
        status = run_to_end(
            command + [_resolved(series, a) for a in pytest_arguments], env
        )
        if gpu and not status and counts_file.exists():
            if (counts := json.loads(counts_file.read_text())).get("ran"):
                record_cuda_pass(series, torch, kernels, gpu, counts)
        return status
