import shutil
import subprocess

import pytest

from flexfork.files import write_tree
from flexfork.git import create_repository, git, git_text
from flexfork.series_file import find_series
from flexfork.upstream import require_installed
from flexfork.upstreaming.conventions import convention_faults
from flexfork.upstreaming.description import description, docs_section


def applied(box, folder):
    """A pristine checkout after `git am`, which is given no leeway."""
    checkout = shutil.copytree(box.site, box.root / "pytorch")
    create_repository(checkout, "stock")
    git(checkout, "am", *map(str, sorted(folder.glob("*.patch"))))
    return checkout


def test_mails_hold_the_patch_and_its_needs_alone(box):
    box.run("export", "second", "-o", "out", "--author", "A B <a@example.invalid>")
    checkout = applied(box, box.project / "out")
    assert git_text(checkout, "log", "-2", "--format=%an: %s").splitlines() == [
        "A B: Change f0 again",
        "A B: Change f0",
    ]
    assert git_text(checkout, "diff", "--name-only", "HEAD~2").split() == [
        "test/test_first.py",
        "test/test_second.py",
        "torch/core.py",
        "torch/extra.py",
    ]
    core = (checkout / "torch/core.py").read_text()
    assert "return 20" in core and "return 60" not in core


def test_needs_that_share_context_still_apply(box):
    box.replace(box.workspace / "torch/core.py", "def f1():", "def f1(x=0):")
    box.commit("fixup! third")
    box.run("refresh")
    box.replace("patches/series.toml", '"third"', '"third", "all"')
    keys = 'edits_upstream = false\ntest_needs = ["second", "third"]'
    box.write_patch("all", "Test all\n\nThey may clash.", keys)
    box.write_script_test("all", "torch.core.f1(0)", 1)
    box.run("export", "all", "-o", "out")
    core = (applied(box, box.project / "out") / "torch/core.py").read_text()
    assert "return 20" in core and "def f1(x=0)" in core


def test_author_is_the_user_or_nobody(box):
    env = {k: v for k, v in box.env.items() if not k.startswith(("GIT_", "EMAIL"))}
    env |= {"GIT_CONFIG_GLOBAL": str(box.root / "config"), "GIT_CONFIG_NOSYSTEM": "1"}
    box.run("export", "third", "-o", "nobody", env=env)
    (box.root / "config").write_text("[user]\nname = Me\nemail = me@example.invalid\n")
    box.run("export", "third", "-o", "me", env=env)
    for folder, author in (("nobody", "Author not set"), ("me", "Me")):
        mail = (box.project / folder / "0001-third.patch").read_text()
        assert f"\nFrom: {author} <" in mail


def test_description_draws_on_the_series_the_tests_and_the_docs(box):
    box.write_script_test("third", "torch.core.f6()", 60)
    page = "# Speed\n\n## Cost of f6\n\n3 ms, by `flexfork run -- python t.py`.\n\n## Rest\n\n9 ms\n"
    write_tree(box.project, {"docs/speed.md": page.encode()})
    box.declare("third", 'figures = ["speed.md#cost-of-f6"]')
    box.replace("patches/series.toml", '["1.0.0"]', '["1.0.0", "0.9.0"]')
    changed = '[[upstream_tests]]\nfile = "test_core.py"\nchange = "Expect 60."\n'
    box.declare("third", changed + 'test = "test_f6"')
    box.declare("third", changed + 'test = "test_old"\nbases = ["0.9.0"]')
    box.replace("patches/third/message.txt", "too.", "too.\n\nCompatibility: f6 grows.")
    box.run("export", "third", "-o", "out")
    text = (box.project / "out/DESCRIPTION.md").read_text()
    for part in (
        "It was wrong too.",
        "def test_value(self):\n    self.assertEqual(torch.core.f6(), 60)",
        "python test/test_third.py -k test_value",
        "3 ms, by `python t.py`.",
        "f6 grows.",
        "- `test_f6` in `test/test_core.py`: Expect 60.",
        "An AI model wrote",
    ):
        assert part in text
    assert "9 ms" not in text and "test_old" not in text


def test_default_is_the_newest_base_that_lacks_the_fix(box):
    box.replace("patches/series.toml", '["1.0.0"]', '["1.0.0", "1.10.0", "1.2.0"]')
    box.declare("third", 'fixed_upstream = ["1.10.0"]')
    folder = box.project / "patches/third"
    shutil.copy(folder / "1.0.0.patch", folder / "1.2.0.patch")
    (box.site / "torch/version.py").write_text("__version__ = '1.2.0'\n")
    assert "PyTorch v1.2.0" in box.run("export", "third", "-o", "out")
    message = box.fails("export", "third", "--base", "1.10.0", "-o", "other")
    assert "fixed upstream in 1.10.0. Export it for 1.2.0" in message


def test_bad_input_writes_nothing(box):
    assert "no patch named" in box.fails("export", "fourth", "-o", "dist")
    assert "Name <address>" in box.fails("export", "third", "-o", "dist", "--author=me")
    assert "not an empty folder" in box.fails("export", "third", "-o", "test")
    box.replace("torch_overlay/extra.py", "VALUE", "FLEXFORK")
    assert "FLEXFORK = 1" in box.fails("export", "second", "-o", "dist")
    box.declare("third", 'reproduction = "test_lost"')
    assert "no test test_lost" in box.fails("export", "third", "-o", "dist")


@pytest.mark.parametrize(
    "module,text,remedy",
    [
        ("_extra.py", "assert True\n", "in place of assert"),
        ("extra.py", "X = 1\n", "__all__"),
        ("_new/extra.py", "X = 1\n", "__init__.py"),
        ("extra.jinja", "X\n", "would not package"),
    ],
)
def test_breaches_of_pytorch_s_conventions_are_pointed_out(box, module, text, remedy):
    box.write_script_test("first", "torch.core.f0()", 10)
    box.replace("patches/first/patch.toml", "extra.py", module)
    write_tree(box.project / "torch_overlay", {module: text.encode()})
    command = ("export", "first", "-o", "out", "--author", "A <a@example.invalid>")
    (warning,) = (
        box.start(*command, stdout=subprocess.DEVNULL).communicate()[1].splitlines()
    )
    assert remedy in warning


def test_verify_finds_a_missing_need_and_an_idle_file(box):
    box.write_script_test("second", "torch.core.f0()", 20)
    box.write_script_test("third", "torch.core.f0() + torch.core.f6()", 80)
    verdicts = box.run("verify", status=1).splitlines()
    assert "FAILED: first: `python test/test_first.py` runs no test" in verdicts
    assert "ok: second: 1 passed" in verdicts
    assert "FAILED: third: `python test/test_third.py` fails" in verdicts
    box.declare("third", 'test_needs = ["second"]')
    assert box.run("verify", "third") == "ok: third: 1 passed\n"


def test_verify_runs_the_reproduction_without_the_patch(box):
    box.write_script_test("second", "torch.core.f0()", 20)
    box.write_script_test("third", "torch.core.f1()", 1)
    output = box.run("verify", "--reproduction", "second", "third", status=1)
    assert "ok: second: test_value fails without it: AssertionError: 10 != 20" in output
    assert "FAILED: third: test_value does not fail" in output


def test_our_own_patches_are_fit_to_export():
    series = find_series()
    installed = require_installed(series)
    base = installed.base()
    for patch in series.patches:
        if base in series.open_bases(patch):
            assert convention_faults(series, installed, patch) == []
            assert "flexfork" not in description(series, patch, base).lower()
        for reference in patch.figures:
            assert docs_section(series, reference), f"{patch.name} cites {reference}"
