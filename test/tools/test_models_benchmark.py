"""benchmarks/models.py needs a peer to confirm patched torch, and survives its workers."""

import importlib
import math
import os
import sys
from pathlib import Path

import pytest


@pytest.fixture
def models(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).resolve().parents[2] / "benchmarks")
    return importlib.import_module("models")


def side(loss=7.75, logits=1.0, gradients=1.0):
    values = {"loss": [loss], "logits": [logits, 1.0], "gradients": [gradients, 1.0]}
    return {"ms": 1.0} | values


@pytest.mark.parametrize(
    "changes, accepted",
    [
        ({}, True),
        ({"sdpa": {}}, True),
        ({"sdpa": {}, "stock": {}}, False),
        ({"patched": {}}, False),
        ({"patched": side(loss=math.nan)}, False),
        ({"patched": side(logits=2.0)}, False),
        ({"patched": side(gradients=2.0)}, False),
        ({"sdpa": side(gradients=2.0)}, False),
        ({"none": side()}, False),
        ({"none": {}}, False),
        ({"stock": side(loss=0.0)}, False),
    ],
)
def test_check(models, changes, accepted):
    sides = dict.fromkeys(("stock", "patched", "sdpa"), side())
    sides["none"] = side(gradients=0.0)
    assert models.check(sides | changes)[0] is accepted


# A model's name tells one side what to do, and when: "stock warm hang".
WORKER = """
import json, os, pathlib, sys, time
side, folder, rows = sys.argv[1], pathlib.Path(sys.argv[2]), json.loads(sys.argv[3])
beats, go = folder / "beats", folder / "go"

def act(model, phase):
    if model == f"{side} {phase} hang":
        time.sleep(600)
    if model == f"{side} {phase} exit":
        sys.exit("the reason")
    while model == f"{side} {phase} beat" and not go.exists():
        with beats.open("a") as file:
            file.write(".")
        time.sleep(0.01)
    while model == f"{side} run watch" and not beats.exists():
        time.sleep(0.01)
    if model == f"{side} {phase} watch":
        time.sleep(0.2)
        before = beats.read_text()
        time.sleep(0.2)
        go.touch()
        return {"quiet": beats.read_text() == before}
    if model == f"{side} {phase} large" and not go.exists():
        go.touch()
        return {"error": "full", "lacked memory": True}
    return {"ms": 1.0} if phase == "run" else {}

print(json.dumps([act(model, "warm") for model, _ in rows]), flush=True)
for line in sys.stdin:
    model, _, turn = json.loads(line)
    with (folder / "turns").open("a") as file:
        print(side, turn, file=file)
    print(json.dumps(act(model, "run")), flush=True)
"""


@pytest.fixture
def run(models, tmp_path):
    """Returns the figures by model, and the most workers that lived at once."""

    def run(*names, jobs=8, timeout=60):
        workers, live = [], []

        def start(side, rows):
            command = [sys.executable, "-Sc", WORKER, side, str(tmp_path)]
            workers.append(models.Worker(command, dict(os.environ), rows))
            live.append(sum(x.process.returncode is None for x in workers))
            return workers[-1]

        pool = models.Pool(start, jobs, timeout, timeout)
        rows = [models.Row(name, 8) for name in names]
        results = {row.model: sides for row, sides in pool.run(rows)}
        assert all(x.process.returncode is not None for x in workers)
        return results, max(live)

    return run


@pytest.mark.parametrize(
    "fault, message",
    [
        ("stock warm exit", "the reason"),
        ("stock warm hang", "out of time"),
        ("patched run exit", "the reason"),
        ("patched run hang", "out of time"),
        ("none warm exit", "the reason"),
        ("none run exit", "the reason"),
    ],
)
def test_a_fault_costs_one_cell(run, fault, message):
    results, _ = run(fault, "sound", jobs=3, timeout=3)
    assert message in results[fault].pop(fault.split()[0])["error"]
    assert [x for row in results.values() for x in row.values()] == [{"ms": 1.0}] * 5


def test_the_sides_of_a_row_take_turns(run, tmp_path):
    run("sound")
    turns = [f"{side} {n}" for n in range(4) for side in ("stock", "patched", "none")]
    assert (tmp_path / "turns").read_text().splitlines() == turns


def test_jobs_bound_the_live_workers(run):
    results, most = run(*"abcde", jobs=6)
    assert (sorted(results), most) == (list("abcde"), 5)


def test_a_ready_row_is_timed_with_the_others_paused(run):
    results, _ = run("stock warm beat", "stock run watch")
    assert list(results) == ["stock run watch", "stock warm beat"]
    assert results["stock run watch"]["stock"] == {"quiet": True}


def test_a_row_that_lacked_memory_runs_again_after_the_warm_ups(run):
    results, _ = run("stock warm beat", "stock run large")
    assert results["stock run large"]["stock"] == {"ms": 1.0}
