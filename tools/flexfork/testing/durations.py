"""What the long tests take, so that they can start first."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from flexfork.files import replace_files


_SHORTEST_RECORDED = 3.0
# What a test that is not recorded is taken to cost. On CUDA nearly all compile kernels.
_GUESS = {"cpu": 0.5, "cuda": 10.0}
_HEADER = "# Seconds, written by `flexfork test --record-durations`. They only order the tests.\n"


def _path(device: str) -> str:
    return f"records/durations-{device}.txt"


def _key(test: str) -> str:
    """Without the folder, so that a file can move."""
    file, separator, rest = test.partition("::")
    return Path(file).name + separator + rest


class Durations:
    def __init__(self, root: Path) -> None:
        self._seconds = {
            test: float(seconds)
            for device in _GUESS
            if (path := root / _path(device)).is_file()
            for seconds, test in re.findall(r"(?m)^(\d+) (.+)", path.read_text("utf-8"))
        }

    def of_test(self, test: str, device: str) -> float:
        key = _key(test)
        if key in self._seconds or device == "cpu":
            return self._seconds.get(key, _GUESS[device])
        twin = key.replace("CUDA::", "CPU::").replace("_cuda", "_cpu")
        return _GUESS[device] + self._seconds.get(twin, 0)

    def of_arguments(self, arguments: Iterable[str], device: str) -> float:
        """An estimate for pytest's files, folders and test names, made before collection."""
        total = 0.0
        for argument in arguments:
            name, _, test = argument.partition("::")
            path = Path(name)
            for file in path.rglob("test_*.py") if path.is_dir() else [path]:
                if file.is_file() and "test_" not in test:
                    total += _GUESS[device] * file.read_bytes().count(b"def test_")
                    total += sum(
                        seconds
                        for key, seconds in self._seconds.items()
                        if key.startswith(f"{file.name}::{test}")
                        and (device == "cuda" or "CUDA::" not in key)
                    )
        return total


def record_durations(root: Path, device: str, seconds: Mapping[str, float]) -> None:
    lines = [
        f"{taken:.0f} {_key(test)}\n"
        for test, taken in sorted(seconds.items())
        if taken >= _SHORTEST_RECORDED
    ]
    replace_files(root, {_path(device): "".join([_HEADER, *lines]).encode()})
