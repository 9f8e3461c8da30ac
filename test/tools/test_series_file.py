import pytest


def test_list(box):
    box.replace(
        "patches/series.toml", 'needs = ["first"]', 'fixed_upstream = ["1.0.0"]'
    )
    assert "second\n    Change f0 again\n    1.0.0: fixed upstream\n" in box.run("list")
    assert box.values() == ["10", "60"]


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("release = 1", "release = ", "line 3"),
        ("format = 1", "format = 2", "reads format 1, not 2"),
        ("needs =", "need =", "unknown key 'need'. Use needs"),
        ('needs = ["first"]', 'needs = "first"', "needs must be a list of strings"),
        ('needs = ["first"]', 'needs = ["third"]', "must be a patch listed above it"),
        ('needs = ["first"]', 'fixed_upstream = ["2.0.0"]', "not one of the bases"),
        ('name = "third"', 'name = "first"', "listed twice"),
        ('name = "third"', 'name = "../third"', "lower-case words"),
        ('summary = "Change f6"', "", "'third' has no summary"),
        ("test_third.py", "test_first.py", "both own test_first.py"),
        ("extra.py", "../extra.py", "plain path below torch_overlay/"),
        ('default_base = "1.0.0"', 'default_base = "1.0"', "must be one of the bases"),
    ],
)
def test_mistake_is_named(box, old, new, message):
    box.replace("patches/series.toml", old, new)
    error = box.fails("list")
    assert "series.toml" in error and message in error


def test_list_in_an_ascii_locale(box):
    box.replace("patches/series.toml", "Change f6", "Change \\u00b5")
    box.env["PYTHONIOENCODING"] = "ascii"
    assert "Change \\xb5" in box.run("list")
