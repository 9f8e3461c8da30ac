"""torchtitan's own trainer, on its debug Llama with FlexAttention and a document mask."""

import importlib.metadata
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

import torch
from flexfork.view import environment
from torch.testing._internal.common_utils import TEST_WITH_SLOW


ROOT = Path(__file__).resolve().parents[2]
RELEASE = "0.2.2" if torch.__version__.startswith("2.11.") else "0.4.0"
LAYOUTS = {
    "0.2.2": ["whole", "tp", "pp", "cp", "cp+ptrr"],
    "0.4.0": ["whole", "tp", "pp", "cp", "tp+graph", "cp+graph", "pp+graph"],
}[RELEASE]
# examples/torchtitan_plan.py, which stock torch cannot run.
WITH_PLAN = ["cp+plan"] if RELEASE == "0.2.2" else []

pytestmark = pytest.mark.skipif(
    not TEST_WITH_SLOW, reason="test is slow; run with PYTORCH_TEST_WITH_SLOW"
)


def write_assets(folder):
    """A tokenizer and documents, where the debug configuration looks for them."""
    from tokenizers import models, pre_tokenizers, Tokenizer

    words = [f"w{i}" for i in range(100)]
    vocabulary = {word: i for i, word in enumerate(["<s>", "</s>", *words])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    (folder / "tokenizer").mkdir(parents=True)
    tokenizer.save(str(folder / "tokenizer/tokenizer.json"))
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer/tokenizer_config.json").write_text(json.dumps(special))

    # Each document has a few words of its own, so that a wrong mask changes the loss.
    rng = random.Random(0)
    texts = [
        rng.choices(rng.sample(words, 5), k=rng.randint(20, 400)) for _ in range(99)
    ]
    lines = [json.dumps({"text": " ".join(text)}) for text in texts]
    (folder / "c4_test").mkdir()
    (folder / "c4_test/data.json").write_text("\n".join(lines))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    try:
        installed = importlib.metadata.version("torchtitan")
    except importlib.metadata.PackageNotFoundError:
        installed = None
    if installed != RELEASE:
        pytest.skip(f"needs torchtitan=={RELEASE} with this torch")
    folder = tmp_path_factory.mktemp("torchtitan")
    write_assets(folder / "tests/assets")
    return folder


def train(folder, name, layouts, env):
    """Returns a function that gives a layout's result, or fails with the worker's output."""
    worker = Path(__file__).with_name("fixtures") / "torchtitan_worker.py"
    process = subprocess.run(
        [sys.executable, worker, name, "seed", *layouts],
        cwd=folder,
        env=env | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "cache")},
        capture_output=True,
        text=True,
    )

    def result(layout):
        path = folder / name / f"{layout}.json"
        # A failure after the last result is the last layout's.
        is_done = path.exists() and not (process.returncode and layout == layouts[-1])
        assert is_done, process.stderr
        values = json.loads(path.read_text())
        assert len(values["losses"]) == 3
        return values

    return result


@pytest.fixture(scope="module")
def patched(folder):
    env = environment(ROOT, ROOT / "examples")
    return train(folder, "patched", LAYOUTS + WITH_PLAN, env)


@pytest.fixture(scope="module")
def stock(folder):
    installed = importlib.metadata.distribution("torch")
    if installed.locate_file("torch/_flexfork.py").exists():
        pytest.skip("the installed torch is patched, so there is no stock one")
    env, view = environment(ROOT), Path(torch.__file__).parents[1]
    entries = env["PYTHONPATH"].split(os.pathsep)
    env["PYTHONPATH"] = os.pathsep.join(e for e in entries if Path(e) != view)
    return train(folder, "stock", LAYOUTS, env)


@pytest.mark.parametrize("layout", LAYOUTS[1:] + WITH_PLAN)
def test_two_ranks_train_as_one(patched, layout):
    actual, expected = patched(layout), patched("whole")
    assert actual["losses"] == pytest.approx(expected["losses"], abs=1e-5)
    # On stock torch too, this release's pipeline does not divide gradients by the tokens.
    scale = 1024 if (RELEASE, layout) == ("0.2.2", "pp") else 1
    norms = [norm / scale for norm in actual["norms"]]
    assert norms == pytest.approx(expected["norms"], rel=2e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_patched_torch_trains_as_stock(patched, stock, layout):
    actual, expected = patched(layout), stock(layout)
    assert actual["is patched"] and not expected["is patched"]
    assert actual["losses"] == pytest.approx(expected["losses"], abs=1e-5)
    assert actual["norms"] == pytest.approx(expected["norms"], rel=1e-5)
