"""Runs the tests of a PyTorch checkout on stock and on patched torch."""

import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from flexfork.errors import FlexforkError
from flexfork.files import scratch_folder
from flexfork.patching import patched_package
from flexfork.series import Patch, Series
from flexfork.testing.comparison import Comparison, differences, FileResult
from flexfork.testing.jobs import Jobs
from flexfork.testing.launch import cold_environment, require_packages, write_bytecode
from flexfork.testing.outcomes import Outcome
from flexfork.testing.watch import Plan, watch_pytest
from flexfork.upstream import TorchFolder
from flexfork.view import patched_view


_DEFAULT_PATHS = ["test/inductor", "test/distributed"]
# The wheel has these, and some tests put the checkout's root on the path.
_BUILT_PACKAGES = ("torch", "torchgen", "functorch")
_RERUNS = 2
_DEVICE_VARIABLES = {
    "cpu": {"CUDA_VISIBLE_DEVICES": ""},
    "cuda": {"PYTORCH_TESTING_DEVICE_ONLY_FOR": "cuda"},
}


def require_checkout_of(checkout: Path, base: str) -> None:
    if not (checkout / "version.txt").is_file() or not (checkout / "test").is_dir():
        raise FlexforkError(
            f"{checkout} is not a PyTorch checkout. Name the folder that holds version.txt and test/."
        )
    version = (checkout / "version.txt").read_text().strip()
    if version.split(".")[:2] != base.split(".")[:2]:
        raise FlexforkError(
            f"{checkout} has the tests of torch {version}, but torch {base} is installed. "
            f"Run `git checkout v{base}` there."
        )


def _files_at(name: str, checkout: Path, tests: Path) -> list[Path]:
    for root in (checkout, tests, Path.cwd()):
        path = (root / name).resolve()
        if path.exists() and path.is_relative_to(tests):
            return [path] if path.is_file() else [*path.rglob("test_*.py")]
    return []


def find_test_files(checkout: Path, paths: Sequence[str]) -> list[str]:
    """As paths from the checkout's root, the largest first."""
    tests = (checkout / "test").resolve()
    files: set[Path] = set()
    for names in [[path] for path in paths] or [_DEFAULT_PATHS]:
        found = [file for name in names for file in _files_at(name, checkout, tests)]
        if not found:
            raise FlexforkError(
                f"{' or '.join(names)} names no test file in {tests}. Name a file or a folder "
                "there, and choose among its tests with -k."
            )
        files.update(found)
    ordered = sorted(files, key=lambda path: (-path.stat().st_size, path))
    return [f"test/{path.relative_to(tests)}" for path in ordered]


@contextmanager
def _mirror(checkout: Path) -> Iterator[Path]:
    """The checkout without torch's sources, and with a test/ that tests may write in."""
    with scratch_folder() as mirror:
        for entry in checkout.resolve().iterdir():
            if entry.name == "test":
                shutil.copytree(entry, mirror / "test", symlinks=True)
            elif entry.name.partition(".")[0] not in ("", *_BUILT_PACKAGES):
                (mirror / entry.name).symlink_to(entry)
        yield mirror


@dataclass(frozen=True)
class _Side:
    view: Path
    mirror: Path
    jobs: Jobs
    variables: Mapping[str, str]
    pytest_arguments: Sequence[str]

    def run(self, file: str, plan: Plan) -> FileResult:
        """After a crash or a hang, a new process takes the tests that were waiting."""
        outcomes: dict[str, Outcome] = {}
        arguments = [
            f"--rootdir={self.mirror}",
            *self.pytest_arguments,
            str(self.mirror / file),
        ]
        while True:
            # Some of PyTorch's tests are about autotuning.
            with cold_environment(self.view, autotune=True) as env:
                env |= self.variables
                run = watch_pytest(
                    self.jobs, arguments, env, self.mirror / "test", plan
                )
            outcomes |= run.outcomes
            waiting = run.tests("waiting")
            if not run.outcomes and run.status != 5:  # 5 is pytest's "no tests"
                outcomes[file] = Outcome("error", run.log or f"status {run.status}")
            if len(waiting) in (0, len(run.outcomes)):
                return outcomes
            plan = replace(plan, only=waiting)


def _first_pass(
    sides: Sequence[_Side], files: Sequence[str], jobs: Jobs
) -> dict[str, list[FileResult]]:
    shards = max(1, jobs.count // (len(sides) * len(files)))
    tasks = [
        (f, s, side) for f in files for s in range(shards) for side in range(len(sides))
    ]
    results: dict[str, list[FileResult]] = {file: [{} for _ in sides] for file in files}

    def run(task: tuple[str, int, int]) -> FileResult:
        file, shard, side = task
        return sides[side].run(file, Plan(shard=shard, shards=shards))

    with jobs.map(run, tasks) as done:
        for (file, shard, side), outcomes in zip(tasks, done):
            results[file][side] |= outcomes
            if (shard, side) == (shards - 1, len(sides) - 1):
                count = len(differences(*results[file]))
                print(f"Ran {file}; differences: {count}", file=sys.stderr)
    return results


def compare_upstream(
    series: Series,
    installed: TorchFolder,
    patches: Sequence[Patch],
    checkout: Path,
    files: Sequence[str],
    device: str | None,
    pytest_arguments: Sequence[str],
    jobs: Jobs,
) -> Comparison:
    require_packages("pytest", "expecttest", "numpy")
    comparison = Comparison(checkout, patches, installed.base())
    variables = _DEVICE_VARIABLES.get(device or "", {})
    with ExitStack() as stack:
        sides = []
        for changed in ({}, patched_package(series, installed, patches)):
            view = stack.enter_context(patched_view(installed, changed))
            write_bytecode(view, changed)
            mirror = stack.enter_context(_mirror(checkout))
            sides.append(_Side(view, mirror, jobs, variables, pytest_arguments))
        for file, (stock, patched) in sorted(_first_pass(sides, files, jobs).items()):
            suspects = comparison.add_file(file, stock, patched)
            # One process at a time, since tests that want a port or a whole GPU can collide.
            steady = suspects
            for _ in range(_RERUNS):
                if steady:
                    print(f"Running {len(steady)} of {file} again", file=sys.stderr)
                    again = differences(
                        *(side.run(file, Plan(steady)) for side in sides)
                    )
                    steady = [test for test in steady if test in again]
            comparison.add_suspects(file, suspects, steady, patched)
    return comparison
