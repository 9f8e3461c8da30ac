"""Stock wheels to repack: a file, a download, or the installed distribution."""

import base64
import csv
import hashlib
import shutil
import stat
import struct
import subprocess
import sys
import zipfile
import zlib
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from typing import IO

from flexfork.errors import FlexforkError
from flexfork.files import scratch_folder, stays_inside
from flexfork.upstream import TorchFolder, Upstream


_CHUNK = 1 << 20
_LOCAL_HEADER = struct.Struct(
    "<26xHH"
)  # ends with the lengths of the name and the extra field
_DATA_DESCRIPTOR_FLAG = 0x08
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError)


def record_hash(sha256_digest: bytes) -> str:
    return "sha256=" + base64.urlsafe_b64encode(sha256_digest).decode().rstrip("=")


def new_member(name: str, mode: int = 0o644) -> zipfile.ZipInfo:
    """Undated and uncompressed, so that the bytes depend on neither the clock nor zlib."""
    member = zipfile.ZipInfo(name)
    member.external_attr = (stat.S_IFREG | mode) << 16
    return member


class WheelSource(Upstream):
    dist_info: str

    @abstractmethod
    def members(self) -> list[str]:
        """The files that belong in the wheel."""

    @abstractmethod
    def open(self, name: str) -> IO[bytes]: ...

    @abstractmethod
    def copy_member(
        self, name: str, target: zipfile.ZipFile, new_name: str
    ) -> None: ...

    @abstractmethod
    def tags(self) -> str:
        """The end of the wheel's file name, such as `cp311-cp311-linux_x86_64`."""

    def metadata_file(self, name: str) -> bytes:
        content = self.read(f"{self.dist_info}/{name}")
        if content is None:
            raise FlexforkError(
                f"{self.location} has no {name} file. Use an upstream build."
            )
        return content

    def record(self) -> dict[str, str]:
        """Each file's hash, as upstream recorded it."""
        rows = csv.reader(
            self.metadata_file("RECORD").decode(errors="replace").splitlines()
        )
        return {row[0]: row[1] for row in rows if len(row) == 3}

    def measure(self, name: str) -> tuple[str, int]:
        """The file's hash and size, in RECORD's notation."""
        digest, size = hashlib.sha256(), 0
        with self.open(name) as file:
            while chunk := file.read(_CHUNK):
                digest.update(chunk)
                size += len(chunk)
        return record_hash(digest.digest()), size

    def _declared_tags(self) -> str:
        lines = self.metadata_file("WHEEL").decode().splitlines()
        tags = [
            line.split()[1].split("-") for line in lines if line.startswith("Tag: ")
        ]
        return "-".join(".".join(dict.fromkeys(part)) for part in zip(*tags))


class WheelFile(WheelSource):
    def __init__(
        self, location: Path, archive: zipfile.ZipFile, raw: IO[bytes]
    ) -> None:
        self.location, self._archive, self._raw = location, archive, raw
        self._members: dict[str, zipfile.ZipInfo] = {}
        for member in archive.infolist():
            name = member.filename
            if not stays_inside(name.removesuffix("/")) or stat.S_ISLNK(
                member.external_attr >> 16
            ):
                raise FlexforkError(
                    f"{location} has the member {name!r}, which could land outside the tree. "
                    "Do not install this wheel; download torch again."
                )
            if name in self._members:
                raise _damaged(location, f"it holds {name} twice")
            if not member.is_dir():
                self._members[name] = member
        folders = {name.partition("/")[0] for name in self._members}
        infos = [name for name in folders if name.endswith(".dist-info")]
        if len(infos) != 1 or not infos[0].startswith("torch-"):
            raise FlexforkError(
                f"{location} is not a wheel of torch. Name one with --from."
            )
        self.dist_info = infos[0]

    def read(self, name: str) -> bytes | None:
        return self._archive.read(name) if name in self._members else None

    def names(self) -> list[str]:
        return sorted(name for name in self._members if name.startswith("torch/"))

    def members(self) -> list[str]:
        return list(self._members)

    def open(self, name: str) -> IO[bytes]:
        return self._archive.open(name)

    def tags(self) -> str:
        parts = self.location.stem.split("-")
        is_standard_name = len(parts) >= 5 and parts[-3].startswith(("cp", "py"))
        return "-".join(parts[-3:]) if is_standard_name else self._declared_tags()

    def copy_member(self, name: str, target: zipfile.ZipFile, new_name: str) -> None:
        # Recompressing gigabytes would take minutes, and zipfile has no call for a raw copy.
        assert target.fp is not None
        member = copy(self._members[name])
        self._raw.seek(member.header_offset)
        self._raw.seek(sum(_LOCAL_HEADER.unpack(self._raw.read(_LOCAL_HEADER.size))), 1)
        member.filename, member.extra = new_name, b""
        member.flag_bits &= ~_DATA_DESCRIPTOR_FLAG
        member.header_offset = target.fp.tell()
        target.fp.write(member.FileHeader())
        for start in range(0, member.compress_size, _CHUNK):
            target.fp.write(self._raw.read(min(_CHUNK, member.compress_size - start)))
        target.filelist.append(member)
        target.start_dir = target.fp.tell()


class InstalledWheel(TorchFolder, WheelSource):
    """The wheel that an installed torch came from, put together again from its RECORD."""

    _WRITTEN_BY_INSTALLERS = (
        "INSTALLER",
        "REQUESTED",
        "direct_url.json",
        "uv_cache.json",
    )

    def __init__(self, location: Path) -> None:
        super().__init__(location)
        infos = list(location.glob("torch-*.dist-info"))
        if len(infos) != 1:
            raise FlexforkError(
                f"the torch in {location} is not from a wheel. Use --from WHEEL."
            )
        self.dist_info = infos[0].name

    def members(self) -> list[str]:
        added = {f"{self.dist_info}/{name}" for name in self._WRITTEN_BY_INSTALLERS}
        # Scripts lie outside the tree; the next installer makes them from the entry points.
        return sorted(
            name
            for name in self.record()
            if stays_inside(name) and name not in added and not name.endswith(".pyc")
        )

    def open(self, name: str) -> IO[bytes]:
        return (self.location / name).open("rb")

    def tags(self) -> str:
        return self._declared_tags()

    def copy_member(self, name: str, target: zipfile.ZipFile, new_name: str) -> None:
        info = (self.location / name).stat()
        member = new_member(new_name, 0o755 if info.st_mode & stat.S_IXUSR else 0o644)
        member.file_size = info.st_size
        with self.open(name) as source, target.open(member, "w") as sink:
            shutil.copyfileobj(source, sink, _CHUNK)


def _damaged(path: Path, reason: object) -> FlexforkError:
    return FlexforkError(
        f"{path} is truncated or damaged ({reason}). Download it again."
    )


@contextmanager
def open_wheel(path: Path) -> Iterator[WheelFile]:
    try:
        with zipfile.ZipFile(path) as archive, path.open("rb") as raw:
            yield WheelFile(path, archive, raw)
    except _DAMAGE as error:
        raise _damaged(path, error) from None


def target_options(python_version: str | None, platform: str | None) -> list[str]:
    """For pip. An architecture alone stands for the two tags that torch's wheels have."""
    options = [f"--python-version={python_version}"] if python_version else []
    if platform is not None:
        prefixes = [""] if "linux" in platform else ["manylinux_2_28_", "linux_"]
        options += [f"--platform={prefix}{platform}" for prefix in prefixes]
    return options


@contextmanager
def download_wheel(base: str, target: Sequence[str] = ()) -> Iterator[WheelFile]:
    with scratch_folder() as folder:
        command = [
            sys.executable,
            "-m",
            "pip",
            "download",
            "--no-deps",
            "--only-binary=:all:",
        ]
        command += [
            "--disable-pip-version-check",
            "--dest",
            str(folder),
            *target,
            f"torch=={base}",
        ]
        done = subprocess.run(
            command, stdout=sys.stderr, stderr=subprocess.PIPE, text=True
        )
        if done.returncode:
            reason = (done.stderr.strip().splitlines() or ["no reason given"])[-1]
            raise FlexforkError(
                f"pip could not download torch {base} ({reason}). "
                "Mend that, or name a wheel with --from."
            )
        with open_wheel(next(folder.glob("torch-*.whl"))) as wheel:
            yield wheel
