"""Reading and writing files so that a failure leaves nothing half done."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, ExitStack, suppress
from pathlib import Path


def read_lf(path: Path) -> bytes:
    """The file's bytes as committed, also in a checkout with CRLF line ends."""
    return path.read_bytes().replace(b"\r\n", b"\n")


def stays_inside(path: str) -> bool:
    """Whether a relative POSIX path names something below its root."""
    return "\\" not in path and not {"", ".", ".."} & set(path.split("/"))


def write_tree(root: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="flexfork-") as folder:
        yield Path(folder)


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yields a path for a file or folder that becomes `target` if the block succeeds."""
    target = target.absolute()
    new_parents = [parent for parent in target.parents if not parent.exists()]
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        stage = Path(tempfile.mkdtemp(prefix=".flexfork-", dir=target.parent))
        try:
            yield stage / target.name
            os.replace(stage / target.name, target)
        finally:
            shutil.rmtree(stage, ignore_errors=True)
    except BaseException:
        for parent in new_parents:
            with suppress(OSError):
                parent.rmdir()
        raise


def replace_files(root: Path, files: Mapping[str, bytes]) -> None:
    """Writes every file in full before any of them takes its place."""
    with ExitStack() as stack:
        for name, content in files.items():
            stack.enter_context(staged(root / name)).write_bytes(content)
