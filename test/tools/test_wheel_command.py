import resource
import shlex
import subprocess
import sys
import zipfile

import installer.sources
import pytest


def built(box, *options):
    last_line = box.run("wheel", *options).splitlines()[-1]
    pip, install, path = shlex.split(last_line)
    assert (pip, install) == ("pip", "install")
    return box.project / path


@pytest.mark.parametrize("installed", [False, True])
def test_wheel_is_valid_patched_and_reproducible(box, installed):
    origin = ["--installed"] if installed else ["--from", box.wheel()]
    path = built(box, *origin)
    assert path.name == "torch-1.0.0+flexfork.1-py3-none-any.whl"
    assert path.read_bytes() == built(box, *origin, "-o", "other folder").read_bytes()
    with installer.sources.WheelFile.open(path) as wheel:
        wheel.validate_record()
        assert "Version: 1.0.0+flexfork.1\n" in wheel.read_dist_info("METADATA")
    script = "import torch, torch.core as c, torch.extra; print(torch.__version__, c.f0(), c.f6())"
    printed = subprocess.check_output(
        [sys.executable, "-c", script], env={"PYTHONPATH": path}
    )
    assert printed.split() == [b"1.0.0+cpu.flexfork.1", b"20", b"60"]


def test_pip_downloads_the_base(box):
    box.env |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(box.root)}
    assert "pip could not download torch 1.0.0" in box.fails("wheel")
    box.wheel()
    assert built(box).exists()


def test_wheel_for_another_machine(box):
    box.env |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(box.root)}
    tags = "cp314-cp314-manylinux_2_28_aarch64"
    box.wheel().rename(box.root / f"torch-1.0.0-{tags}.whl")
    options = ["--python-version", "3.14", "--platform"]
    assert "could not download" in box.fails("wheel", *options, "x86_64")
    assert "Leave them out" in box.fails("wheel", "--installed", *options, "aarch64")
    for platform in ("aarch64", "manylinux_2_28_aarch64"):
        assert built(box, *options, platform).name.endswith(f"{tags}.whl")


def test_stamp_follows_the_content(box):
    def stamp():
        return zipfile.ZipFile(built(box, "--installed")).read("torch/_flexfork.py")

    before = stamp()
    box.replace("torch_overlay/extra.py", "1", "2")
    assert stamp() != before


def test_crlf_checkout_gives_the_same_wheel(box):
    expected = built(box, "--installed").read_bytes()
    for folder in ("patches", "torch_overlay", "test"):
        for path in (box.project / folder).rglob("*.*"):
            if path.is_file():
                path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert built(box, "--installed").read_bytes() == expected
    box.run("check")


@pytest.mark.parametrize(
    "changed, message",
    [
        (
            {"torch/version.py": b"__version__ = '1.1.0'"},
            "torch 1.1.0 is not supported. The nearest base is 1.0.0",
        ),
        ({"torch/_flexfork.py": b""}, "already patched"),
        ({"torch/core.py": b"changed"}, "torch/core.py in"),
        ({"torch/extra.py": b""}, "would replace upstream's"),
        ({"../outside.py": b""}, "outside the tree"),
        ({"/etc/outside": b""}, "outside the tree"),
        ({"torch/../../outside.py": b""}, "outside the tree"),
    ],
)
def test_wrong_wheel_is_refused(box, stock_files, changed, message):
    assert message in box.fails("wheel", "--from", box.wheel(stock_files | changed))


def test_damaged_wheel_is_refused(box):
    tampered = box.wheel(unrecorded={"torch/lib/libtorch.so": b"other"})
    assert "not as its RECORD says" in box.fails("wheel", "--from", tampered)
    path = box.wheel()
    whole = path.read_bytes()
    for damaged in (whole[: len(whole) // 2], whole[:9000] + bytes(100) + whole[9100:]):
        path.write_bytes(damaged)
        assert "truncated or damaged" in box.fails("wheel", "--from", path)
    assert "No such file" in box.fails("wheel", "--from", "absent.whl")


def test_patch_that_does_not_apply(box):
    box.replace("patches/third/1.0.0.patch", "-    return 6", "-    return 66")
    assert "patch third does not apply" in box.fails("wheel", "--installed")
    (box.project / "patches/third/1.0.0.patch").unlink()
    assert "third/1.0.0.patch is missing" in box.fails("wheel", "--installed")


def test_missing_git(box):
    box.env["PATH"] = str(box.tmp)
    assert "git is not on PATH" in box.fails("wheel", "--installed")


def test_full_disk(box):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    assert "disk is full" in box.fails(
        "wheel", "--installed", preexec_fn=limit_file_size
    )
