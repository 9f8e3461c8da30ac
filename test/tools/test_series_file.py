import shutil
from pathlib import Path

import pytest

from flexfork.series_file import find_series, load_series


SERIES, FIRST, SECOND = "series.toml", "first/patch.toml", "second/patch.toml"
MESSAGE = "third/message.txt"
NEEDS = 'needs = ["first"]'
CHANGED = '[[upstream_tests]]\nfile = "a/test_b.py"\ntest = "test_c"\nchange = "d"\n'
FORMAT_1 = """
format = 1
release = 1
bases = ["1.0.0"]
default_base = "1.0.0"

[[patch]]
name = "first"
summary = "Change f0"
why = "It was wrong."
upstream = "Not submitted"
overlay = ["extra.py"]
tests = ["test_first.py"]

[[patch]]
name = "second"
summary = "Change f0 again"
why = "It was still wrong."
upstream = "Not submitted"
needs = ["first"]
compatibility = "f0 grows."
tests = ["test_second.py"]

# Late

[[patch]]
name = "third"
summary = "Change f6"
why = "It was wrong too."
upstream = "Not submitted"
tests = ["test_third.py"]
"""


def test_list(box):
    box.replace(f"patches/{SECOND}", NEEDS, 'fixed_upstream = ["1.0.0"]')
    assert "second\n    Change f0 again\n    1.0.0: fixed upstream\n" in box.run("list")
    assert box.values() == ["10", "60"]


@pytest.mark.parametrize(
    "file, old, new, message",
    [
        (SERIES, "release = 1", "release = ", "line 3"),
        (SERIES, "format = 2", "format = 3", "reads formats 1 to 2, not 3"),
        (SERIES, '"third"]', '"third"]\n[[group]]\npatches = ["first"]', "twice"),
        (SERIES, '"third"', '"../third"', "lower-case words"),
        (SERIES, '"third"', '"fourth"', "no patches/fourth/patch.toml"),
        (SERIES, 'base = "1.0.0"', 'base = "1.0"', "must be one of the bases"),
        (SECOND, "needs =", "need =", "unknown key 'need'. Use needs"),
        (SECOND, NEEDS, 'needs = "first"', "needs must be a list of strings"),
        (SECOND, NEEDS, 'needs = ["third"]', "must be a patch listed above it"),
        (SECOND, NEEDS, 'test_needs = ["third"]', "must be a patch listed above it"),
        (SECOND, NEEDS, 'aliases = ["first"]', "listed twice"),
        (SECOND, NEEDS, 'fixed_upstream = ["2.0.0"]', "not one of the bases"),
        (SECOND, 'upstream = "Not submitted"', "", "'second' has no upstream"),
        (SECOND, "test_second.py", "test_first.py", "both own test_first.py"),
        (SECOND, NEEDS, CHANGED.replace("a/", "test/a/"), "a path below test/"),
        (SECOND, NEEDS, CHANGED.replace("test_c", "C.test_c"), "a test function"),
        (SECOND, NEEDS, CHANGED.replace('change = "d"', ""), "has no change"),
        (SECOND, NEEDS, CHANGED + 'bases = ["2.0.0"]', "must list some of 1.0.0"),
        (SECOND, NEEDS, CHANGED + "bases = []", "must list some of 1.0.0"),
        (FIRST, "extra.py", "../extra.py", "plain path below torch_overlay/"),
        (MESSAGE, "\n\n", "\n", "a summary of one line"),
        (MESSAGE, "It was", "Compatibility: it was", "why the patch exists"),
    ],
)
def test_mistake_is_named(box, file, old, new, message):
    box.replace(f"patches/{file}", old, new)
    error = box.fails("list")
    assert f"patches/{file}: " in error and message in error


def test_list_in_an_ascii_locale(box):
    (box.project / "patches" / MESSAGE).write_bytes("Change \u00b5\n\nWhy".encode())
    box.env["PYTHONIOENCODING"] = "ascii"
    assert "Change \\xb5" in box.run("list")


def test_format_1_opens_whole_and_keeps_its_layout(box):
    folder = box.project / "patches"
    (folder / "1.0.0").mkdir()
    for name in ("first", "second", "third"):
        (folder / name / "1.0.0.patch").rename(folder / f"1.0.0/{name}.patch")
        shutil.rmtree(folder / name)
    (folder / SERIES).write_text(FORMAT_1)
    _, second, third = load_series(box.project).patches
    assert (second.why, second.compatibility) == ("It was still wrong.", "f0 grows.")
    assert (second.group, third.group) == ("", "Late")
    assert box.values("--only", "second") == ["20", "6"]
    box.run("check")
    box.run("edit")
    box.replace(box.workspace / "torch/core.py", "return 20", "return 30")
    box.commit("fixup! second")
    assert box.run("refresh").split() == ["Wrote", "patches/1.0.0/second.patch"]


def test_work_in_a_workspace_of_format_1_reaches_format_2(box):
    state = box.workspace / ".git/flexfork.json"
    box.replace(state, "patches/second/1.0.0.patch", "patches/1.0.0/second.patch")
    box.replace(box.workspace / "torch/core.py", "return 20", "return 30")
    box.commit("fixup! second")
    assert box.run("refresh").split() == ["Wrote", "patches/second/1.0.0.patch"]


def test_an_alias_works_wherever_a_name_does(box):
    box.declare("first", 'aliases = ["old"]')
    box.replace(f"patches/{SECOND}", NEEDS, 'needs = ["old"]')
    assert box.values("--only", "old") == ["10", "6"]
    assert box.values("--only", "second") == ["20", "6"]
    assert box.run("prove", "old").startswith("ok: first")
    assert "0001-first.patch" in box.run("export", "old", "-o", "out")
    script = "from torch._flexfork import PATCHES; print('old' in PATCHES)"
    assert box.run("run", "--", "python", "-c", script) == "True\n"
    box.replace(box.workspace / "torch/core.py", "return 3", "return 30")
    box.commit("fixup! old")
    assert "patches/first/1.0.0.patch" in box.run("refresh")


def test_what_only_tests_need_is_applied_only_for_tests(box):
    box.declare("third", 'test_needs = ["second"]')
    box.replace("test/test_third.py", "f6() == 60", "f0() + f6() == 80")
    assert box.values("--only", "third") == ["0", "60"]
    assert "1 passed" in box.run("test", "-q", "--only", "third")
    assert box.run("prove", "third").startswith("ok: third")


def test_every_released_name_still_names_a_patch():
    series = find_series()
    names = Path(__file__).with_name("names_of_release_1.txt").read_text().split()
    assert len(names) == 87
    assert all(name in series.named(name).names for name in names)


def test_modules_import_under_their_first_names():
    from flexfork.wheel import build_wheel

    assert build_wheel.__code__.co_filename.endswith("building/wheel.py")
