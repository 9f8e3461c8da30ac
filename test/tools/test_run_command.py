import os
import signal

import pytest


def test_view_is_patched_and_the_installation_is_not(box, stock_files):
    assert box.values() == ["20", "60"]
    assert (box.site / "torch/core.py").read_bytes() == stock_files["torch/core.py"]


def test_only_brings_the_needs(box):
    assert box.values("--only", "second") == ["20", "6"]
    assert box.values("--only", "third") == ["0", "60"]
    assert "no patch named 'fourth'" in box.fails(
        "run", "--only", "fourth", "--", "true"
    )


def test_status_and_arguments_are_the_commands(box):
    box.run("run", "--", "sh", "-c", "exit 7", status=7)
    assert box.run("run", "--", "echo", "--only", "--", "x") == "--only -- x\n"
    assert "cannot run absent" in box.fails("run", "--", "absent")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_ends_the_command_and_leaves_nothing(box, number):
    def as_from_a_shell():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    script = "import time; time.sleep(0.3); print(flush=True); time.sleep(60)"
    process = box.start(
        "run",
        "--",
        "python",
        "-c",
        script,
        start_new_session=True,
        preexec_fn=as_from_a_shell,
    )
    process.stdout.readline()
    process.send_signal(number)
    process.communicate(timeout=30)
    assert process.returncode == 128 + number
    assert not list(box.tmp.iterdir())


def test_ctrl_c_while_packing_leaves_nothing(box):
    # The packer waits on this member, with its output half written.
    library = box.site / "torch/lib/libtorch.so"
    library.unlink()
    os.mkfifo(library)
    process = box.start(
        "wheel",
        "--installed",
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    with open(library, "wb"):
        assert list((box.project / "dist").iterdir())
        process.send_signal(signal.SIGINT)
        _, err = process.communicate(timeout=30)
    assert (process.returncode, err.splitlines()[-1]) == (130, "flexfork: interrupted")
    assert not (box.project / "dist").exists()
