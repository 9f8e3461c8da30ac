import subprocess
import sys

import pytest

import flexfork
from flexfork.files import write_tree
from flexfork.stamp import Stamp, STAMP_PATH


FORWARD = ("flex-hopper-forward",)
BOTH = (*FORWARD, "flex-hopper-backward")
ALL = (*BOTH, "flex-hopper-default")


def install(box, patches=None, capability=None, switch=None, hip=None):
    """Gives the miniature torch a GPU, and the marks of those patches."""
    cuda = (
        f"def is_available(): return {capability is not None}\n"
        "def device_count(): return 1\n"
        "def get_device_name(i): return 'Card'\n"
        f"def get_device_capability(i): return {capability}\n"
    )
    files = {
        "torch/__init__.py": "from torch import cuda, version\nprint('noise')\n",
        "torch/version.py": f"__version__ = '1.0.0'\ncuda = '13.0'\nhip = {hip!r}\n",
        "torch/cuda.py": cuda,
        "torch/_inductor/config.py": f"flex_attention_hopper = {switch}\n"
        if switch is not None
        else "",
        "triton.py": "",
    }
    write_tree(box.site, {name: text.encode() for name, text in files.items()})
    if patches is not None:
        write_tree(box.site, {STAMP_PATH: Stamp.of(patches, {}).source()})


def doctor(box, **options):
    return " ".join(box.run("doctor", **options).split())


@pytest.mark.parametrize(
    "patches,capability,switch,hip,verdict",
    [
        (ALL, (9, 0), True, None, "9.0): the Hopper kernels, for bf16"),
        (ALL, (9, 0), False, None, "9.0): the Triton kernels. The Hopper kernels are"),
        (FORWARD, (9, 0), None, None, "The Hopper forward is opt-in"),
        (ALL, (10, 0), True, None, "10.0): the Triton kernels. CPU"),
        (ALL, (9, 0), True, "7.0", "(Card): the Triton kernels. CPU"),
        (None, (9, 0), None, None, "9.0): the Triton kernels. A fully patched"),
        (ALL, None, True, None, "GPU: none"),
    ],
)
def test_backend(box, patches, capability, switch, hip, verdict):
    install(box, patches, capability, switch, hip)
    assert verdict in doctor(box)


def test_patches(box):
    install(box)
    assert "Patches: none; this is stock torch" in doctor(box, cwd=box.tmp)
    install(box, ["first", "later"])
    report = doctor(box)
    assert "it has (1): first Patches that it lacks (2): second, third" in report
    assert "does not know (1): later" in report


def test_a_wheel_of_another_release_has_patches_under_their_old_names(box):
    install(box, ["old"])
    box.declare("third", 'aliases = ["old"]')
    box.replace(box.site / "torch/version.py", "1.0.0", "1.0.0+flexfork.1")
    box.replace("patches/series.toml", "release = 1", "release = 2")
    report = doctor(box)
    assert "Release 1 of flexfork built it, and this is release 2" in report
    assert "it has (1): third Patches that it lacks (2)" in report


def test_torch_that_is_broken_or_absent(box):
    (box.site / "torch/__init__.py").write_text("raise OSError('no libcudart')\n")
    assert "fails to start (OSError: no libcudart)" in box.fails("doctor")
    # An installed flexfork lies beside the real torch.
    alone = box.tmp / "alone"
    alone.mkdir()
    (alone / "flexfork").symlink_to(flexfork.__path__[0])
    env = {**box.env, "PYTHONPATH": str(alone)}
    command = [sys.executable, "-S", "-m", "flexfork", "doctor"]
    output = subprocess.check_output(command, cwd=box.tmp, env=env, text=True)
    assert "torch is not installed" in output
