"""The places that PyTorch's files can come from."""

import importlib.util
import os
import re
import sys
from abc import ABC, abstractmethod
from pathlib import Path

from flexfork.errors import FlexforkError
from flexfork.files import read_lf
from flexfork.series import Series
from flexfork.stamp import Stamp, STAMP_PATH, version_in, VERSION_PATH


class Upstream(ABC):
    """Files are named as in PyTorch's repository: `torch/nn/...`."""

    location: Path

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """The file's content, or None if there is no such file."""

    @abstractmethod
    def names(self) -> list[str]:
        """Every file below `torch/`."""

    def version(self) -> str:
        return version_in(self.read(VERSION_PATH) or b"")

    def base(self) -> str:
        return self.version().partition("+")[0]

    def stamp(self) -> Stamp | None:
        source = self.read(STAMP_PATH)
        return None if source is None else Stamp.parse(source)

    def require_stock(self, series: Series, wanted_base: str | None = None) -> str:
        """Returns the base, after checking that the series can be applied to it."""
        if self.read(STAMP_PATH) is not None:
            raise FlexforkError(
                f"the torch in {self.location} is already patched. "
                f"Start from stock torch {self.base()}."
            )
        if wanted_base not in (None, series.require_base(self.base())):
            raise FlexforkError(
                f"{self.location} holds torch {self.base()}, not {wanted_base}. "
                "Leave out --base, or use that release."
            )
        return self.base()


class TorchFolder(Upstream):
    """A folder that has `torch/` in it, such as site-packages."""

    def __init__(self, location: Path) -> None:
        self.location = location

    def read(self, name: str) -> bytes | None:
        path = self.location / name
        return path.read_bytes() if path.is_file() else None

    def names(self) -> list[str]:
        return sorted(
            os.path.relpath(os.path.join(folder, file), self.location)
            for folder, _, files in os.walk(self.location / "torch")
            for file in files
        )


class SourceCheckout(TorchFolder):
    def read(self, name: str) -> bytes | None:
        path = self.location / name
        return read_lf(path) if path.is_file() else None

    def version(self) -> str:
        text = self.read("version.txt")
        if text is None or self.read("torch/__init__.py") is None:
            raise FlexforkError(
                f"{self.location} is not a PyTorch checkout. "
                "Name the folder that holds version.txt and torch/."
            )
        # Release tags keep the development suffix in this file.
        return re.sub(r"a0$", "", text.decode().strip())


def find_installed() -> TorchFolder | None:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    return TorchFolder(Path(spec.origin).parent.parent)


def require_installed(series: Series) -> TorchFolder:
    installed = find_installed()
    if installed is None:
        raise FlexforkError(
            f"torch is not installed for {sys.executable}. "
            f"Install it: pip install torch=={series.default_base}"
        )
    return installed
