"""Repacks a stock wheel with the patches applied."""

import csv
import hashlib
import io
import re
import sys
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from flexfork.building.wheel_source import new_member, record_hash, WheelSource
from flexfork.errors import FlexforkError
from flexfork.files import staged
from flexfork.patching import patched_package
from flexfork.series import Patch, Series
from flexfork.stamp import labelled


_VERSION_FIELD = re.compile(rb"^Version: *(\S+)", re.MULTILINE)


def _with_progress(names: list[str]) -> Iterator[str]:
    on_terminal = sys.stderr.isatty()
    step = max(1, len(names) // (100 if on_terminal else 4))
    for done, name in enumerate(names, start=1):
        yield name
        if done % step == 0 or done == len(names):
            end = "\r" if on_terminal and done < len(names) else "\n"
            print(
                f"Checking and packing: {done}/{len(names)} files",
                end=end,
                file=sys.stderr,
            )


def _labelled_metadata(source: WheelSource, release: int) -> tuple[str, bytes]:
    """The new version and METADATA. On PyPI its label differs from torch/version.py's."""
    metadata = source.metadata_file("METADATA")
    match = _VERSION_FIELD.search(metadata)
    if match is None or match[1].decode().partition("+")[0] != source.base():
        raise FlexforkError(
            f"the METADATA of {source.location} does not say torch {source.base()}, "
            "as its code does. Use an upstream build."
        )
    version = labelled(match[1].decode(), release)
    return version, metadata[: match.start(1)] + version.encode() + metadata[
        match.end(1) :
    ]


def _not_as_recorded(source: WheelSource, name: str) -> FlexforkError:
    return FlexforkError(
        f"{name} in {source.location} is not as its RECORD says. Use an unmodified torch."
    )


def build_wheel(
    series: Series, source: WheelSource, patches: Sequence[Patch], folder: Path
) -> Path:
    replaced = patched_package(series, source, patches)
    print(
        f"Applied {len(patches)} patches to torch {source.version()}", file=sys.stderr
    )
    version, metadata = _labelled_metadata(source, series.release)
    replaced[f"{source.dist_info}/METADATA"] = metadata
    old_prefix, new_prefix = (
        source.dist_info.removesuffix("dist-info"),
        f"torch-{version}.",
    )

    def renamed(name: str) -> str:
        return (
            new_prefix + name.removeprefix(old_prefix)
            if name.startswith(old_prefix)
            else name
        )

    recorded, record_name = source.record(), f"{source.dist_info}/RECORD"
    members = [name for name in source.members() if not name.startswith(record_name)]
    lost = {name for name in recorded if name.startswith("torch/") and recorded[name]}
    if lost := {
        name for name in lost.difference(members) if not name.endswith((".pyc", "/"))
    }:
        raise _not_as_recorded(source, min(lost))

    record = io.StringIO()
    rows = csv.writer(record, lineterminator="\n")
    path = folder / f"torch-{version}-{source.tags()}.whl"
    with staged(path) as stage, zipfile.ZipFile(stage, "w") as target:
        for name in _with_progress(members):
            digest, size = source.measure(name)
            if digest != recorded.get(name):
                raise _not_as_recorded(source, name)
            if name not in replaced:
                source.copy_member(name, target, renamed(name))
                rows.writerow([renamed(name), digest, size])
        for name, content in sorted(replaced.items()):
            target.writestr(new_member(renamed(name)), content)
            digest = record_hash(hashlib.sha256(content).digest())
            rows.writerow([renamed(name), digest, len(content)])
        rows.writerow([renamed(record_name), "", ""])
        target.writestr(new_member(renamed(record_name)), record.getvalue())
    return path
