import re
import shutil
import zipfile

import pytest
import tomllib

from flexfork.files import write_tree
from flexfork.git import git
from flexfork.testing import machine
from flexfork.testing.durations import Durations
from flexfork.testing.workers_plugin import longest_first


XDIST = ("-p", "xdist.plugin", "-p", "no:cacheprovider")
CUDA_TESTS = """
    import os
    class TestOnCuda:
        device_type = "cuda"
        def test_a(self): assert "BREAK" not in os.environ
        def test_b(self): assert self.device_type
    """


def install_wheel(box, *options):
    box.run("wheel", "--installed", *options)
    zipfile.ZipFile(next((box.project / "dist").iterdir())).extractall(box.site)
    shutil.rmtree(box.project / "dist")


def test_counts_by_device(box):
    with (box.project / "test/test_third.py").open("a") as file:
        file.write(
            "import pytest\n"
            "class TestOnCuda:\n"
            "    device_type = 'cuda'\n"
            "    def test_runs(self): assert f6()\n"
            "    def test_skips(self): pytest.skip()\n"
        )
    assert "1 tests ran on CUDA and 3 on the CPU; 1 were skipped, 1 of" in box.run(
        "test", "-q"
    )
    assert "0 tests ran on CUDA and 1 on" in box.run(
        "test", "--device", "cpu", "test/test_third.py"
    )
    assert "needs a GPU" in box.fails("test", "--device", "cuda")


def test_installed_patched_wheel_is_tested_as_it_is(box):
    install_wheel(box, "--only", "first")
    assert "1 passed" in box.run("test", "-q")
    assert "1 failed" in box.run("test", "-q", "test/test_third.py", status=1)
    assert "already patched" in box.run("run", "--", "true", status=1)


def test_a_wheel_gets_the_helpers_that_it_lacks_but_no_feature(box):
    box.replace("patches/series.toml", '"first"', '"helper", "first"')
    keys = 'edits_upstream = false\noverlay = ["testing/_internal/common.py"]'
    box.write_patch("helper", "Add a helper\n\nTests need it.", keys)
    box.write("torch_overlay/testing/_internal/common.py", "TEN = 10\n")
    test = "from torch.testing._internal.common import TEN\ndef test_it(): assert TEN"
    for patch in ("helper", "first"):
        box.write(f"test/test_{patch}.py", test)
    box.declare("first", 'test_needs = ["helper"]')
    box.declare("third", 'test_needs = ["second"]')
    install_wheel(box, "--only", "first", "third")
    out, err = box.start("test", "-q").communicate()
    assert "2 passed" in out and "failed" not in out
    assert "Left out: the tests of third, which need second" in err
    assert not (box.site / "torch/testing").exists()
    assert "no test can run" in box.fails("test", "--only", "third")


def test_slow_tests_are_counted_apart_and_run_on_request(box):
    box.write(
        "test/test_third.py",
        """
        import os, unittest
        from torch.core import f6
        def test_it():
            if os.environ["PYTORCH_TEST_WITH_SLOW"] != "1":
                raise unittest.SkipTest("test is slow; run with PYTORCH_TEST_WITH_SLOW to enable test")
            assert f6() == 60
        """,
    )
    output = box.run("test", "-q")
    assert "0 were skipped, 0 of them CUDA tests; 1 slow ones were left out" in output
    assert "2 passed, 1 slow" in output
    assert "3 passed" in box.run("test", "-q", "--slow")
    assert "no test fails" in box.run("prove", "third", status=1)
    assert box.run("prove", "--slow", "third").startswith("ok: third")


def test_workers_follow_the_work_unless_the_user_chooses(box):
    def workers(*options):
        output = box.run("test", *XDIST, "--flexfork-workers=2", *options)
        return int([0, *re.findall(r"created: \d+/(\d+) worker", output)][-1])

    box.write("records/durations-cpu.txt", "500 test_first.py::test_it\n")
    assert workers() == 2
    assert workers("test/test_third.py") == workers("-s") == workers("-n0") == 0
    assert workers("-n", "1") == 1


def test_workers_fit_the_container_and_the_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(machine, "_BYTES_A_WORKER", 1000)
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: range(64))
    write_tree(tmp_path, {"cpu.max": b"max 100000\n", "memory.max": b"max\n"})
    assert machine.worker_limit(None) == 64
    assert machine.worker_limit(machine.Gpu("", 24 * 2**30, "")) == 6
    write_tree(tmp_path, {"cpu.max": b"1600000 100000\n"})
    assert machine.worker_limit(None) == 16
    write_tree(tmp_path, {"memory.max": b"5500\n"})
    assert machine.worker_limit(None) == 5


def test_long_tests_start_first_on_separate_workers(box):
    assert longest_first([1, 9, 2, 8, 5, 0], workers=2) == [1, 0, 3, 5, 4, 2]
    box.write("records/durations-cpu.txt", "7 test_a.py::TCPU::test_b_cpu\n")
    durations = Durations(box.project)
    assert durations.of_test("test/x/test_a.py::TCPU::test_b_cpu", "cpu") == 7
    assert durations.of_test("test_a.py::TCUDA::test_b_cuda", "cuda") == 17
    box.write("records/durations-cpu.txt", "7 test_third.py::test_it\n")
    order = re.findall(r"PASSED test/test_(\w+)", box.run("test", *XDIST, "-n1", "-v"))
    assert order[0] == "third"
    assert "all the tests" in box.run("test", "--record-durations", "-kit", status=4)
    box.run("test", "--record-durations")
    assert Durations(box.project).of_test("test_third.py::test_it", "cpu") < 1


def test_triton_binaries_last_for_one_run_and_graphs_for_one_test(box):
    box.env["TORCHINDUCTOR_CACHE_DIR"] = box.env["TRITON_CACHE_DIR"] = str(box.root)
    box.write(
        "test/test_third.py",
        """
        import os, pathlib, pytest
        @pytest.mark.parametrize("is_later", [False, True])
        def test_it(is_later):
            cache, triton = (pathlib.Path(os.environ[f"{n}_CACHE_DIR"]) for n in ("TORCHINDUCTOR", "TRITON"))
            files = [cache / "fxgraph/graph", triton / "cubin"]
            assert [file.exists() for file in files] == [False, is_later]
            for file in files:
                file.parent.mkdir(exist_ok=True)
                file.touch()
        """,
    )
    for _ in range(2):
        assert "4 passed" in box.run("test", "-q")


def test_spawned_ranks_do_not_autotune_and_keep_their_sitecustomize(box):
    files = {
        "torch/_inductor/config.py": b"class triton: autotune_pointwise = True\nclass test_configs: pass",
        "sitecustomize.py": b"import sys; sys.is_customized = True",
    }
    write_tree(box.site, files)
    script = "import sys, torch._inductor.config as c; print(sys.is_customized, c.triton.autotune_pointwise)"
    test = f"import subprocess, sys\ndef test_it(): subprocess.run([sys.executable, '-c', {script!r}])"
    box.write("test/test_third.py", test)
    assert "True False" in box.run("test", "-s")
    assert "True True" in box.run("test", "-s", "--autotune")


def test_changed_takes_what_was_touched_and_what_needs_it(box):
    def tested(*options):
        output = box.run("test", "--collect-only", "-q", *options)
        return re.findall(r"test_(\w+)\.py::", output)

    assert "needs a git checkout" in box.fails("test", "--changed")
    box.write("test/tools/test_tool.py", "def test_it(): assert 1")
    box.write(".gitignore", ".workspace\n__pycache__\n")
    git(box.project, "init", "--initial-branch=main")
    box.commit("start", box.project)
    assert tested("--changed") == []
    git(box.project, "switch", "--create", "work")
    box.replace("torch_overlay/extra.py", "1", "2")
    box.commit("change first", box.project)
    assert tested("--changed") == ["first", "second"]
    box.declare("third", "# a note")
    box.write("tools/untracked.py", "")
    assert tested("--since", "HEAD") == ["third", "tool"]
    assert "no revision 'lost'" in box.fails("test", "--since", "lost")


@pytest.fixture
def gpu_box(box):
    # The probe for a GPU imports Triton, which can give the miniature torch one.
    triton = b"""__version__ = '3.0'
import torch
class cuda:
    get_device_name = lambda i: 'Card'
    mem_get_info = lambda i: (2**36, 2**36)
torch.cuda = cuda
"""
    write_tree(box.site, {"triton.py": triton})
    box.write("test/test_third.py", CUDA_TESTS)
    box.replace(
        "patches/first/patch.toml",
        '"extra.py"',
        '"extra.py", "_inductor/kernel/new/k.py"',
    )
    box.write("torch_overlay/_inductor/kernel/new/k.py", "TILE = 1\n")
    return box


def test_check_says_whether_the_kernels_changed_since_cuda_passed(gpu_box):
    box, cuda = gpu_box, ("test", "--device", "cuda")
    box.run(*cuda, "-k", "test_a")
    box.run(*cuda, "--only", "third")
    box.run(*cuda, env=box.env | {"BREAK": ""}, status=1)
    assert "No pass of the CUDA suite on 1.0.0" in box.run("check")
    output = box.run(*cuda, *XDIST, "-n1")
    record = (box.project / "records/cuda-1.0.0.toml").read_text()
    assert record in output and tomllib.loads(record)["passed"] == 2
    box.replace("torch_overlay/extra.py", "1", "2")
    same = "is as it was when the CUDA suite last passed (Card, torch 1.0.0+cpu.flexfork.1, Triton 3.0"
    assert same in box.run("check")
    box.replace("torch_overlay/_inductor/kernel/new/k.py", "1", "2")
    assert "has CHANGED since" in box.run("check")


@pytest.mark.parametrize("tile,verdict", [("1", "is as it was"), ("2", "has CHANGED")])
def test_the_record_is_of_the_wheel_that_was_tested(gpu_box, tile, verdict):
    stock = shutil.copytree(gpu_box.site, gpu_box.root / "stock")
    install_wheel(gpu_box)
    gpu_box.replace("torch_overlay/_inductor/kernel/new/k.py", "1", tile)
    gpu_box.run("test", "--device", "cuda")
    (stock / "version.txt").write_text("1.0.0\n")
    assert verdict in gpu_box.run("check", "--from", stock)
