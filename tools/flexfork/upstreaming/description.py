"""What an exported patch says about itself: its commit message and its draft description.

The problem comes from the patch's message and `upstream`, and the compatibility note from the
message's last paragraph. The reproduction is the test that `reproduction` names, or else the
first. The changes, test plan and stack come from the diff, the tests, `needs` and `test_needs`.
`upstream_tests` gives the existing tests to edit, and `figures` the sections of the docs to quote.
"""

import ast
import posixpath
import re
import textwrap
from dataclasses import dataclass

from flexfork.errors import FlexforkError
from flexfork.series import Patch, Series


# Takes the last mail's change out of torch/, and leaves its tests.
REVERT = ("restore", "--staged", "--worktree", "--source=HEAD~", "torch")

_DISCLOSURE = "An AI model wrote this change, its tests and this description."
_LARGEST_STACK = 9  # PyTorch's AI_POLICY.md


@dataclass(frozen=True)
class Reproduction:
    file: str
    name: str
    source: str


def reproduction(series: Series, patch: Patch) -> Reproduction | None:
    """The test that the patch names, or else its first."""
    if patch.is_test_code:
        return None
    for file in patch.test_files():
        text = series.read(file).decode()
        functions = (n for n in ast.walk(ast.parse(text)) if type(n) is ast.FunctionDef)
        for test in sorted(functions, key=lambda node: node.lineno):
            if test.name.startswith("test") and patch.reproduction in ("", test.name):
                start = min([test.lineno, *(d.lineno for d in test.decorator_list)])
                lines = text.split("\n")[start - 1 : test.end_lineno]
                return Reproduction(file, test.name, textwrap.dedent("\n".join(lines)))
    raise FlexforkError(
        f"the files of patch {patch.name} have no test {patch.reproduction or 'at all'}. "
        f"Name one of theirs as its reproduction in {patch.metadata_path}."
    )


def docs_section(series: Series, reference: str) -> str | None:
    """The text below a heading, given as `page.md#heading`, or below the page's title."""
    page, _, anchor = reference.partition("#")
    if not (series.root / "docs" / page).is_file():
        return None
    text = series.read(f"docs/{page}").decode()
    heading, in_code = None, False
    sections: dict[str | None, list[str]] = {None: []}
    for line in text.splitlines():
        in_code ^= line.startswith("```")
        if not in_code and (match := re.match(r"(##?) (.*)", line)):
            words = re.sub(r"[^\w -]", "", match[2].lower())
            heading = "" if match[1] == "#" else words.replace(" ", "-")
            sections[heading] = []
        else:
            sections[heading].append(line)
    return "\n".join(sections[anchor]).strip() if anchor in sections else None


def _for_upstream(text: str) -> str:
    """Drops what only works here: our command's prefix, our pictures, links to our pages."""
    text = re.sub(r"flexfork run (--\S+ \S+ )?-- ", "", text)
    text = re.sub(r"flexfork test( --device \w+)?", "pytest", text)
    text = re.sub(r"!\[[^\]]*\]\([^)]*\)\n*", "", text)
    return re.sub(r"\[([^\]]+)\]\((?!https?:)[^)\s]+\.md(#[\w-]+)?\)", r"\1", text)


def _paragraphs(text: str) -> list[str]:
    return [" ".join(paragraph.split()) for paragraph in text.strip().split("\n\n")]


def _test_commands(patch: Patch) -> list[str]:
    return [f"python {file}" for file in patch.test_files()]


def commit_message(patch: Patch) -> str:
    prose = _paragraphs(patch.why)
    if patch.compatibility:
        prose += _paragraphs(f"Compatibility: {patch.compatibility}")
    wrapped = [
        textwrap.fill(text, 72, break_long_words=False, break_on_hyphens=False)
        for text in prose
    ]
    plan = "\n    ".join(["Test Plan:", *_test_commands(patch)])
    return "\n\n".join([patch.summary, *wrapped, plan, _DISCLOSURE]) + "\n"


def _changes(series: Series, patch: Patch, base: str) -> str:
    new = patch.own_files(base)
    return "\n".join(
        f"- `{name}`: +{len(added)}" + (", new" if name in new else f" -{len(removed)}")
        for name, (added, removed) in series.changes(patch, base).items()
    )


def _reproduction(series: Series, patch: Patch) -> str:
    test = reproduction(series, patch)
    if test is None:
        return "None: this adds only test code."
    return (
        f"This test in `{test.file}` fails without the change:\n\n"
        f"```python\n{test.source}\n```\n\n"
        "To see that, apply the mails and take the last one's change out again:\n\n"
        f"```sh\ngit {' '.join(REVERT)}\npython {test.file} -k {test.name}\n"
        "git restore --staged --worktree torch\n```"
    )


def _test_plan(series: Series, patch: Patch) -> str:
    parts = ["```sh\n" + "\n".join(_test_commands(patch)) + "\n```"]
    for file in patch.test_files():
        text = series.read(file).decode()
        names = re.findall(r"^ *def test_(\w+)", text, re.MULTILINE)
        cases = "; ".join(name.replace("_", " ") for name in dict.fromkeys(names))
        parts.append(f"`{posixpath.basename(file)}` covers: {cases}.")
    if patch.edits_upstream:
        parts.append(
            "PyTorch's existing tests have not been run: the change was developed on the "
            "release wheel, which does not hold them."
        )
    return "\n\n".join(parts)


def _upstream_tests(patch: Patch, base: str) -> str:
    edits = [
        f"- `{test.test}` in `test/{test.file}`: {' '.join(test.change.split())}"
        for test in patch.changed_upstream_tests(base)
    ]
    start = (
        "These change on purpose. The mails do not edit them, so the submitter must:"
    )
    return "\n".join([start, "", *edits]) if edits else ""


def _figures(series: Series, patch: Patch) -> str:
    sections = [docs_section(series, reference) for reference in patch.figures]
    if not any(sections):
        return "None are claimed for this change."
    caveat = (
        "These were measured with the whole series that this patch belongs to, not with this "
        "patch alone. The benchmark scripts are not in these mails."
    )
    return "\n\n".join([caveat, *map(_for_upstream, filter(None, sections))])


def _compatibility(patch: Patch) -> str:
    if patch.compatibility:
        return "\n\n".join(_paragraphs(patch.compatibility))
    if not patch.edits_upstream:
        return "It only adds files, which no existing code imports."
    return "Not assessed. (Submitter: say what existing programs can notice.)"


def _stack(series: Series, patch: Patch, base: str) -> str:
    stack = series.stack(patch, base)
    start = f"For PyTorch v{base}."
    if len(stack) == 1:
        return f"{start} It needs no other patch."
    text = f"{start} Its code, its tests or its diff's context need the ones before it:\n\n"
    text += "\n".join(f"{i}. {need.summary}" for i, need in enumerate(stack, start=1))
    if len(stack) > _LARGEST_STACK:
        text += (
            f"\n\nA stack may hold {_LARGEST_STACK} pull requests, "
            "so the first of these must land before the last are opened."
        )
    return text


def description(series: Series, patch: Patch, base: str) -> str:
    problem = _paragraphs(patch.why)
    if patch.upstream != "Not submitted":
        problem.append(f"Status upstream: {patch.upstream.rstrip('.')}.")
    sections = {
        "Problem": "\n\n".join(problem),
        "Reproduction": _reproduction(series, patch),
        "Changes": _changes(series, patch, base),
        "Test plan": _test_plan(series, patch),
        "Existing tests to edit": _upstream_tests(patch, base),
        "Figures": _figures(series, patch),
        "Compatibility": _compatibility(patch),
        "Stack": _stack(series, patch, base),
    }
    # PyTorch wants a model's text under a heading that says so, beside a person's own.
    head = [
        f"# {patch.summary}",
        "<!-- Submitter: read the patch and run its tests. Then say here, in your own words,\n"
        "why it matters and what you checked. PyTorch's AI_POLICY.md requires that. -->",
        "## AI-generated description",
        f"Disclosure: {_DISCLOSURE}",
    ]
    body = [f"### {title}\n\n{text}" for title, text in sections.items() if text]
    return "\n\n".join(head + body) + "\n"
