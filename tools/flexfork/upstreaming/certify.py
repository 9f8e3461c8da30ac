"""Proves and verifies a patch in one pass, and keeps a record of the content that passed."""

import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass

from flexfork.errors import FlexforkError
from flexfork.files import replace_files
from flexfork.series import Patch, Series
from flexfork.stamp import Stamp
from flexfork.testing.jobs import Jobs
from flexfork.testing.prove import prove, Verdict
from flexfork.upstream import TorchFolder
from flexfork.upstreaming.verify import verify


_HEADER = (
    "# Written by `flexfork certify`: a patch, its digest, and that of its stack.\n"
)
# What changes in a diff when only the patches below it do.
_POSITIONS = re.compile(rb"^(index |@@ ).*\n", re.MULTILINE)


def certify(
    series: Series, installed: TorchFolder, patch: Patch, jobs: Jobs
) -> Verdict:
    """The tests run once with the patch: as scripts, on its export after `git am`."""
    try:
        verified = verify(series, installed, patch, jobs=jobs)
        if not verified.holds:
            return verified
        return prove(series, installed, patch, jobs=jobs, known_to_pass=verified.passed)
    except FlexforkError as error:
        return Verdict(False, str(error))


def _content(series: Series, patch: Patch, base: str) -> dict[str, bytes]:
    files = series.read_all(patch.own_files(base))
    if patch.has_diff(base):
        files[patch.diff_path(base)] = _POSITIONS.sub(
            b"", series.read(patch.diff_path(base))
        )
    files[patch.name] = repr((sorted(patch.needs), sorted(patch.test_needs))).encode()
    return files


@dataclass(frozen=True, order=True)
class Entry:
    name: str
    own: str
    stack: str

    @classmethod
    def of(cls, series: Series, patch: Patch, base: str) -> "Entry":
        stack: dict[str, bytes] = {}
        for each in series.stack(patch, base):
            stack |= _content(series, each, base)
        own = _content(series, patch, base)
        return cls(
            patch.name, *(Stamp.of((), files).digest[:16] for files in (own, stack))
        )


class Record:
    """A set of lines, each true by itself, so that git can merge two by their union."""

    def __init__(self, series: Series, base: str) -> None:
        self.series, self.base = series, base
        self.path = f"records/proofs-{base}.txt"
        self.open_patches = [p for p in series.patches if base not in p.fixed_upstream]
        self._lock = threading.Lock()

    def _entries(self) -> set[Entry]:
        path = self.series.root / self.path
        text = path.read_text("utf-8-sig") if path.is_file() else ""
        return {Entry(*line) for line in re.findall(r"(?m)^(\S+) (\w+) (\w+)$", text)}

    def differences(self) -> tuple[list[Patch], list[Patch]]:
        """The patches that changed, and those of which only the stack did."""
        entries = self._entries()
        owns = {(entry.name, entry.own) for entry in entries}
        changed, disturbed = [], []
        for patch in self.open_patches:
            entry = Entry.of(self.series, patch, self.base)
            if (entry.name, entry.own) not in owns:
                changed.append(patch)
            elif entry not in entries:
                disturbed.append(patch)
        return changed, disturbed

    def certify(self, installed: TorchFolder, patch: Patch, jobs: Jobs) -> Verdict:
        """Writes each result at once, so that an interrupted pass can go on."""
        entry = Entry.of(self.series, patch, self.base)
        verdict = certify(self.series, installed, patch, jobs)
        if entry != Entry.of(self.series, patch, self.base):
            return Verdict(
                False, "its files changed while it was tested. Run this again"
            )
        with self._lock:
            others = {p.name for p in self.open_patches} - {patch.name}
            entries = [each for each in self._entries() if each.name in others]
            entries += [entry] if verdict.holds else []
            lines = [f"{e.name} {e.own} {e.stack}\n" for e in sorted(entries)]
            replace_files(
                self.series.root, {self.path: "".join([_HEADER, *lines]).encode()}
            )
        return verdict


def rotated(patches: Sequence[Patch], steps: int) -> list[Patch]:
    start = steps % max(1, len(patches))
    return [*patches[start:], *patches[:start]]
