"""What differs between PyTorch's tests on stock and on patched torch, and whether it may."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from flexfork.series import Patch, UpstreamTest
from flexfork.testing.outcomes import Outcome


# By test, or by file if that could not be collected.
FileResult = dict[str, Outcome]

_GOOD = ("passed", "xfailed")


def _is_good(result: FileResult, test: str) -> bool:
    return test in result and result[test].kind in _GOOD


def differences(stock: FileResult, patched: FileResult) -> list[str]:
    """The tests that pass only on stock."""
    return [t for t in stock if _is_good(stock, t) and not _is_good(patched, t)]


def _summary(outcome: Outcome) -> str:
    lines = [line for line in outcome.message.splitlines() if line.strip()]
    errors = [
        line for line in lines if re.match(r"(E +)?[\w.]*(Error|Exception)\b", line)
    ]
    line = (errors[-1:] or lines[-1:] or [""])[0]
    return f"{outcome.kind}: {re.sub(r'^E +', '', line).strip()[:200]}".removesuffix(
        ": "
    )


def _function_of(test: str, functions: set[str]) -> str:
    """The longest name that fits, so that test_a does not stand for test_a_and_b."""
    name = test.partition("[")[0].rpartition("::")[2]
    return max(
        (f for f in functions if f"{name}_".startswith(f"{f}_")), key=len, default=""
    )


class Comparison:
    def __init__(self, checkout: Path, patches: Sequence[Patch], base: str) -> None:
        self._checkout = checkout
        self._declared = [
            (p, t) for p in patches for t in p.changed_upstream_tests(base)
        ]
        self.on_both = self.only_patched = self.on_neither = 0
        self.expected: list[str] = []
        self.unchecked: list[str] = []
        self.not_compared: list[str] = []
        self.flaky: list[str] = []
        self.wrongly_declared: list[str] = []
        self.broken: list[str] = []

    def add_file(self, file: str, stock: FileResult, patched: FileResult) -> list[str]:
        """Returns the differences that no patch declares."""
        for case in (stock.keys() | patched.keys()) - {file}:
            good = _is_good(stock, case), _is_good(patched, case)
            self.on_both += good == (True, True)
            self.only_patched += good == (False, True)
            self.on_neither += good == (False, False)
        if file in stock or not stock:
            why = _summary(stock[file]) if stock else "no test was collected"
            self.not_compared.append(f"{file}: {why}")
        different = differences(stock, patched)
        declared = [(p, t) for p, t in self._declared if f"test/{t.file}" == file]
        source = (self._checkout / file).read_text(errors="replace")
        defined = set(re.findall(r"\bdef (test\w*)", source))
        functions = defined | {test.test for _, test in declared}
        excused: set[str] = set()
        for patch, test in declared:
            cases = [
                case for case in stock if _function_of(case, functions) == test.test
            ]
            changed = [case for case in cases if case in different]
            excused.update(changed)
            if changed:
                self.expected += [
                    f"{case} ({patch.name}): {test.change}" for case in changed
                ]
            else:
                ran = any(_is_good(stock, case) for case in cases)
                self._add_unchanged(
                    patch, test, ran, bool(cases) or test.test in defined
                )
        return [test for test in different if test not in excused]

    def _add_unchanged(
        self, patch: Patch, test: UpstreamTest, ran: bool, exists: bool
    ) -> None:
        name = f"test/{test.file}::{test.test}"
        if ran or not exists:
            fault = "it passes on both" if ran else "the file has no such test"
            self.wrongly_declared.append(
                f"{name}: {fault}. Correct {patch.metadata_path}"
            )
        else:
            self.unchecked.append(f"{name} ({patch.name})")

    def add_suspects(
        self,
        file: str,
        suspects: Sequence[str],
        steady: Sequence[str],
        patched: FileResult,
    ) -> None:
        """`steady` are those that differed in every run."""
        for test in suspects:
            outcome = patched.get(test) or patched.get(file) or Outcome("not collected")
            lines = self.broken if test in steady else self.flaky
            lines.append(f"{test}: {_summary(outcome)}")

    @property
    def holds(self) -> bool:
        compared = self.on_both or self.expected
        return bool(compared) and not self.broken and not self.wrongly_declared

    def report(self) -> Iterator[str]:
        for title, lines in (
            ("Not compared, since stock torch cannot run them", self.not_compared),
            ("Declared changes, but they did not run or pass on stock", self.unchecked),
            ("Changed as declared", self.expected),
            (
                "Flaky: they passed only on stock at first, but not every time",
                self.flaky,
            ),
            ("DECLARED, BUT NOT CHANGED", self.wrongly_declared),
            ("PASS ONLY ON STOCK", self.broken),
        ):
            if lines:
                yield f"{title} ({len(lines)}):"
                yield from (f"    {line}" for line in lines)
        yield (
            f"flexfork: {len(self.broken)} tests pass only on stock, besides {len(self.expected)} "
            f"declared and {len(self.flaky)} flaky; {self.on_both} pass on both, "
            f"{self.only_patched} only when patched, and {self.on_neither} fail or are skipped on both"
        )
        if not (self.on_both or self.expected or self.broken):
            yield "Nothing was compared. Does `python -m pytest` run these files on stock torch?"
