"""Everything up to upstream's build, on a small checkout made of the installed base's files."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from flexfork.files import write_tree
from flexfork.patching import pristine_inputs
from flexfork.series_file import load_series
from flexfork.upstream import TorchFolder


ROOT = Path(__file__).resolve().parents[2]
# Stands in for upstream's build, and records what that would be given.
BACKEND = b"""
import os, pathlib, zipfile

def build_wheel(folder, *args, **kwargs):
    name = f"torch-{os.environ['PYTORCH_BUILD_VERSION']}-py3-none-any.whl"
    with zipfile.ZipFile(os.path.join(folder, name), "w") as wheel:
        wheel.writestr("generator", os.environ["CMAKE_GENERATOR"])
        for path in pathlib.Path("torch").rglob("*.py"):
            wheel.write(path)
    return name
"""
PYPROJECT = (
    b'[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
)

needs_cmake = pytest.mark.skipif(
    not (shutil.which("cmake") and shutil.which("ninja")),
    reason="needs cmake and ninja",
)


def cmake(*args, env=None):
    subprocess.run(["cmake", *map(str, args)], check=True, env=env)


@needs_cmake
def test_cmake_patches_a_copy_and_drives_the_build(tmp_path):
    series, stock = load_series(ROOT), TorchFolder(Path(sysconfig.get_path("platlib")))
    if stock.read("torch/version.py") is None or stock.stamp():
        pytest.skip("needs stock torch in site-packages")
    checkout, build = tmp_path / "py torch", tmp_path / "build folder"
    files = pristine_inputs(series, stock, series.patches)
    files |= {
        "torch/__init__.py": stock.read("torch/__init__.py"),
        "backend.py": BACKEND,
    }
    files |= {
        "pyproject.toml": PYPROJECT,
        "version.txt": f"{stock.base()}a0\n".encode(),
    }
    write_tree(checkout, files)

    options = [
        f"-DPYTORCH_SOURCE_DIR={checkout}",
        f"-DPython3_EXECUTABLE={sys.executable}",
    ]
    cmake("-S", ROOT, "-B", build, "-G", "Ninja", *options)
    cmake("--build", build)

    wheel = zipfile.ZipFile(
        build / f"dist/torch-{stock.base()}+flexfork.{series.release}-py3-none-any.whl"
    )
    assert wheel.read("generator") == b"Ninja"
    assert b"register_block_mask" in wheel.read("torch/nn/attention/flex_attention.py")
    assert {"torch/_flexfork.py", "torch/nn/attention/_captures.py"} < set(
        wheel.namelist()
    )
    assert (build / "pytorch/test/inductor/test_block_mask_pytree.py").exists()
    assert all(
        (checkout / name).read_bytes() == content for name, content in files.items()
    )


@needs_cmake
def test_cmake_repacks_and_runs_ctest(box):
    shutil.copy(ROOT / "CMakeLists.txt", box.project)
    shutil.copytree(ROOT / "tools", box.project / "tools")
    build = box.root / "build"
    options = [
        f"-DFLEXFORK_STOCK_WHEEL={box.wheel()}",
        f"-DPython3_EXECUTABLE={sys.executable}",
    ]
    cmake("-S", box.project, "-B", build, "-G", "Ninja", *options)
    cmake("--build", build, env=box.env)
    assert os.listdir(build / "dist") == ["torch-1.0.0+flexfork.1-py3-none-any.whl"]
    printed = subprocess.check_output(["ctest", "--test-dir", build], env=box.env)
    assert printed.count(b"Passed") == 2


def test_a_second_run_touches_only_what_changed(box):
    (box.site / "version.txt").write_text("1.0.0\n")
    target = box.root / "patched"
    box.run("source", box.site, "-o", target)
    write_tree(target, {"build/object.o": b""})
    untouched = (target / "torch/lib/libtorch.so").stat().st_ino

    box.run("source", box.site, "-o", target, "--only", "third")
    assert "return 20" not in (target / "torch/core.py").read_text()
    assert (
        not (target / "torch/extra.py").exists()
        and (target / "build/object.o").exists()
    )
    assert (target / "torch/lib/libtorch.so").stat().st_ino == untouched


def test_wrong_folders_are_refused(box):
    assert "not a PyTorch checkout" in box.fails(
        "source", box.site, "-o", box.root / "out"
    )
    (box.site / "version.txt").write_text("1.0.0\n")
    assert "did not put there" in box.fails("source", box.site, "-o", box.project)
    assert "inside the checkout" in box.fails(
        "source", box.site, "-o", box.site / "out"
    )
