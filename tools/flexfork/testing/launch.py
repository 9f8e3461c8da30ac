"""The environment in which tests run."""

import compileall
import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from flexfork.errors import FlexforkError
from flexfork.files import replace_files, scratch_folder, staged
from flexfork.view import environment


SLOW_VARIABLE = "PYTORCH_TEST_WITH_SLOW"

_DEFAULTS = {
    # Trust the CPU's flags: Inductor's own probe compiles for a minute.
    "TORCHINDUCTOR_VEC_ISA_OK": "1",
    # There is a process for each core already.
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}


def require_packages(*needed: str) -> None:
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        raise FlexforkError(
            f"the tests need more packages: pip install {' '.join(missing)}"
        )


def pytest_environment(*views: Path) -> dict[str, str]:
    tools = Path(__file__).resolve().parents[2]
    return _DEFAULTS | environment(*views, *([tools] if tools.name == "tools" else []))


def _caching_compiler() -> dict[str, str]:
    """The setting that puts compiler_cache.py before the compiler, if there is one."""
    compiler = shutil.which(os.environ.get("CXX", "g++"))
    if compiler is None:
        return {}
    root = Path(tempfile.gettempdir(), f"flexfork_binaries_{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    if root.lstat().st_uid != os.getuid():
        raise FlexforkError(f"{root} is another user's. Point TMPDIR elsewhere.")
    script = Path(__file__).with_name("compiler_cache.py").read_bytes()
    # Inductor compiles with -march=native.
    cpu = re.findall(r"(?m)^(?:flags|Features).*", Path("/proc/cpuinfo").read_text())
    facts = script, sys.executable, compiler, os.stat(compiler).st_ctime_ns, cpu[:1]
    folder = root / hashlib.sha256(repr(facts).encode()).hexdigest()[:12]
    # Inductor tells compilers apart by their names.
    launcher = folder / Path(compiler).name
    if not launcher.exists():
        replace_files(folder, {"compiler_cache.py": script})
        command = [sys.executable, "-IS", str(folder / "compiler_cache.py"), compiler]
        with staged(launcher) as path:
            path.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
            path.chmod(0o700)
    # Inductor would split a path at its spaces.
    return {"CXX": str(launcher)} if shlex.quote(str(launcher)) == str(launcher) else {}


@contextmanager
def cold_environment(*views: Path, autotune: bool = False) -> Iterator[dict[str, str]]:
    """With empty caches, so that nothing compiled by other code can decide a test."""
    startup = [] if autotune else [Path(__file__).resolve().with_name("startup")]
    with scratch_folder() as caches:
        yield pytest_environment(*views, *startup) | {
            **_caching_compiler(),
            "TORCHINDUCTOR_CACHE_DIR": str(caches),
            "TRITON_CACHE_DIR": str(caches / "triton"),
            "TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE": "0",
            "TORCHINDUCTOR_AUTOGRAD_REMOTE_CACHE": "0",
        }


def write_bytecode(view: Path, names: Iterable[str]) -> None:
    """Where Python is told to write none, every worker and rank would compile these."""
    if sys.dont_write_bytecode:
        for name in names:
            compileall.compile_file(view / name, quiet=2)
