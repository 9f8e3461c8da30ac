import pytest

from flexfork.files import write_tree
from flexfork.git import git, git_text


PORT = ".workspace/1.1.0"
CORE = f"{PORT}/torch/core.py"
ONTO = ("edit", "--onto", "1.1.0")


@pytest.fixture
def release(stock_files):
    def files(*edits):
        core = stock_files["torch/core.py"].decode()
        for old, new in edits:
            core = core.replace(old, new)
        version = b"__version__ = '1.1.0'\n"
        return stock_files | {
            "torch/core.py": core.encode(),
            "torch/version.py": version,
        }

    return files


def test_port_merges_what_apply_would_refuse_and_can_become_a_base(box, release):
    files = release(("def f0", "import os\ndef f0"), ("return 6", "return 60"))
    files["torch/moved.py"] = files.pop("torch/core.py")
    report = box.run(*ONTO, "--from", box.wheel(files))
    assert "Merged cleanly: 2" in report
    assert "third: upstream has the same change" in report
    assert "return 20" in (box.project / PORT / "torch/moved.py").read_text()
    assert box.run(*ONTO) == report

    assert "Add that to bases" in box.fails("refresh", "--workspace", PORT)
    box.replace("patches/series.toml", '["1.0.0"]', '["1.0.0", "1.1.0"]')
    box.declare("third", 'fixed_upstream = ["1.1.0"]')
    assert box.run("refresh", "--base", "1.1.0").split()[1::2] == [
        "patches/first/1.1.0.patch",
        "patches/second/1.1.0.patch",
    ]
    write_tree(box.site, files)
    script = "from torch.moved import *; print(f0(), f6())"
    assert box.run("run", "--", "python", "-c", script) == "20 60\n"


def test_port_stops_at_each_conflict_until_it_is_resolved(box, release):
    files = release(("return 0", "return 0  # zero"), ("return 6", "return 6 + 0"))
    assert "patch first" in box.fails(*ONTO, "--from", box.wheel(files))
    assert "<<<<<<<" in (box.project / CORE).read_text()
    git(box.project / PORT, "add", "--all")
    assert "patch first" in box.fails(*ONTO)

    resolved = files["torch/core.py"].replace(b"return 0  # zero", b"return 10")
    (box.project / CORE).write_bytes(resolved)
    box.replace("torch_overlay/extra.py", "1", "2")
    message = box.fails(*ONTO)
    assert "patch third" in message and "torch/core.py" in message
    git(box.project / PORT, "reset", "--hard")
    assert "patch third" in box.fails(*ONTO)

    report = box.run(*ONTO, "--skip")
    assert "Resolved by hand: 1\n    first\n" in report
    assert "third: you skipped it" in report
    subjects = git_text(box.project / PORT, "log", "--format=%s", "base..")
    assert subjects.split() == ["third", "second", "first"]
    write_tree(box.site, files)
    assert box.values("--edited") == ["20", "6"]
    assert "Leave out --skip" in box.fails(*ONTO, "--skip")
    box.replace("patches/series.toml", '["1.0.0"]', '["1.0.0", "1.1.0"]')
    assert "extra.py" not in box.run("refresh", "--base", "1.1.0")


@pytest.mark.parametrize("value,is_needless", [("6 * 10", True), ("6 * 1", False)])
def test_tests_tell_a_fix_in_other_words(box, release, value, is_needless):
    write_tree(box.site, release(("return 6", f"return {value}")))
    output = box.run(*ONTO, status=0 if is_needless else 1)
    assert ("third: its tests pass without it" in output) == is_needless


def test_bad_releases_leave_no_workspace(box):
    assert "not a release number" in box.fails("edit", "--onto", "../main")
    assert "is a base" in box.fails("edit", "--onto", "1.0.0")
    assert "holds torch 1.0.0, not 1.1.0" in box.fails(*ONTO, "--from", box.wheel())
    assert [path.name for path in box.workspace.parent.iterdir()] == ["1.0.0"]
