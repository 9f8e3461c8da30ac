"""Does with an export what a maintainer would: `git am`, then the description's commands."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from flexfork.files import scratch_folder
from flexfork.git import create_repository, git, GitError
from flexfork.patching import pristine_inputs
from flexfork.series import Patch, Series
from flexfork.testing.jobs import Finished, Jobs
from flexfork.testing.launch import cold_environment, require_packages
from flexfork.testing.prove import Verdict
from flexfork.upstream import TorchFolder
from flexfork.upstreaming.description import reproduction, REVERT
from flexfork.upstreaming.export import export, NO_AUTHOR
from flexfork.view import patched_view


# A subtest's line is indented, and does not count.
_NOT_RUN = re.compile(r"""(?m)^(?! ).*(skipped (['"]).*\2|expected failure)$""")


@contextmanager
def _tree_after_am(
    series: Series, installed: TorchFolder, patch: Patch
) -> Iterator[Path]:
    stack = series.stack(patch, installed.base())
    edited = pristine_inputs(series, installed, stack)
    with scratch_folder() as scratch, patched_view(installed, edited) as tree:
        mails = export(series, installed, patch, scratch / "export", NO_AUTHOR)
        # All of stock torch is there. Tracking the rest as well would only cost time.
        create_repository(tree, "stock", list(edited))
        git(tree, "am", "--whitespace=error", *map(str, mails))
        yield tree


def _run(tree: Path, jobs: Jobs, test_file: str, *options: str) -> Finished:
    """Runs a test file as a script."""
    with cold_environment(tree) as env:
        return jobs.run([sys.executable, test_file, "-v", *options], env, tree)


def _passed(test_file: str, log: str) -> list[str]:
    """From unittest's log of a run that succeeded. Tests may print between its words."""
    heads = list(re.finditer(r"^(test.*?) \(\S*?(\w+)\.\1\)", log, re.MULTILINE))
    ends = [*(head.start() for head in heads[1:]), len(log)]
    if not re.search(r"^Ran \d+ tests? in ", log, re.MULTILINE):
        return []
    return [
        f"{test_file}::{head[2]}::{head[1]}"
        for head, end in zip(heads, ends)
        if not _NOT_RUN.search(log, head.start(), end)
    ]


def _tests_pass(tree: Path, patch: Patch, jobs: Jobs) -> Verdict:
    passed: list[str] = []
    for test_file in patch.test_files():
        done = _run(tree, jobs, test_file)
        tests = _passed(test_file, done.log)
        if done.status or not tests:
            fault = "hangs" if done.hung else "fails" if done.status else "runs no test"
            return Verdict(False, f"`python {test_file}` {fault}", done.log)
        passed += tests
    return Verdict(True, f"{len(passed)} passed", passed=tuple(passed))


def _reproduction_fails(
    tree: Path, series: Series, patch: Patch, jobs: Jobs
) -> Verdict:
    test = reproduction(series, patch)
    if test is None:
        return Verdict(True, "it has no reproduction")
    git(tree, *REVERT)
    done = _run(tree, jobs, test.file, "-k", test.name)
    status, log = done.status, done.log
    # The last line of a traceback is the first that is not indented.
    errors = re.findall(r"^  File .*\n(?:  .*\n)*(\w.*)", log, re.MULTILINE)
    if status < 0:
        errors.append("it hangs" if done.hung else f"it crashes with signal {-status}")
    if not status or not errors:
        return Verdict(False, f"{test.name} does not fail without the patch", log)
    return Verdict(True, f"{test.name} fails without it: {errors[-1][:120]}")


def verify(
    series: Series,
    installed: TorchFolder,
    patch: Patch,
    reproduce: bool = False,
    jobs: Jobs | None = None,
) -> Verdict:
    require_packages("expecttest", "numpy")
    jobs = jobs or Jobs()
    jobs.require_time()
    try:
        with _tree_after_am(series, installed, patch) as tree:
            if reproduce:
                return _reproduction_fails(tree, series, patch, jobs)
            return _tests_pass(tree, patch, jobs)
    except GitError as error:
        return Verdict(False, str(error))
