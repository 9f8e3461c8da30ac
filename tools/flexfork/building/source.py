"""A patched copy of a PyTorch checkout, for upstream's own build."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from flexfork.errors import FlexforkError
from flexfork.files import replace_files, staged
from flexfork.patching import patched_files
from flexfork.series import Patch, Series
from flexfork.stamp import labelled
from flexfork.upstream import SourceCheckout


# What we put there, so that an update can tell it from the build's products.
_MANIFEST = ".flexfork-files.json"
_VERSION_FILE = ".flexfork-version"


def _checkout_files(root: Path) -> list[str]:
    names = []
    for folder, subfolders, files in os.walk(root):
        skipped = {".git", "build", "dist"} if folder == str(root) else {".git"}
        subfolders[:] = [name for name in subfolders if name not in skipped]
        links = [name for name in subfolders if Path(folder, name).is_symlink()]
        names += [
            os.path.relpath(Path(folder, n), root) for n in files + links if n != ".git"
        ]
    return names


def _signature(path: Path) -> tuple[int, int] | None:
    return (
        (path.lstat().st_size, path.lstat().st_mtime_ns)
        if os.path.lexists(path)
        else None
    )


def _drop_staged_packages(target: Path) -> None:
    """setuptools packs all that it finds there, and copies only what is newer."""
    for pattern in ("lib/torch", "lib.*/torch", "bdist.*"):
        for folder in (target / "build").glob(pattern):
            shutil.rmtree(folder)


def _update(checkout: Path, target: Path, ours: Mapping[str, bytes]) -> None:
    """Touches only what changed, so that the next build is incremental."""
    copied = set(_checkout_files(checkout)) - set(ours)
    _drop_staged_packages(target)
    manifest = target / _MANIFEST
    if manifest.exists():
        for name in set(json.loads(manifest.read_text())) - copied - set(ours):
            (target / name).unlink(missing_ok=True)
    for name in copied:
        if _signature(checkout / name) != _signature(target / name):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (target / name).unlink(missing_ok=True)
            shutil.copy2(checkout / name, target / name, follow_symlinks=False)
    present = SourceCheckout(target)
    changed = {
        name: content for name, content in ours.items() if present.read(name) != content
    }
    replace_files(
        target, changed | {_MANIFEST: json.dumps(sorted([*copied, *ours])).encode()}
    )


def patch_checkout(
    series: Series, checkout: Path, patches: Sequence[Patch], target: Path
) -> None:
    checkout, target = checkout.resolve(), target.resolve()
    if target.is_relative_to(checkout):
        raise FlexforkError(
            f"{target} is inside the checkout. Choose a folder outside it."
        )
    upstream = SourceCheckout(checkout)
    ours = patched_files(series, upstream, patches)
    ours |= {
        test: series.read(test) for patch in patches for test in patch.test_files()
    }
    ours[_VERSION_FILE] = labelled(upstream.base(), series.release).encode()
    if (target / _MANIFEST).exists():
        _update(checkout, target, ours)
    elif target.exists() and any(target.iterdir()):
        raise FlexforkError(
            f"{target} holds files that flexfork did not put there. Choose another."
        )
    else:
        with staged(target) as stage:
            _update(checkout, stage, ours)
