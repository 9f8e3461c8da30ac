import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import flexfork
from flexfork.bench import compare
from flexfork.testing.launch import SLOW_VARIABLE


def test_a_side_that_fails_is_named():
    def side(*times):
        names = ("causal", "decode")
        calls = dict.fromkeys(names, "call")
        return {"device": "GPU", "calls": calls, "times": dict(zip(names, times))}

    results = {"stock": side(3.0, "ValueError: no"), "patched": side(2.0, 1.0)}
    _, _, causal, decode, error = compare.table(results, ["causal", "decode"])
    assert causal.split()[2:] == ["3.000", "2.000", "1.50"]
    assert decode.split()[2:] == ["error", "1.000", "-"]
    assert error == "decode, stock: ValueError: no"


def test_bad_shape(box):
    assert "multiple of KEY_HEADS" in box.fails("bench", "--shape", 1, 3, 2, 8, 16)


@pytest.mark.parametrize("cores, processes", [(1, 2), (4, 4), (64, 6)])
def test_the_cores_share_the_workloads(monkeypatch, tmp_path, cores, processes):
    (tmp_path / "worker.py").write_text(
        textwrap.dedent("""
            import json, os, sys
            names = json.loads(sys.argv[1])["workloads"]
            print("{}", flush=True)
            input()
            calls, times = {x: x for x in names}, dict.fromkeys(names, os.getpid())
            print(json.dumps({"device": "", "calls": calls, "times": times}), flush=True)
            sys.stdin.read()
        """)
    )
    monkeypatch.setattr(compare, "__file__", str(tmp_path / "compare.py"))
    monkeypatch.setattr(compare, "worker_limit", lambda gpu: cores)
    names = ["causal", "window", "decode"]
    results = compare.measure(tmp_path, {"workloads": names})
    assert [sorted(x["times"]) for x in results.values()] == [sorted(names)] * 2
    assert len({n for x in results.values() for n in x["times"].values()}) == processes


@pytest.mark.skipif(os.environ.get(SLOW_VARIABLE) != "1", reason="slow")
def test_both_sides_are_timed():
    arguments = "bench --workloads decode --shape 2 4 2 200 16".split()
    process = subprocess.run(
        [sys.executable, "-m", "flexfork", *arguments],
        env=os.environ | {"PYTHONPATH": str(Path(flexfork.__file__).parents[1])},
        capture_output=True,
        text=True,
    )
    if "already patched" in process.stderr:
        pytest.skip("needs stock torch installed")
    assert process.returncode == 0, process.stderr
    name, *_, stock, patched, ratio = process.stdout.splitlines()[-1].split()
    assert name == "decode" and min(map(float, (stock, patched, ratio))) > 0
