"""A throw-away patched copy of the installed torch, and commands that run on it."""

import hashlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from flexfork.errors import FlexforkError
from flexfork.files import write_tree
from flexfork.upstream import TorchFolder


# Linked as wholes: linking `lib` file by file loads a second libcudart.
_LINKED_FOLDERS = {"bin", "include", "lib", "share", "test"}


def _claim_folder(installed: TorchFolder) -> Path:
    """Takes the first free name of a fixed sequence.

    Inductor's C++ cache is keyed by torch's include path, so a random name would miss it
    on every run.
    """
    key = hashlib.sha256(f"{os.getuid()} {installed.location}".encode()).hexdigest()[:8]
    for slot in itertools.count():
        folder = Path(tempfile.gettempdir(), f"flexfork-{key}-{slot}")
        try:
            folder.mkdir(mode=0o700)
            return folder
        except FileExistsError:
            continue
    raise AssertionError("unreachable")


def _copy(source: Path, target: Path) -> None:
    target.mkdir()
    for entry in os.scandir(source):
        is_linked = source.name == "torch" and entry.name in _LINKED_FOLDERS
        if is_linked or entry.name.endswith(".so"):
            os.symlink(entry.path, target / entry.name)
        elif entry.is_dir():
            _copy(Path(entry.path), target / entry.name)
        else:
            # The same mtime keeps the copied bytecode valid.
            stat = entry.stat()
            copy = shutil.copyfile(entry.path, target / entry.name)
            os.utime(copy, ns=(stat.st_atime_ns, stat.st_mtime_ns))


@contextmanager
def patched_view(installed: TorchFolder, files: Mapping[str, bytes]) -> Iterator[Path]:
    """Yields a folder for PYTHONPATH, with torch as installed except for `files`."""
    for name in files:
        if name.split("/")[1] in _LINKED_FOLDERS:
            raise FlexforkError(
                f"{name} is part of torch's binary build, which is not patched."
            )
    folder = _claim_folder(installed)
    try:
        _copy(installed.location / "torch", folder / "torch")
        write_tree(folder, files)
        for path in (folder / name for name in files):
            # Hash-based bytecode, which some installers write, ignores the source's mtime.
            for bytecode in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):
                bytecode.unlink()
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def environment(*first_on_path: Path) -> dict[str, str]:
    """Our environment, in which `python` and `torchrun` are this interpreter's."""
    env = dict(os.environ)
    for name, entries in (
        ("PYTHONPATH", first_on_path),
        ("PATH", [Path(sys.executable).parent]),
    ):
        env[name] = os.pathsep.join(filter(None, [*map(str, entries), env.get(name)]))
    return env


def _owns_terminal() -> bool:
    try:
        with open("/dev/tty") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def run_to_end(command: Sequence[str], env: Mapping[str, str]) -> int:
    """Runs a command, passes signals on to it, and returns its status as a shell would."""
    try:
        child = subprocess.Popen(command, env=env)
    except (FileNotFoundError, PermissionError) as error:
        raise FlexforkError(f"cannot run {command[0]}: {error.strerror}.") from None

    def forward(number: int, _frame: FrameType | None) -> None:
        # A terminal has already sent Ctrl-C to the whole process group.
        if number != signal.SIGINT or not _owns_terminal():
            child.send_signal(number)

    forwarded = (
        signal.SIGINT,
        signal.SIGTERM,
        signal.SIGHUP,
        signal.SIGUSR1,
        signal.SIGUSR2,
    )
    previous = {
        number: signal.signal(number, forward)
        for number in forwarded
        if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        status = child.wait()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    return 128 - status if status < 0 else status
