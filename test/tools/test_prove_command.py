import os
import signal

import pytest


NEW = "def test_it():\n    from torch.extra import VALUE\n    assert VALUE == 1\n"
SHIPS = "def test_ships():\n    import importlib.util\n    assert importlib.util.find_spec('torch.extra')\n"
FIX = "from torch.core import *\ndef test_fix(): assert f0() == 10\n"


def verdict(box, test, *options, patch="first", status=0):
    box.write(f"test/test_{patch}.py", test)
    return box.run("prove", *options, patch, status=status).splitlines()[-1]


def test_prove(box):
    assert box.run("prove").count("test_it fails without it; 1 passed") == 3


@pytest.mark.parametrize(
    "test, reason",
    [
        ("def test_it(): assert True", "no test fails without it"),
        (SHIPS, "no test fails without it"),
        ("def test_it(): import torch.extra", "no test fails without it"),
        ("import pytest\ndef test_it(): pytest.skip()", "no test fails without it"),
        ("def test_it(): assert False", "fail with it"),
        (f"import pytest\n{NEW}    pytest.skip()\n{SHIPS}", "does not run with it"),
    ],
)
def test_what_is_no_proof(box, test, reason):
    assert reason in verdict(box, test, status=1)


@pytest.mark.parametrize(
    "test",
    [
        NEW,
        "from torch.extra import VALUE\ndef test_it(): assert VALUE",
        "import torch.extra\ndef test_it(): assert torch.extra.VALUE",
    ],
)
def test_a_new_name_is_reported_as_new(box, test):
    assert verdict(box, test, "--quick").startswith("ok: first: new, ")


def test_a_new_keyword_is_new_and_needs_all_its_tests_to_pass(box):
    box.replace(box.workspace / "torch/core.py", "def f6()", "def f6(scale=1)")
    box.commit("fixup! third")
    box.run("refresh")
    test = "from torch.core import *\ndef test_it(): assert f6(scale=2)\n"
    assert "ok: third: new, " in verdict(box, test, "--quick", patch="third")
    test += "def test_other(): assert f6(scale=2) == 120\n"
    assert "fail with it" in verdict(box, test, "--quick", patch="third", status=1)


@pytest.mark.parametrize(
    "fault, words",
    [("None.shape", "fails"), ("os.abort()", "crashes"), ("time.sleep(60)", "hangs")],
)
def test_a_fault_of_any_kind_is_a_witness(box, fault, words):
    test = f"import os, time\nfrom torch.core import *\ndef test_it(): f0() or {fault}"
    limit = ["--hang-seconds=5"] if words == "hangs" else []
    assert f"ok: first: test_it {words} without it" in verdict(box, test, *limit)


@pytest.mark.parametrize("options", [[], ["--quick"]])
@pytest.mark.parametrize("module", ["", '"""Words."""\n', "OTHER = 1\n"])
def test_an_emptied_module_fails(box, options, module):
    box.write("torch_overlay/extra.py", module)
    reason = "fail with it" if "=" in module else "extra.py is empty"
    assert reason in verdict(box, SHIPS + FIX + NEW, *options, status=1)


def test_quick_runs_the_tests_of_what_has_nothing_to_fail_without(box):
    box.declare("third", 'fixed_upstream = ["1.0.0"]')
    assert "do not pass" in box.run("prove", "--quick", "third", status=1)


def test_a_signal_ends_the_tests_and_leaves_nothing(box):
    started = box.root / "started"
    os.mkfifo(started)
    test = f"import os, time\ndef test_it():\n    open({str(started)!r}, 'w').write(str(os.getpid()))\n    time.sleep(60)"
    box.write("test/test_first.py", test)
    process = box.start("prove")
    test_process = int(started.read_text())
    process.send_signal(signal.SIGTERM)
    process.communicate(timeout=30)
    assert process.returncode == 128 + signal.SIGTERM
    assert not list(box.tmp.glob("flexfork-*"))
    with pytest.raises(ProcessLookupError):
        os.kill(test_process, 0)
