import shutil

import pytest

from flexfork.files import write_tree
from flexfork.git import create_repository, git, GitError
from flexfork.merging import merge


BODY = "\n\ndef f():\n    return 1\n"
A, B, C, D = (f"from .{name} import x\n" for name in "abcd")
FUTURE = "from __future__ import annotations\n"
LONG = "n" * 70


def merged(ours, base, theirs):
    versions = (f'"""Doc."""\n\n{text}{BODY}'.encode() for text in (ours, base, theirs))
    text = merge("m.py", *versions).decode()
    return text.removeprefix('"""Doc."""\n\n').removesuffix(BODY)


@pytest.mark.parametrize(
    "base, one, other, both",
    [
        (A + D, A + B + D, A + C + D, A + B + C + D),
        (A, A + B, A + C, A + B + C),
        (D, B + D, "import z\n" + D, "import z\n" + B + D),
        (D, FUTURE + D, "import z\n" + D, FUTURE + "import z\n" + D),
        (A + B + C, A + B, A + C, A),  # as when a patch is lifted off its neighbour
        (
            A + B,
            A + "from .b import x, y\n",
            A + B + C,
            A + "from .b import x, y\n" + C,
        ),
        (
            A,
            "from .a import w, x\n",
            "from .a import x, Y\n",
            "from .a import w, x, Y\n",
        ),
        (A, A + B, A + "from .b import y\n", A + "from .b import x, y\n"),
        (A + "from .b import x, y\n", A + B, A, A),
        (
            A,
            f"from .a import {LONG}, x\n",
            "from .a import x, y\n",
            f"from .a import (\n    {LONG},\n    x,\n    y,\n)\n",
        ),
    ],
)
def test_neighbouring_imports_merge_in_either_order(base, one, other, both):
    assert merged(one, base, other) == merged(other, base, one) == both


@pytest.mark.parametrize(
    "base, one, other",
    [
        (A + "X = 1\n", A + "X = 2\n", A + "X = 3\n"),
        (A + "X = 1\n", A + "X = 1\nY = 1\n", A + "X = 1\nZ = 1\n"),
        (A, "from .a import x  # why\n", "from .a import x, y\n"),
        (A, "from .a import x, y\n", "from .a import x, z  # noqa: F401\n"),
        (A + B, A + "from .b import x, y\n", A + "# Why.\n" + B),
        (A, "from .a import x, y\n", "from .a import *\n"),
        (A + B, A + B + C, B + A),
        ("{% if %}\n", "{% a %}\n", "{% b %}\n"),
    ],
)
def test_anything_else_conflicts(base, one, other):
    with pytest.raises(GitError, match="both sides change|reorders"):
        merged(one, base, other)


def test_patches_that_import_side_by_side_need_nothing(box, stock_files):
    core = box.site / "torch/core.py"
    core.write_bytes(b"import abc\nimport zlib\n\n\n" + stock_files["torch/core.py"])
    shutil.rmtree(box.workspace)
    for diff in box.project.glob("patches/*/*.patch"):
        diff.unlink()
    box.declare("third", 'test_needs = ["first"]')
    box.run("edit")
    for name, old, new in (
        ("first", "import zlib", "import os\nimport zlib"),
        ("second", "return 0", "return 20"),
        ("third", "import abc", "import abc\nimport json"),
    ):
        box.replace(box.workspace / "torch/core.py", old, new)
        box.commit(f"fixup! {name}")
    box.run("refresh")
    box.run("check")

    def imports(*only):
        script = "import torch.core; print(open(torch.core.__file__).read())"
        lines = box.run("run", *only, "--", "python", "-c", script).splitlines()
        return [line.split()[1] for line in lines if line.startswith("import")]

    assert imports() == ["abc", "json", "os", "zlib"]
    assert imports("--only", "third") == ["abc", "json", "zlib"]
    box.run("export", "third", "-o", "out")
    checkout = box.root / "pytorch"
    write_tree(checkout, {"torch/core.py": core.read_bytes()})
    create_repository(checkout, "stock")
    git(checkout, "am", *map(str, sorted(box.project.glob("out/*.patch"))))
    assert "import json\nimport os\n" in (checkout / "torch/core.py").read_text()


def test_a_hunk_with_disturbed_context_does_not_move_to_a_like_place(box):
    place = "b = 2\nc = 3\npass\npass\nd = 4\ne = 5\n"
    (box.site / "torch/core.py").write_text(
        "a = 1\npass\npass\n" + "z = 0\n" * 4 + place
    )
    shutil.rmtree(box.workspace)
    for diff in box.project.glob("patches/*/*.patch"):
        diff.unlink()
    box.run("edit")
    for name, old, new in (
        ("first", "b = 2\n", "x = 0\n" * 20),
        ("first", "e = 5", "e = 50"),
        ("third", "pass\nd = 4", "new = 1\npass\nd = 4"),
    ):
        box.replace(box.workspace / "torch/core.py", old, new)
        box.commit(f"fixup! {name}")
    box.run("refresh")
    script = "import torch.core; print(open(torch.core.__file__).read())"
    patched = box.run("run", "--only", "first", "third", "--", "python", "-c", script)
    assert "c = 3\npass\nnew = 1\npass\nd = 4" in patched
