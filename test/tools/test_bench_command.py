import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import flexfork
from flexfork.bench import compare
from flexfork.errors import FlexforkError
from flexfork.testing.launch import SLOW_VARIABLE
from flexfork.testing.machine import Gpu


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


@pytest.fixture
def measure(monkeypatch, tmp_path):
    """Measures with workers that report their process id as the time."""
    (tmp_path / "worker.py").write_text(
        textwrap.dedent("""
            import json, os, sys
            names = json.loads(sys.argv[1])["workloads"]
            if "killed" in names:
                os.close(0)
                print("{}", flush=True)
                os.kill(os.getpid(), 9)
            print("{}", flush=True)
            calls, times = {x: x for x in names}, dict.fromkeys(names, os.getpid())
            for _ in sys.stdin:
                report = {"device": "", "calls": calls, "times": times}
                print(json.dumps(report), flush=True)
        """)
    )
    monkeypatch.setattr(compare, "__file__", str(tmp_path / "compare.py"))
    monkeypatch.setattr(compare, "find_gpu", lambda *_: Gpu("GPU", 24 * 2**30, "3.6"))

    def measure(names, room, shape=None):
        monkeypatch.setattr(compare, "worker_limit", lambda gpu: room)
        return compare.measure(tmp_path, {"workloads": names, "shape": shape})

    return measure


@pytest.mark.parametrize(
    "room, shape, processes",
    [
        (1, None, 2),
        (4, None, 4),
        (64, None, 6),
        (64, [1, 8, 8, 1024, 64], 6),
        (64, [10, 32, 8, 16384, 128], 2),
    ],
)
def test_the_cores_and_memory_share_the_workloads(measure, room, shape, processes):
    names = ["causal", "window", "decode"]
    results = measure(names, room, shape)
    assert [sorted(x["times"]) for x in results.values()] == [sorted(names)] * 2
    assert len({n for x in results.values() for n in x["times"].values()}) == processes


def test_a_killed_worker_is_named(measure):
    with pytest.raises(FlexforkError, match="stock torch, with status -9"):
        measure(["killed"], 2)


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
