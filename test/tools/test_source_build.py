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
        wheel.writestr("requirements", os.environ.get("PYTORCH_EXTRA_INSTALL_REQUIREMENTS", ""))
        for path in pathlib.Path("torch").rglob("*.py"):
            wheel.write(path)
    return name
"""
PYPROJECT = (
    b'[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
)
TRITON_FILE = ".ci/docker/triton_version.txt"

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
        TRITON_FILE: b"3.6.0\n",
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
    assert wheel.read("requirements") == b"triton==3.6.0"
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


@needs_cmake
@pytest.mark.parametrize(
    "given, rocm, required",
    [
        ("a; os_name == 'posix'", "0", "a; os_name == 'posix'|triton==3.6.0"),
        ("pytorch-triton==1", "0", "pytorch-triton==1"),
        ("", "1", ""),
    ],
)
def test_the_user_s_own_requirements_are_kept(tmp_path, given, rocm, required):
    files = {"backend.py": BACKEND, "pyproject.toml": PYPROJECT}
    write_tree(
        tmp_path / "source",
        files | {".flexfork-version": b"1", TRITON_FILE: b"3.6.0\n"},
    )
    env = os.environ | {"PYTORCH_EXTRA_INSTALL_REQUIREMENTS": given, "USE_ROCM": rocm}
    options = [
        f"-DPYTHON={sys.executable}",
        f"-DSOURCE={tmp_path}/source",
        f"-DDIST={tmp_path}",
    ]
    cmake(*options, "-P", ROOT / "tools/build_torch.cmake", env=env)
    wheel = zipfile.ZipFile(tmp_path / "torch-1-py3-none-any.whl")
    assert wheel.read("requirements").decode() == required


def test_a_build_with_fewer_patches_keeps_nothing_of_the_others(box, stock_files):
    box.replace("patches/series.toml", '"third"', '"third", "none"')
    box.write_patch("none", "Test\n\nIt edits nothing.", "edits_upstream = false")
    box.write("test/test_none.py", "")
    setup = b"import setuptools; setuptools.setup(name='torch', packages=['torch'])"
    write_tree(box.site, {"version.txt": b"1.0.0\n", "setup.py": setup})
    os.utime(box.site / "torch/core.py", (0, 0))
    target = box.root / "patched"
    staged = target / "build/lib.linux-x86_64-cpython-311/torch"
    build = [sys.executable, "setup.py", "build_py", "-d", staged.parent]
    for only, has_extra in (("first", True), ("none", False)):
        box.run("source", box.site, "-o", target, "--only", only)
        subprocess.run(build, cwd=target, check=True)
        assert (staged / "extra.py").exists() == has_extra
    assert (staged / "core.py").read_bytes() == stock_files["torch/core.py"]


def test_a_second_run_touches_only_what_changed(box):
    (box.site / "version.txt").write_text("1.0.0\n")
    target = box.root / "patched"
    box.run("source", box.site, "-o", target)
    write_tree(target, {"build/lib/libtorch.so": b""})
    untouched = (target / "torch/lib/libtorch.so").stat().st_ino

    box.run("source", box.site, "-o", target, "--only", "third")
    assert "return 20" not in (target / "torch/core.py").read_text()
    assert (
        not (target / "torch/extra.py").exists()
        and (target / "build/lib/libtorch.so").exists()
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
