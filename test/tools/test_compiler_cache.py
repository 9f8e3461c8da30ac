"""The C++ compiler runs once for a source and its flags, whichever test or view asks."""

import shutil
import subprocess
import sys

from flexfork.testing import compiler_cache


# Takes SOURCE FLAG -o OUTPUT.
COMPILER = '#!/bin/sh\necho >> "$0.calls"\ncp "$1" "$4"\n'


def test_a_binary_is_shared_only_by_equal_sources_and_flags(tmp_path):
    script = shutil.copy(compiler_cache.__file__, tmp_path)
    compiler, headers, view = (tmp_path / name for name in ("g++", "include", "view"))
    compiler.write_text(COMPILER)
    compiler.chmod(0o700)
    headers.mkdir()
    view.symlink_to(headers)

    def calls_after(name, text, flag):
        source, binary = tmp_path / f"{name}.main.cpp", tmp_path / f"{name}.so"
        source.write_text(text)
        command = [sys.executable, script, compiler, source, flag, "-o", binary]
        subprocess.run(command, check=True)
        assert binary.read_text() == text
        return len((tmp_path / "g++.calls").read_text())

    assert calls_after("first", "one", f"-I{headers}") == 1
    assert calls_after("same", "one", f"-I{view}") == 1
    assert calls_after("edited", "two", f"-I{headers}") == 2
    assert calls_after("flagged", "one", "-O0") == 3
