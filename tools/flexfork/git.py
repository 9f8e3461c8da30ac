"""Runs git, shielded from the user's configuration and from enclosing repositories."""

import hashlib
import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from flexfork.errors import FlexforkError


# With all of its context: with less, a hunk can land at a wrong place that looks alike.
APPLY = ("apply",)


class GitError(FlexforkError):
    pass


def git(folder: Path, *args: str, stdin: bytes = b"", allowed: int = 0) -> bytes:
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
    if done.returncode not in (0, allowed):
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
    with (folder / ".git/config").open("a") as config:
        config.write("[gc]\n\tauto = 0\n[maintenance]\n\tauto = false\n")
    git(folder, "add", "--", *names)
    git(folder, "commit", "--quiet", "--allow-empty", f"--message={message}")


def blob_id(content: bytes) -> str:
    """The name that git gives to a file with this content."""
    return hashlib.sha1(
        b"blob %d\0" % len(content) + content, usedforsecurity=False
    ).hexdigest()
