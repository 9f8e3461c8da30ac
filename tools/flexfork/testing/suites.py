"""Runs the patches' tests with pytest."""

import importlib.util
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from flexfork.errors import FlexforkError
from flexfork.patching import patched_package
from flexfork.series import Patch, Series
from flexfork.upstream import TorchFolder
from flexfork.view import environment, patched_view, run_to_end


def require_packages(*needed: str) -> None:
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        raise FlexforkError(
            f"the tests need more packages: pip install {' '.join(missing)}"
        )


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


def pytest_environment(*views: Path) -> dict[str, str]:
    tools = Path(__file__).resolve().parents[2]
    env = environment(*views, *([tools] if tools.name == "tools" else []))
    # Trust the CPU's flags: Inductor's own probe compiles for a minute.
    env.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
    return env


def _require_gpu(env: dict[str, str]) -> None:
    probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    if subprocess.run(
        [sys.executable, "-c", probe], env=env, capture_output=True
    ).returncode:
        raise FlexforkError(
            "--device cuda needs a GPU, and torch finds none. Leave it out."
        )


def _resolved(series: Series, argument: str) -> str:
    """Lets `test/inductor` name the shipped tests from any folder."""
    path = argument.partition("::")[0]
    is_shipped = path.partition("/")[0] == "test" and (series.root / path).exists()
    return (
        f"{series.root}/{argument}"
        if is_shipped and not Path(path).exists()
        else argument
    )


def run_suites(
    series: Series,
    installed: TorchFolder,
    only: Sequence[str] | None,
    device: str | None,
    pytest_arguments: Sequence[str],
) -> int:
    with ExitStack() as stack:
        patches: list[Patch] = series.select(only)
        if stamp := installed.stamp():
            absent = [
                patch.name for patch in patches if patch.name not in stamp.patches
            ]
            print(
                f"Testing the installed torch {installed.version()} as it is",
                file=sys.stderr,
            )
            if absent:
                print(f"It lacks these patches: {', '.join(absent)}", file=sys.stderr)
            if only is None:
                patches = [patch for patch in patches if patch.name not in absent]
            env = pytest_environment()
        else:
            files = patched_package(series, installed, series.tested_with(patches))
            print(
                f"Testing a patched view of torch {installed.version()}",
                file=sys.stderr,
            )
            env = pytest_environment(
                stack.enter_context(patched_view(installed, files))
            )

        tests = [test for patch in patches for test in patch.test_files()]
        if only is None and (series.root / "test/tools").is_dir():
            tests.append("test/tools")
        command = pytest_command(series, tests)
        if device == "cuda":
            _require_gpu(env)
        if device is not None:
            command.append(f"--flexfork-device={device}")
        return run_to_end(
            command + [_resolved(series, a) for a in pytest_arguments], env
        )
