"""Runs git, shielded from the user's configuration and from enclosing repositories."""

import hashlib
import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from flexfork.errors import FlexforkError


# Unrelated patches may add lines near each other, such as imports. git gives up context only
# where all of it does not match, and `refresh` checks that the series adds up.
APPLY = ("apply", "-C1")


class GitError(FlexforkError):
    pass


def git(folder: Path, *args: str, stdin: bytes = b"") -> bytes:
    if shutil.which("git") is None:
        raise FlexforkError("git is not on PATH. Install git: it applies the patches.")
    env = {
        name: value for name, value in os.environ.items() if not name.startswith("GIT_")
    }
    env |= {
        # Inside another repository, `git apply` would skip paths without a word.
        "GIT_CEILING_DIRECTORIES": str(folder.resolve().parent),
        "GIT_CONFIG_GLOBAL": os.devnull,
        "GIT_CONFIG_NOSYSTEM": "1",
        "LC_ALL": "C",
        "XDG_CONFIG_HOME": os.devnull,
    }
    for role in ("AUTHOR", "COMMITTER"):
        env |= {
            f"GIT_{role}_NAME": "flexfork",
            f"GIT_{role}_EMAIL": "flexfork@localhost",
        }
    done = subprocess.run(
        ["git", *args], cwd=folder, env=env, input=stdin, capture_output=True
    )
    if done.returncode:
        reason = "; ".join(done.stderr.decode(errors="replace").strip().splitlines())
        if "No space left on device" in reason:
            raise FlexforkError(
                f"the disk that holds {folder} is full. Free some space."
            )
        raise GitError(f"git {args[0]}: {reason}")
    return done.stdout


def git_text(folder: Path, *args: str) -> str:
    return git(folder, *args).decode().strip()


def create_repository(
    folder: Path, message: str, names: Sequence[str] = (".",)
) -> None:
    """Makes the folder a repository whose first commit holds those of its files."""
    git(folder, "init", "--quiet", "--initial-branch=series", "--template=")
    git(folder, "config", "gc.auto", "0")
    git(folder, "add", "--", *names)
    git(folder, "commit", "--quiet", "--allow-empty", f"--message={message}")


def blob_id(content: bytes) -> str:
    """The name that git gives to a file with this content."""
    return hashlib.sha1(
        b"blob %d\0" % len(content) + content, usedforsecurity=False
    ).hexdigest()
