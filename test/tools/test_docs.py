"""The manual's Python blocks run, and its links lead somewhere."""

import re
import sys
import types
from pathlib import Path

import pytest

import torch
from torch.testing._internal.common_ranks import run_on_ranks


ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCKS = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, code in enumerate(
        re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)
    )
]


def run(device, code):
    # Dynamo looks a function's globals up by the name of its module.
    module = sys.modules["manual"] = types.ModuleType("manual")
    exec(code, vars(module))


@pytest.mark.parametrize("code", BLOCKS)
def test_python_block_runs(code):
    if ranks := re.match(r"# torchrun --nproc-per-node (\d+)", code):
        run_on_ranks(int(ranks[1]), "cpu", run, code)
    else:
        torch.compiler.reset()
        run("cpu", code)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings}


def test_links():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text("utf-8")):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or anchor and anchor not in anchors(target):
                broken.append((page.name, link))
    assert broken == []
