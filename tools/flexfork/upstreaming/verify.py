"""Does with an export what a maintainer would: `git am`, then the description's commands."""

import hashlib
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from flexfork.files import scratch_folder
from flexfork.git import create_repository, git, GitError
from flexfork.patching import pristine_inputs
from flexfork.series import Patch, Series
from flexfork.testing.prove import Verdict
from flexfork.testing.suites import pytest_environment, require_packages
from flexfork.upstream import TorchFolder
from flexfork.upstreaming.description import reproduction, REVERT
from flexfork.upstreaming.export import export, NO_AUTHOR
from flexfork.view import patched_view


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


def _run(tree: Path, test_file: str, *options: str) -> tuple[int, int, str]:
    """Runs a test file as a script. Returns the status, the tests that ran, and the log."""
    env = pytest_environment(tree)
    # The tree has no stamp, and Inductor's cache key does not cover templates.
    files = git(tree, "ls-files", "--stage", "torch")
    env["TORCH_COMPILE_CACHE_KEY_TAG"] = hashlib.sha256(files).hexdigest()
    done = subprocess.run(
        [sys.executable, test_file, *options],
        cwd=tree,
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )
    summaries = re.findall(
        r"^Ran (\d+) tests? in .*\n\n(?:.*skipped=(\d+))?", done.stdout, re.MULTILINE
    )
    total, skipped = summaries[-1] if summaries else (0, 0)
    return done.returncode, int(total) - int(skipped or 0), done.stdout


def _tests_pass(tree: Path, patch: Patch) -> Verdict:
    passed = 0
    for test_file in patch.test_files():
        status, count, log = _run(tree, test_file)
        if status or count <= 0:
            fault = "fails" if status else "runs no test"
            return Verdict(False, f"`python {test_file}` {fault}", log)
        passed += count
    return Verdict(True, f"{passed} passed")


def _reproduction_fails(tree: Path, series: Series, patch: Patch) -> Verdict:
    test = reproduction(series, patch)
    if test is None:
        return Verdict(True, "it has no reproduction")
    git(tree, *REVERT)
    status, _, log = _run(tree, test.file, "-k", test.name)
    # The last line of a traceback is the first that is not indented.
    errors = re.findall(r"^  File .*\n(?:  .*\n)*(\w.*)", log, re.MULTILINE)
    if status < 0:
        errors.append(f"it crashes with signal {-status}")
    if not status or not errors:
        return Verdict(False, f"{test.name} does not fail without the patch", log)
    return Verdict(True, f"{test.name} fails without it: {errors[-1][:120]}")


def verify(
    series: Series, installed: TorchFolder, patch: Patch, reproduce: bool = False
) -> Verdict:
    require_packages("expecttest", "numpy")
    try:
        with _tree_after_am(series, installed, patch) as tree:
            if reproduce:
                return _reproduction_fails(tree, series, patch)
            return _tests_pass(tree, patch)
    except GitError as error:
        return Verdict(False, str(error))
