import re
import shutil
from pathlib import Path

import pytest

from flexfork.git import git
from flexfork.series_file import load_series
from flexfork.testing_commands import AUDITED
from flexfork.upstreaming.certify import Entry, Record, rotated


RECORD = "records/proofs-1.0.0.txt"


@pytest.fixture
def box(box):
    box.write_script_test("first", "torch.core.f0() >= 10", True)
    box.write_script_test("second", "torch.core.f0()", 20)
    box.write_script_test("third", "torch.core.f6()", 60)
    return box


def verdicts(output):
    return re.findall(r"(?m)^((?:ok|FAILED): [\w-]+):", output)


def claim_that_all_passed(box):
    series = load_series(box.project)
    entries = [Entry.of(series, patch, "1.0.0") for patch in series.patches]
    box.write(RECORD, "".join(f"{e.name} {e.own} {e.stack}\n" for e in entries))


def differences(box):
    groups = Record(load_series(box.project), "1.0.0").differences()
    return [[patch.name for patch in group] for group in groups]


def test_what_passes_is_recorded_and_not_run_again(box):
    box.write_script_test("third", "torch.core.f1()", 1)
    output = box.run("certify", status=1)
    assert verdicts(output) == ["ok: first", "ok: second", "FAILED: third"]
    assert "no test fails without it" in output
    box.write_script_test("third", "torch.core.f6()", 60)
    assert verdicts(box.run("certify")) == ["ok: third"]
    assert differences(box) == [[], []]


def test_a_witness_that_is_skipped_with_the_patch_is_none(box):
    box.write_script_test("third", "torch.core.f6() == 60 and self.skipTest('no')", 1)
    other = "    def test_other(self):\n        self.assertTrue(torch.core)\n\n"
    box.replace(
        "test/test_third.py", "    def test_value", f"{other}    def test_value"
    )
    assert "does not run with it" in box.run("certify", "third", status=1)


def test_a_change_below_a_patch_only_disturbs_it(box):
    claim_that_all_passed(box)
    box.replace("patches/third/message.txt", "too", "as well")
    assert differences(box) == [[], []]
    box.replace(box.workspace / "torch/core.py", "return 3", "x = 3\n    return x")
    box.commit("fixup! first")
    assert "patches/second/1.0.0.patch" in box.run("refresh")
    assert differences(box) == [["first"], ["second"]]
    box.declare("third", 'test_needs = ["first"]')
    assert differences(box) == [["first", "third"], ["second"]]


def test_an_audit_finds_a_false_record_and_writes_nothing(box):
    box.write_script_test("second", "torch.core.f0()", 21)
    claim_that_all_passed(box)
    before = (box.project / RECORD).read_text()
    output = box.run("certify", "--audit=0", "--seconds=0", status=1)
    assert verdicts(output) == ["ok: first", "FAILED: second", "ok: third"]
    assert (box.project / RECORD).read_text() == before


def test_an_audit_fails_if_it_has_no_time_for_a_changed_patch(box):
    box.replace("patches/series.toml", '"third"', '"third", "all"')
    keys = 'edits_upstream = false\ntest_needs = ["first"]'
    box.write_patch("all", "Test all\n\nThey may clash.", keys)
    box.write_script_test("all", "torch.core.f0()", 10)
    output = box.run("certify", "--audit=0", "--seconds=0", status=1)
    assert "no time for these changed patches: all. With torch 1.0.0, run" in output
    claim_that_all_passed(box)
    box.replace("torch_overlay/extra.py", "1", "2")
    output = box.run("certify", "--audit=0", "--seconds=0")
    assert "Covered 3 of the 4" in output and "whose stacks changed: all" in output


@pytest.mark.parametrize("count", [1, 66, 67, 87])
def test_every_patch_comes_round(count):
    turns = range(1000, 1000 - (-count // AUDITED))
    shares = [rotated(range(count), turn * AUDITED)[:AUDITED] for turn in turns]
    assert set().union(*shares) == set(range(count))


def test_records_of_two_branches_merge(box):
    shutil.copy(Path(__file__).parents[2] / ".gitattributes", box.project)
    shutil.rmtree(box.workspace)
    git(box.project, "init", "--initial-branch=main")
    claim_that_all_passed(box)
    box.commit("start", box.project)
    for patch in ("second", "third"):
        git(box.project, "switch", "--create", patch, "main")
        box.replace(f"test/test_{patch}.py", "test_value", "test_renamed")
        claim_that_all_passed(box)
        box.commit(patch, box.project)
    git(box.project, "merge", "second")
    assert differences(box) == [[], []]
