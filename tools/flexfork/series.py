"""The series: which bases there are, and what each patch consists of."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from flexfork.errors import FlexforkError
from flexfork.files import read_lf


SERIES_FILE = "patches/series.toml"
# In each patch's folder.
METADATA_FILE = "patch.toml"
MESSAGE_FILE = "message.txt"
TEST_HELPERS = "torch/testing/_internal/"


def release_number(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


@dataclass(frozen=True)
class UpstreamTest:
    """One of PyTorch's own tests, which a patch makes fail on purpose."""

    file: str  # below test/
    test: str
    change: str
    bases: tuple[str, ...] = ()  # all, if empty


@dataclass(frozen=True)
class Patch:
    name: str
    summary: str
    why: str
    upstream: str
    tests: tuple[str, ...]
    needs: tuple[str, ...] = ()
    overlay: tuple[str, ...] = ()
    fixed_upstream: tuple[str, ...] = ()
    edits_upstream: bool = True
    reproduction: str = ""
    compatibility: str = ""
    figures: tuple[str, ...] = ()
    test_needs: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    upstream_tests: tuple[UpstreamTest, ...] = ()
    group: str = ""
    has_folder: bool = True  # False in format 1

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *self.aliases

    @property
    def metadata_path(self) -> str:
        return self._path(METADATA_FILE, SERIES_FILE)

    @property
    def message_path(self) -> str:
        return self._path(MESSAGE_FILE, SERIES_FILE)

    @property
    def is_test_code(self) -> bool:
        return not self.edits_upstream and all(
            f"torch/{module}".startswith(TEST_HELPERS) for module in self.overlay
        )

    def is_among(self, names: Iterable[str]) -> bool:
        return not set(self.names).isdisjoint(names)

    def diff_path(self, base: str) -> str:
        return self._path(f"{base}.patch", f"patches/{base}/{self.name}.patch")

    def _path(self, file: str, in_format_1: str) -> str:
        return f"patches/{self.name}/{file}" if self.has_folder else in_format_1

    def has_diff(self, base: str) -> bool:
        return self.edits_upstream and base not in self.fixed_upstream

    def modules(self, base: str) -> dict[str, str]:
        """Overlay modules, as path in PyTorch's tree -> path in the project."""
        overlay = () if base in self.fixed_upstream else self.overlay
        return {f"torch/{module}": f"torch_overlay/{module}" for module in overlay}

    def changed_upstream_tests(self, base: str) -> list[UpstreamTest]:
        tests = () if base in self.fixed_upstream else self.upstream_tests
        return [test for test in tests if not test.bases or base in test.bases]

    def test_files(self) -> list[str]:
        """Tests have the same path in PyTorch's tree and in the project."""
        return [f"test/{test}" for test in self.tests]

    def project_files(self, bases: Iterable[str]) -> set[str]:
        return {
            self.metadata_path,
            self.message_path,
            *(self.diff_path(base) for base in bases if self.has_diff(base)),
            *(f"torch_overlay/{module}" for module in self.overlay),
            *self.test_files(),
        }

    def own_files(self, base: str) -> dict[str, str]:
        """Modules and tests, as path in PyTorch's tree -> path in the project."""
        return self.modules(base) | {test: test for test in self.test_files()}


@dataclass(frozen=True)
class Series:
    root: Path
    release: int
    bases: tuple[str, ...]
    default_base: str
    patches: tuple[Patch, ...]

    @property
    def is_checkout(self) -> bool:
        """False for the copy that ships inside the installed package."""
        return self.root != Path(__file__).resolve().parent / "data"

    def require_checkout(self) -> None:
        if not self.is_checkout:
            raise FlexforkError(
                "this command changes the series. Run it in a checkout of flexfork."
            )

    def named(self, name: str) -> Patch:
        for patch in self.patches:
            if name in patch.names:
                return patch
        raise FlexforkError(
            f"there is no patch named {name!r}. `flexfork list` shows them all."
        )

    def select(self, names: Iterable[str] | None = None) -> list[Patch]:
        """The named patches and what their code needs, in series order; all for None."""
        if names is None:
            return list(self.patches)
        wanted = {self.named(name).name for name in names}
        for patch in reversed(self.patches):
            if patch.name in wanted:
                wanted.update(self.named(need).name for need in patch.needs)
        return [patch for patch in self.patches if patch.name in wanted]

    def tested_with(self, patches: Iterable[Patch]) -> list[Patch]:
        """The least that must be applied for the tests of these patches to run."""
        return self.select(name for p in patches for name in (p.name, *p.test_needs))

    def stack(self, patch: Patch, base: str) -> list[Patch]:
        """What goes upstream with a patch, so that the tests of every mail can run."""
        stack = [patch]
        while True:
            needed = self.tested_with(stack)
            needed = [p for p in needed if base not in p.fixed_upstream]
            if needed == stack:
                return stack
            stack = needed

    def open_bases(self, patch: Patch) -> list[str]:
        """The bases in which upstream has not fixed it, newest first."""
        bases = set(self.bases) - set(patch.fixed_upstream)
        return sorted(bases, key=release_number, reverse=True)

    def with_base(self, release: str) -> "Series":
        return replace(self, bases=(*self.bases, release))

    def require_base(self, version: str) -> str:
        if version not in self.bases:
            raise FlexforkError(
                f"torch {version} is not supported. The nearest base is "
                f"{self.nearest_first(version)[0]}, of {', '.join(self.bases)}. Use that, or "
                f"port the patches with `flexfork edit --onto`: see docs/porting.md."
            )
        return version

    def nearest_first(self, release: str) -> list[str]:
        """The other bases. ``release`` may have a suffix, as a nightly build's does."""
        numbers = [int(n) for n in re.findall(r"\d+", release)]

        def distance(base: str) -> list[int]:
            return [abs(a - b) for a, b in zip(release_number(base), numbers)]

        return sorted(set(self.bases) - {release}, key=lambda b: (distance(b), b))

    def read(self, path: str) -> bytes:
        if not (self.root / path).is_file():
            raise FlexforkError(
                f"{path} is missing, but the series calls for it. "
                "Restore it, or make it with `flexfork edit` and `flexfork refresh`."
            )
        return read_lf(self.root / path)

    def read_all(self, sources: Mapping[str, str]) -> dict[str, bytes]:
        return {name: self.read(source) for name, source in sources.items()}

    def changes(
        self, patch: Patch, base: str
    ) -> dict[str, tuple[list[str], list[str]]]:
        """For each file in PyTorch's tree, the lines that a patch adds and removes."""
        changes = {}
        diff = self.read(patch.diff_path(base)).decode() if patch.has_diff(base) else ""
        for part in f"\n{diff}".split("\ndiff --git a/")[1:]:
            lines = part.partition("\n@@")[2].split("\n")
            changes[part.split()[0]] = (
                [line[1:] for line in lines if line.startswith("+")],
                [line[1:] for line in lines if line.startswith("-")],
            )
        for name, source in patch.own_files(base).items():
            changes[name] = (self.read(source).decode().splitlines(), [])
        return changes

    def state(self, patch: Patch, base: str) -> str:
        if base in patch.fixed_upstream:
            return "fixed upstream"
        if patch.has_diff(base) and not (self.root / patch.diff_path(base)).is_file():
            return "diff missing"
        return "tests only" if patch.is_test_code else "patched"
