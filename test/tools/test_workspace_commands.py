import shutil


CORE = ".workspace/1.0.0/torch/core.py"


def snapshot(box):
    folders = [box.project / name for name in ("patches", "torch_overlay", "test")]
    return {
        path: path.read_bytes()
        for f in folders
        for path in f.rglob("*")
        if path.is_file()
    }


def test_edit_then_refresh_changes_nothing(box):
    before = snapshot(box)
    shutil.rmtree(box.workspace)
    box.run("edit", "--from", box.wheel())
    assert "Nothing changed" in box.run("refresh")
    assert snapshot(box) == before


def test_a_change_rewrites_only_its_own_patch(box):
    box.replace(CORE, "return 20", "x = 30\n    return x")
    assert box.values("--edited") == ["30", "60"]
    box.commit("fixup! second")
    assert box.run("refresh").split() == ["Wrote", "patches/second/1.0.0.patch"]
    assert box.values() == ["30", "60"]


def test_uncommitted_work_is_never_dropped(box):
    box.replace(CORE, "return 20", "return 30")
    for command in ("refresh", "edit"):
        assert "uncommitted work (torch/core.py)" in box.fails(command)
    box.commit("fixup! second")
    assert "Run `flexfork refresh` first" in box.fails("edit")
    assert "return 30" in (box.project / CORE).read_text()


def test_overlay_can_be_edited_on_either_side_but_not_both(box):
    module = box.project / "torch_overlay/extra.py"
    box.replace(box.workspace / "torch/extra.py", "1", "2")
    box.commit("fixup! first")
    box.run("refresh")
    box.replace(module, "2", "3")
    box.run("refresh")
    box.replace(box.workspace / "torch/extra.py", "2", "4")
    box.commit("fixup! first")
    assert "changed both" in box.fails("refresh")
    assert module.read_text() == "VALUE = 3\n"


def test_commit_must_name_a_patch(box):
    box.replace(CORE, "return 3", "return 30")
    box.commit("some work")
    assert "names no patch" in box.fails("refresh")


def test_new_file_needs_an_owner(box):
    (box.workspace / "torch/new.py").write_text("NEW = 1\n")
    box.commit("fixup! first")
    assert "adds torch/new.py" in box.fails("refresh")
    box.replace("patches/first/patch.toml", '"extra.py"', '"extra.py", "new.py"')
    assert "torch_overlay/new.py" in box.run("refresh")


def test_undeclared_need_is_reported(box):
    box.replace(CORE, "return 20", "return 30")
    box.commit("fixup! third")
    before = snapshot(box)
    assert "does not apply with only its needs" in box.fails("refresh")
    assert snapshot(box) == before


def test_check_finds_orphans_and_diffs_edited_by_hand(box):
    box.run("check")
    box.replace("patches/third/1.0.0.patch", "return 60", "return 61")
    assert "third/1.0.0.patch changes under" in box.run("check", status=1)
    orphans = ["patches/third/lost.patch", "torch_overlay/lost.py", "test/test_lost.py"]
    for orphan in orphans:
        (box.project / orphan).touch()
    output = box.run("check", status=1)
    assert all(f"{orphan} belongs to no patch" in output for orphan in orphans)


def test_refresh_keeps_the_catalogue_current_and_check_only_says_so(box):
    page = box.project / "docs/catalogue.md"
    box.run("catalogue")
    assert (
        "(../patches/second/1.0.0.patch) | Change f0 again | first |"
        in page.read_text()
    )
    box.replace(
        "patches/series.toml",
        ', "third"]',
        ']\n[[group]]\ntitle = "Late"\npatches = ["third"]',
    )
    check = box.start("check")
    assert "out of date" in check.communicate()[1] and check.returncode == 0
    assert "Wrote docs/catalogue.md" in box.run("refresh")
    assert "## Late\n\n| Patch |" in page.read_text()
