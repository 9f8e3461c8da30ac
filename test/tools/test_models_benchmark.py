"""benchmarks/models.py accepts patched torch only if a peer confirms its results."""

import importlib
import math
from pathlib import Path

import pytest


@pytest.fixture
def check(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).resolve().parents[2] / "benchmarks")
    return importlib.import_module("models").check


def side(loss=7.75, logits=1.0, gradients=1.0):
    values = {"loss": [loss], "logits": [logits, 1.0], "gradients": [gradients, 1.0]}
    return {"step 8": 1.0} | {f"{key} 8": value for key, value in values.items()}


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
    ],
)
def test_check(check, changes, accepted):
    sides = dict.fromkeys(("stock", "patched", "sdpa"), side())
    sides["none"] = side(gradients=0.0)
    assert check(8, sides | changes)[0] is accepted
