"""The example and the commands that are built on it. `flexfork test` gives them patched torch."""

import importlib
import importlib.metadata
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from flexfork.view import environment


ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture
def benchmark_module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


def python(*arguments, path=()):
    process = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment(*path),
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return process


def verdicts(cells, examples=ROOT / "examples"):
    worker = ROOT / "benchmarks/composability_worker.py"
    process = python(worker, *cells, path=[examples, ROOT])
    print(process.stdout, process.stderr)
    return {cell: rest for cell, *rest in map(json.loads, process.stdout.splitlines())}


def test_a_run_learns_and_resumes_in_another_layout(tmp_path):
    text, saved = tmp_path / "text", tmp_path / "saved"
    (text / "nested").mkdir(parents=True)
    for i in range(9):
        (text / "nested" / f"{i}.txt").write_text(f"Document {i} is short. " * (i + 1))
    (text / "image").write_bytes(bytes(range(256)))
    script = [
        ROOT / "examples/train.py",
        "--device=cpu",
        f"--text={text}",
        "--length=64",
    ]
    script += ["--steps=8", "--log-every=1", "--learning-rate=0.05", f"--save={saved}"]

    def losses(process):
        lines = re.findall(
            r"step (\d)/8  loss (\S+) .* tokens/s .* GiB", process.stdout
        )
        return {int(step): float(loss) for step, loss in lines}

    whole = losses(python(*script, "--save-every=4"))
    assert whole[8] < whole[1] - 1
    (saved / "step-8/.metadata").unlink()  # As if the run had died while saving.
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    resumed = losses(python(*torchrun, "--nproc-per-node=2", *script, "--pp=2"))
    assert resumed == pytest.approx({i: whole[i] for i in range(5, 9)}, abs=2e-4)


def test_no_gloo_thread_is_left_to_abort_the_exit():
    code = """
import pathlib, runpy, sys
runpy.run_path(sys.argv.pop(1), run_name="__main__")
print(*(x.read_text() for x in pathlib.Path("/proc/self/task").glob("*/comm")))
"""
    options = ["--device=cpu", "--length=64", "--steps=1", f"--text={ROOT / 'docs'}"]
    examples = ROOT / "examples"
    process = python("-c", code, examples / "train.py", *options, path=[examples])
    assert "step 1/1" in process.stdout and "pt_gloo_runloop" not in process.stdout


def test_a_seeded_sample_of_the_table_is_right(benchmark_module):
    seed = int(importlib.metadata.version("torch").split(".")[1])  # One for each base.
    cells = benchmark_module("composability").sample(2, seed)
    results = verdicts(cells)
    assert [results[cell][0] for cell in cells] == ["right", "right"]


def test_the_table_tells_errors_and_wrong_results_from_right_ones(tmp_path):
    examples = shutil.copytree(ROOT / "examples", tmp_path / "examples")
    with open(examples / "parallelize.py", "a") as file:
        file.write(
            """
def apply_compile(model, backend):
    raise KeyError("planted")

def apply_checkpointing(model):
    model.head.weight.register_hook(lambda gradient: gradient * 1.001)

def apply_expert_parallelism(model, mesh):  # Skips the experts' sum over the ranks.
    pass

def apply_tensor_parallelism(model, mesh):
    torch.ops._c10d_functional.all_reduce(torch.ones(1), "sum", mesh.get_group().group_name)
"""
        )
    results = verdicts(["compiled", "checkpointing", "ep", "tp"], examples)
    assert results["tp"] == [
        "error",
        "RuntimeError: nothing waited for 1 of the collectives",
    ]
    assert results["compiled"] == ["error", "KeyError: 'planted'"]
    assert results["checkpointing"][0] == results["ep"][0] == "wrong"
    assert results["checkpointing"][1].startswith("head.weight is off by 1.0e-03")


def test_the_table_replaces_only_what_lies_between_its_markers(benchmark_module):
    command = benchmark_module("composability")
    right = {cell: command.Result(cell, "right", "") for cell in command.CELLS}
    stock = right | {"fsdp+tp": command.Result("fsdp+tp", "wrong", "")}
    content = command.table(stock, right, "torch")
    assert "| Tensor | **wrong** / ✓ | ✓ / ✓ |  |" in content
    assert content.count("/ ✓") == len(command.CELLS)

    page = f"above\n{command.START}\nold\n{command.END}\nbelow\n"
    assert command.with_table(page, content) == page.replace("old", content)
    with pytest.raises(SystemExit, match="Mark the table's place"):
        command.with_table("above\n", content)


@pytest.mark.parametrize(
    "last, agree", [(2.0, True), (2.5, True), (3.0, False), (float("nan"), False)]
)
def test_loss_curves_are_compared_by_their_means(benchmark_module, last, agree):
    compare = benchmark_module("training").compare_losses
    assert compare([2.0] * 40, [2.0] * 39 + [last], nudged=[3.0] * 40) == agree
