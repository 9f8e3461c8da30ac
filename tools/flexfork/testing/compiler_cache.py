"""Stands in for the C++ compiler in tests, and compiles each of Inductor's sources once.

Inductor's own cache will not do: it also holds graphs, which would spare a test the code under
test, and its keys hold the view's path. No patch can change a header, so a binary depends only
on its source, its flags and the machine.

It runs as a script, `compiler_cache.py COMPILER ARGUMENT...`, in the folder of what it keeps.
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys


# A kernel, the header that kernels share, and the probe of that header. They include no file
# of their own folder.
_SOURCES = (".main.cpp", ".h", "/header.hpp")


def _names_folder(word: str) -> bool:
    return word.startswith(("-I", "-L")) and os.path.isdir(word[2:])


def _resolved(word: str) -> str:
    return word[:2] + os.path.realpath(word[2:]) if _names_folder(word) else word


def _identity(word: str) -> bytes:
    if os.path.isfile(word):
        with open(word, "rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    if _names_folder(word):
        # Installing another torch makes these folders anew.
        return os.fsencode(f"{word} {os.stat(word[2:]).st_ctime_ns}")
    return os.fsencode(word)


def main(compiler: str, *arguments: str) -> int:
    inputs = [
        word
        for before, word in zip(("", *arguments), arguments)
        if before not in ("-o", "-include") and os.path.isfile(word)
    ]
    if (
        "-o" not in arguments[:-1]
        or len(inputs) != 1
        or not inputs[0].endswith(_SOURCES)
    ):
        os.execv(compiler, [compiler, *arguments])
    words = list(map(_resolved, arguments))
    output = words[place := words.index("-o") + 1]
    key = hashlib.sha256(b"\0".join(map(_identity, words[:place] + words[place + 1 :])))
    kept = os.path.join(os.path.dirname(__file__), key.hexdigest()[:32])
    with open(f"{kept}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not os.path.exists(kept):
            words[place] = f"{kept}.part"
            if status := subprocess.call([compiler, *words]):
                return status
            os.replace(f"{kept}.part", kept)
    # A precompiled header has hundreds of megabytes.
    (os.link if output.endswith(".gch") else shutil.copy)(kept, output)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
