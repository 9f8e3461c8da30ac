"""A miniature torch and a miniature series, so that the tool's tests take no time."""

import base64
import hashlib
import os
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import pytest

import flexfork
from flexfork.files import write_tree


CORE = "".join(f"def f{i}():\n    return {i}\n\n\n" for i in range(8))
TORCH = {
    "torch/__init__.py": b"from torch.version import __version__\n",
    "torch/version.py": b"__version__ = '1.0.0+cpu'\n",
    "torch/core.py": CORE.encode(),
    "torch/lib/libtorch.so": os.urandom(200_000),
    "torch-1.0.0.dist-info/METADATA": b"Metadata-Version: 2.1\nName: torch\nVersion: 1.0.0\n",
    "torch-1.0.0.dist-info/WHEEL": b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
}
SERIES = """
format = 2
release = 1
bases = ["1.0.0"]
default_base = "1.0.0"

[[group]]
patches = ["first", "second", "third"]
"""
# Each patch's message, and the keys that only it has.
PATCHES = {
    "first": ("Change f0\n\nIt was wrong.\n", 'overlay = ["extra.py"]\n'),
    "second": ("Change f0 again\n\nIt was still wrong.\n", 'needs = ["first"]\n'),
    "third": ("Change f6\n\nIt was wrong too.\n", ""),
}
# Each patch's edit, and what its test asserts.
EDITS = {
    "first": ("return 0", "return 10", "f0() >= 10"),
    "second": ("return 10", "return 20", "f0() == 20"),
    "third": ("return 6", "return 60", "f6() == 60"),
}
SCRIPT_TEST = """\
# Owner(s): ["module: core"]
from unittest import main as run_tests, TestCase

import torch.core


class TestCore(TestCase):
    def test_value(self):
        self.assertEqual({}, {})


if __name__ == "__main__":
    run_tests()
"""


def with_record(files):
    def row(name, content):
        digest = (
            base64.urlsafe_b64encode(hashlib.sha256(content).digest())
            .decode()
            .rstrip("=")
        )
        return f"{name},sha256={digest},{len(content)}\n"

    record = "torch-1.0.0.dist-info/RECORD"
    rows = "".join(row(*item) for item in files.items()) + f"{record},,\n"
    return {**files, record: rows.encode()}


class Sandbox:
    def __init__(self, root):
        self.root = root
        self.project, self.site, self.tmp = (
            root / "my project",
            root / "site packages",
            root / "tmp",
        )
        self.workspace = self.project / ".workspace/1.0.0"
        self.env = {
            **os.environ,
            "PYTHONPATH": f"{self.site}:{Path(flexfork.__file__).parent.parent}",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTORCH_TEST_WITH_SLOW": "0",
            "TMPDIR": str(self.tmp),
        }

    def start(self, *args, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        options = {"cwd": self.project, "env": self.env, **pipes, **options}
        return subprocess.Popen(
            [sys.executable, "-m", "flexfork", *map(str, args)], **options
        )

    def run(self, *args, status=0, **options):
        process = self.start(*args, **options)
        out, err = process.communicate()
        assert process.returncode == status, out + err
        assert "Traceback" not in err
        assert not list(self.tmp.glob("flexfork-*"))
        return out + err if status else out

    def fails(self, *args, **options):
        """The one error message, after checking that nothing was half written."""
        output = self.run(*args, status=1, **options)
        (message,) = [
            line for line in output.splitlines() if line.startswith("flexfork: error")
        ]
        assert not (self.project / "dist").exists()
        return message

    def values(self, *options):
        script = "from torch.core import *; print(f0(), f6())"
        return self.run("run", *options, "--", "python", "-c", script).split()

    def wheel(self, files=TORCH, unrecorded=None):
        path = self.root / "torch-1.0.0-py3-none-any.whl"
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in {**with_record(files), **(unrecorded or {})}.items():
                archive.writestr(name, content)
        return path

    def replace(self, path, old, new):
        path = self.project / path
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def write_patch(self, name, message, keys):
        keys = f'upstream = "Not submitted"\ntests = ["test_{name}.py"]\n{keys}'
        files = {"message.txt": message.encode(), "patch.toml": keys.encode()}
        write_tree(self.project / "patches" / name, files)

    def declare(self, patch, line):
        with (self.project / "patches" / patch / "patch.toml").open("a") as file:
            file.write(f"{line}\n")

    def write(self, path, text):
        write_tree(self.project, {path: textwrap.dedent(text).encode()})

    def write_script_test(self, patch, expression, value):
        """In PyTorch's style, which `verify` can run."""
        self.write(f"test/test_{patch}.py", SCRIPT_TEST.format(expression, value))

    def commit(self, subject, folder=None):
        git = [
            "git",
            "-C",
            folder or self.workspace,
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@localhost",
        ]
        subprocess.run([*git, "add", "-A"], check=True)
        subprocess.run([*git, "commit", "-qm", subject], check=True)


@pytest.fixture(scope="session")
def pristine_sandbox(tmp_path_factory):
    box = Sandbox(tmp_path_factory.mktemp("sandbox"))
    box.tmp.mkdir()
    write_tree(box.site, with_record(TORCH))
    files = {"patches/series.toml": SERIES, "torch_overlay/extra.py": "VALUE = 1\n"}
    for name, (_, _, claim) in EDITS.items():
        files[f"test/test_{name}.py"] = (
            f"from torch.core import *\ndef test_it(): assert {claim}\n"
        )
    write_tree(box.project, {name: text.encode() for name, text in files.items()})
    for name, (message, keys) in PATCHES.items():
        box.write_patch(name, message, keys)
    box.run("edit")
    for name, (old, new, _) in EDITS.items():
        box.replace(box.workspace / "torch/core.py", old, new)
        box.commit(f"fixup! {name}")
    box.run("refresh")
    return box


@pytest.fixture
def box(pristine_sandbox, tmp_path):
    subprocess.run(["cp", "-a", f"{pristine_sandbox.root}/.", tmp_path], check=True)
    return Sandbox(tmp_path)


@pytest.fixture
def stock_files():
    return dict(TORCH)
