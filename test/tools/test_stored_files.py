"""What users stored with an earlier release opens whole."""

import importlib
import json
import pickle
import shutil
from pathlib import Path

import pytest

import torch
import torch.utils._pytree as pytree
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.testing._internal.common_fake_world import fake_world
from torch.testing._internal.common_flex_attention import assert_near, dense_attention


FIXTURES = Path(__file__).parent / "fixtures"
BASES = [path.stem.rpartition("_")[2] for path in sorted(FIXTURES.glob("*.zip"))]
BASE = torch.__version__.partition("+")[0]
MASKS = (
    "closure partial object operators noop sliced lists microbatch packed plan shard"
)


@pytest.fixture(scope="module", params=BASES)
def stored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored") / request.param
    shutil.unpack_archive(FIXTURES / f"release_1_on_{request.param}.zip", folder)
    return folder


@pytest.fixture
def writer(monkeypatch):
    monkeypatch.syspath_prepend(FIXTURES)
    return importlib.import_module("write_stored_files")


def unpickled(path):
    return pickle.loads(path.read_bytes())


# PyTorch's own class for a mesh's layout differs between the bases.
on_this_base = pytest.mark.parametrize("stored", [BASE], indirect=True)


@pytest.mark.parametrize("name", MASKS.split())
def test_mask(stored, writer, name):
    expected = json.loads((stored / "masks.json").read_text())[name]
    saved = torch.load(stored / f"{name}.pt", weights_only=True)
    for mask in (saved, unpickled(stored / f"{name}.pickle")):
        assert writer.contents(mask) == expected
        assert writer.contents(pytree.tree_map(torch.clone, mask)) == expected


def test_mask_that_was_saved_and_then_pickled(stored, writer):
    expected = json.loads((stored / "masks.json").read_text())["closure"]
    assert writer.contents(unpickled(stored / "traced.pickle")) == expected


def test_the_pickles_name_our_functions(stored):
    names = {
        "microbatch": b"_from_row",
        "plan": b"_at_positions",
        "packed": b"_within",
        "traced": b"TracedMaskMod",
    }
    for file, name in names.items():
        assert name in (stored / f"{file}.pickle").read_bytes()


def test_tree_spec_takes_a_new_mask(stored, writer):
    mask = writer.build(writer.causal_documents(writer.IDS.flip(0)))
    leaves, spec = pytree.tree_flatten(mask)
    other = pytree.tree_structure(writer.build(writer.Packing(writer.IDS)))
    text = (stored / "spec.json").read_text()
    for loaded in (pytree.treespec_loads(text), unpickled(stored / "spec.pickle")):
        assert loaded == spec and loaded != other
        rebuilt = pytree.tree_unflatten(leaves, loaded)
        assert writer.contents(rebuilt) == writer.contents(mask)


def test_exported_program_takes_a_new_mask(stored, writer):
    program = torch.export.load(stored / "program.pt2")
    x, score_mod = torch.randn(2, 2, writer.LENGTH, 4), writer.Attention().score_mod
    new = writer.build(writer.causal_documents(writer.IDS.flip(0)))
    for mask in (new, program.example_inputs[0][1]):
        expected = dense_attention(x, x, x, mask.mask_mod, score_mod)
        assert_near(program.module()(x, mask), expected)


@on_this_base
def test_meshes(stored):
    with fake_world(4, rank=1):
        root = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        expected = {"root": root, "dp": root["dp"], "flat": root._flatten("all")}
        meshes = unpickled(stored / "meshes.pickle")
        assert meshes == expected
        ranks = {name: mesh.mesh.tolist() for name, mesh in meshes.items()}
        assert ranks == {"root": [[0, 1], [2, 3]], "dp": [1, 3], "flat": [0, 1, 2, 3]}
        assert meshes["root"]["tp"].get_local_rank() == 1
        assert meshes["dp"].get_group().size() == 2


@on_this_base
def test_dtensor(stored):
    with fake_world(4, rank=1):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        tensor = torch.load(stored / "dtensor.pt", weights_only=True)
        assert (tensor.device_mesh, tensor.shape) == (mesh, (4, 3))
        assert tensor.placements == (Shard(0), Replicate())
        assert (2 * tensor).to_local().tolist() == [[0, 2, 4], [6, 8, 10]]
