import re
import textwrap

import pytest

from flexfork.files import write_tree


HEAD = """
import multiprocessing, os, pathlib, sys, time, unittest
sys.path.insert(0, str(pathlib.Path(__file__).parents[2]))
from helper import CONFIGURED
from torch.core import f0, f6
PATCHED = f6() == 60
"""
CHECKOUT = {
    "version.txt": "1.0.0a0\n",
    "torch/__init__.py": "raise ImportError('these are only the sources')\n",
    "pytest.ini": "[pytest]\naddopts = --from-conftest --tb=native --assert=plain\n",
    "test/conftest.py": "def pytest_addoption(parser): parser.addoption('--from-conftest', action='store_true')",
    "test/helper.py": "CONFIGURED = True\n",
    "test/inductor/__init__.py": "",
}
DECLARED = (
    '[[upstream_tests]]\nfile = "inductor/test_a.py"\nchange = "It is 60."\ntest = '
)


@pytest.fixture
def checkout(box):
    write_tree(box.root / "pytorch", {n: t.encode() for n, t in CHECKOUT.items()})
    return box.root / "pytorch"


def write(checkout, name, body):
    write_tree(checkout / "test", {name: (HEAD + textwrap.dedent(body)).encode()})


def sections(output):
    """For each heading of the report, its lines without folders."""
    found = re.findall(r"(?m)^(\w+).*\(\d+\):\n((?:    .*\n)+)", output)
    return {word: re.findall(r"    test/\w+/(.*)", lines) for word, lines in found}


def test_only_what_fails_when_patched_is_reported(box, checkout):
    write(
        checkout,
        "inductor/test_a.py",
        """
        class TestA(unittest.TestCase):
            def test_crashes(self): PATCHED and os.abort()
            def test_fails(self): self.assertEqual(f6(), 6)
            def test_fails_anyway(self): self.fail()
            def test_is_mended(self): self.assertEqual(f6(), 60)
            def test_passes(self): open("litter", "w").close()
            def test_skips(self): PATCHED and self.skipTest("why")
            @unittest.expectedFailure
            def test_unexpected(self): self.assertEqual(f6(), 60)
        """,
    )
    write(checkout, "inductor/test_b.py", "assert not PATCHED\ndef test_it(): pass")
    write(checkout, "inductor/test_c.py", "import absent_package")
    before = sorted(checkout.rglob("*"))
    output = box.run("test", "--upstream", checkout, status=1)
    report = sections(output)
    assert [line.split(": ")[:2] for line in report["PASS"]] == [
        ["test_a.py::TestA::test_crashes", "crashed"],
        ["test_a.py::TestA::test_fails", "failed"],
        ["test_a.py::TestA::test_skips", "skipped"],
        ["test_a.py::TestA::test_unexpected", "failed"],
        ["test_b.py::test_it", "error"],
    ]
    assert report["PASS"][1].endswith("AssertionError: 60 != 6")
    assert report["Not"] == [
        "test_c.py: error: ModuleNotFoundError: No module named 'absent_package'"
    ]
    assert "1 pass on both, 1 only when patched, and 1 fail or are skipped" in output
    assert sorted(checkout.rglob("*")) == before


def test_ranks_get_their_side_s_torch_and_flaky_tests_are_told_apart(box, checkout):
    write(
        checkout,
        "distributed/test_a.py",
        f"""
        def test_ranks():
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                assert pool.apply(f6) == f6()
        def test_flaky():
            if PATCHED and not os.path.exists({str(box.root / "once")!r}):
                os.mkdir({str(box.root / "once")!r})
                time.sleep(60)
        """,
    )
    output = box.run("test", "--upstream", checkout, "-n4", "--hang-seconds=8")
    assert sections(output) == {
        "Flaky": ["test_a.py::test_flaky: hung: nothing ended for 8 s"]
    }
    assert "1 pass on both" in output


def test_declared_changes_are_expected_and_must_happen(box, checkout):
    write(
        checkout,
        "inductor/test_a.py",
        """
        def test_six_and_more(): assert f0() == 0
        def test_same(): assert f6()
        class TestACPU: pass
        def test_six(self): assert f6() == 6
        TestACPU.test_six_float16_cpu = test_six
        del test_six
        """,
    )
    box.declare("third", DECLARED + '"test_six"')
    command = ("test", "--upstream", checkout, "inductor/test_a.py")
    expected = ["test_a.py::TestACPU::test_six_float16_cpu (third): It is 60."]
    assert sections(box.run(*command, "--only", "third")) == {"Changed": expected}
    box.declare("third", DECLARED + '"test_same"\n' + DECLARED + '"test_lost"')
    report = sections(box.run(*command, "--only", "third", status=1))
    assert "test_same: it passes on both" in report["DECLARED"][0]
    assert "test_lost: the file has no such test" in report["DECLARED"][1]
    report = sections(box.run(*command, "-k", "six", status=1))
    assert report["PASS"][0].startswith("test_a.py::test_six_and_more: failed")
    assert report["Declared"] == ["test_a.py::test_same (third)"]


def test_a_run_that_compares_nothing_fails(box, checkout):
    write(checkout, "inductor/test_a.py", "def test_it(): pass")
    (checkout / "test/conftest.py").write_text("import absent_package")
    output = box.run("test", "--upstream", checkout, status=1)
    assert "Nothing was compared" in output and "absent_package" in output


def test_wrong_checkouts_and_paths_are_refused(box, checkout):
    command = ("test", "--upstream", checkout)
    assert "not a PyTorch checkout" in box.fails("test", "--upstream", box.tmp)
    assert "names no test file" in box.fails(*command, "test/inductor/test_lost.py")
    assert "names no test file" in box.fails(*command, "../version.txt")
    assert "right after the checkout" in box.fails(*command, "-q", "test/inductor")
    env = box.env | {"PYTHONPATH": f"{checkout}:{box.env['PYTHONPATH']}"}
    assert "hide the built torch" in box.fails(*command, env=env)
    (checkout / "version.txt").write_text("1.1.0a0\n")
    assert "Run `git checkout v1.0.0`" in box.fails(*command)
