"""The command line: parsing, and turning failures into one message."""

import errno
import io
import os
import signal
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

from flexfork import commands
from flexfork.bench.compare import WORKLOADS
from flexfork.errors import FlexforkError
from flexfork.series import Series
from flexfork.series_file import find_series
from flexfork.testing.jobs import HANG_SECONDS


def _positive(text: str) -> float:
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise ArgumentTypeError(f"{text!r} is not a number above 0")


_SHARED_OPTIONS: dict[str, dict[str, Any]] = {
    "--base": {"metavar": "V", "help": "the torch release"},
    "--from": {
        "dest": "wheel",
        "type": Path,
        "metavar": "PATH",
        "help": "a stock wheel or a PyTorch checkout to take the files from",
    },
    "--only": {
        "metavar": "PATCH",
        "nargs": "+",
        "action": "extend",
        "help": "only these patches, and what their code needs",
    },
    "--workspace": {"metavar": "DIR", "type": Path, "help": "default: .workspace/V"},
    "--slow": {"action": "store_true", "help": "also run the tests marked as slow"},
    "-n": {
        "dest": "workers",
        "type": int,
        "metavar": "N",
        "help": "patches at a time; default: as cores and memory allow",
    },
    "--hang-seconds": {
        "type": _positive,
        "metavar": "S",
        "help": f"end a test that takes longer; default: {HANG_SECONDS:g}",
    },
}
_PROOF_OPTIONS = ("--slow", "-n", "--hang-seconds")


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="flexfork", description="Patches PyTorch's FlexAttention."
    )
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(
        name: str,
        function: Callable[[Series, Namespace], int],
        summary: str,
        *shared: str,
    ) -> ArgumentParser:
        sub = subparsers.add_parser(
            name, help=summary, description=summary, allow_abbrev=False
        )
        sub.set_defaults(function=function)
        for option in shared:
            sub.add_argument(option, **_SHARED_OPTIONS[option])
        return sub

    sub = command(
        "wheel", commands.wheel_command, "build a patched wheel", "--base", "--only"
    )
    sub.epilog = (
        "The same input gives the same bytes. Every file is checked against the wheel's "
        "RECORD, and every patched file against the hash in its diff. Untouched files are "
        "copied without recompression; --installed compresses nothing. torch/_flexfork.py "
        "lists the patches and their digest. Install the result with pip or uv pip."
    )
    origin = sub.add_mutually_exclusive_group()
    origin.add_argument(
        "--from", dest="wheel", type=Path, help="a stock wheel to take the files from"
    )
    origin.add_argument(
        "--installed", action="store_true", help="repack the installed torch"
    )
    sub.add_argument("-o", "--output", metavar="DIR", type=Path, default=Path("dist"))
    sub.add_argument(
        "--python-version", metavar="V", help="of another machine, such as 3.12"
    )
    sub.add_argument(
        "--platform",
        metavar="P",
        help="of another machine: x86_64, aarch64, or a wheel's platform tag",
    )

    sub = command(
        "source",
        commands.source_command,
        "patch a copy of a PyTorch checkout",
        "--only",
    )
    sub.epilog = (
        "The copy gets the patches, their modules and their tests. A second run touches "
        "only what changed."
    )
    sub.add_argument("checkout", type=Path)
    sub.add_argument("-o", "--output", metavar="DIR", type=Path, required=True)

    sub = command(
        "run", commands.run_command, "run a command on a patched view of torch"
    )
    sub.usage = "flexfork run [--only PATCH... | --edited] -- CMD..."
    content = sub.add_mutually_exclusive_group()
    content.add_argument("--only", **_SHARED_OPTIONS["--only"])
    content.add_argument(
        "--edited", action="store_true", help="use the workspace's files as they are"
    )

    sub = command(
        "test",
        commands.test_command,
        "run the tests",
        "--only",
        "--slow",
        "--hang-seconds",
    )
    sub.usage = "flexfork test [options] [pytest arguments] [--only PATCH...]"
    sub.add_argument(
        "--changed",
        action="store_true",
        help="only the tests of what this branch changed, and of what needs that",
    )
    sub.add_argument(
        "--since", metavar="REVISION", help="--changed, from this revision"
    )
    sub.add_argument(
        "--upstream",
        nargs="+",
        metavar=("CHECKOUT", "PATH"),
        help="instead, find the tests of a PyTorch checkout that pass only on stock",
    )
    sub.add_argument(
        "--autotune",
        action="store_true",
        help="let Inductor time variants of its small kernels, as it does for users",
    )
    sub.add_argument(
        "--device", choices=["cpu", "cuda"], help="only this device's tests"
    )

    sub = command("bench", commands.bench_command, "time stock beside patched torch")
    sub.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    sub.add_argument(
        "--shape",
        nargs=5,
        type=int,
        metavar=("BATCH", "HEADS", "KEY_HEADS", "TOKENS", "HEAD_DIM"),
    )

    sub = command("list", commands.list_command, "show the patches")
    sub.add_argument(
        "-v", "--verbose", action="store_true", help="also say why each exists"
    )

    summary = "say which patches your torch has, and which kernels your GPU gets"
    sub = command("doctor", commands.doctor_command, summary)
    sub.epilog = (
        "It goes by the GPU and the build, and compiles nothing. It works in any folder, "
        "on stock torch, and with no torch."
    )

    summary = "make or update a git workspace with one commit a patch"
    sub = command(
        "edit", commands.edit_command, summary, "--base", "--from", "--workspace"
    )
    sub.epilog = (
        "It stops if the workspace has uncommitted changes, or commits that were not "
        "refreshed."
    )
    sub.add_argument(
        "--onto",
        metavar="VERSION",
        help="port the series to this release, from --base; run again to continue",
    )
    sub.add_argument(
        "--skip",
        action="store_true",
        help="leave out the patch at which the port stopped",
    )
    summary = "write a workspace's commits back to the project"
    sub = command("refresh", commands.refresh_command, summary, "--base", "--workspace")
    sub.epilog = (
        "Fixup commits need not be folded. It stops if the workspace has uncommitted "
        "changes, or if a file changed both there and in the project. It merges a module's "
        "imports in sorted order, says if a patch needs another, and updates the catalogue."
    )
    summary = "check that every file has its patch and survives edit and refresh"
    sub = command("check", commands.check_command, summary, "--base", "--from")
    sub.epilog = "It also says if the kernels changed since the CUDA suite last passed."

    command("catalogue", commands.catalogue_command, "regenerate docs/catalogue.md")

    sub = command(
        "prove",
        commands.prove_command,
        "show that tests fail without their patch",
        *_PROOF_OPTIONS,
    )
    sub.epilog = (
        "With only a patch's needs applied, one of its tests must fail, and with the patch "
        "all must pass. A skip or an error in setup is no proof. The patch's modules are "
        "emptied, not removed, so a test of their presence proves nothing. If tests fail "
        "only for lack of a name that the patch adds, it is reported as new, and all its "
        "tests must pass. So must those of a patch that adds only test code, or is fixed "
        "upstream."
    )
    sub.add_argument("patches", metavar="PATCH", nargs="*")
    sub.add_argument(
        "--quick",
        action="store_true",
        help="for a fix that adds no module, rerun only the test that failed",
    )

    summary = "write a patch and its needs as mails for PyTorch, with a description"
    sub = command("export", commands.export_command, summary, "--base", "--from")
    sub.epilog = (
        "DIR must be new or empty. The base defaults to the newest in which the patch is "
        "not fixed upstream, and needs that it already has are left out. Without --from, "
        "the files come from the installed torch or the base's workspace, or else from "
        "pip. Without an author, the mails say that none is set."
    )
    sub.add_argument("patch", metavar="PATCH")
    sub.add_argument("-o", "--output", metavar="DIR", type=Path, required=True)
    sub.add_argument(
        "--author", metavar="'NAME <ADDRESS>'", help="default: your git identity"
    )

    summary = "apply exports to the installed stock torch with git am, and test them"
    sub = command("verify", commands.verify_command, summary, *_PROOF_OPTIONS)
    sub.add_argument("patches", metavar="PATCH", nargs="*")
    sub.add_argument(
        "--reproduction",
        action="store_true",
        help="instead, see the description's reproduction fail without the patch",
    )

    summary = (
        "prove and verify the patches that differ from the record, and record them"
    )
    sub = command("certify", commands.certify_command, summary, *_PROOF_OPTIONS)
    sub.epilog = (
        "Each result is written at once, so an interrupted pass resumes where it stopped. "
        "CI runs --audit TURN --seconds S. That certifies three patches in rotation, "
        "whatever the record says, then those that changed, then those of which only the "
        "stack did. It fails if a changed patch gets no time, and names the others that "
        "got none."
    )
    sub.add_argument(
        "patches", metavar="PATCH", nargs="*", help="these, recorded or not"
    )
    sub.add_argument(
        "--audit",
        type=int,
        metavar="TURN",
        help="record nothing, and also check this turn's share of the record",
    )
    sub.add_argument(
        "--seconds",
        type=float,
        help="with --audit, fail if the changed patches take longer",
    )
    return parser


def _parse(argv: Sequence[str]) -> Namespace:
    parser = _parser()
    split = argv.index("--") if "--" in argv else len(argv)
    args, unknown = parser.parse_known_args(argv[:split])
    args.rest = [*unknown, *argv[split + 1 :]]
    if args.command == "run" and (unknown or not args.rest):
        parser.error("put the command after `--`: flexfork run -- python train.py")
    if args.rest and args.command not in ("run", "test"):
        parser.error(f"unrecognized arguments: {' '.join(args.rest)}")
    return args


def _describe(error: OSError) -> str:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return (
            f"the disk is full ({error.strerror}). Free some space where the output goes, "
            "or point TMPDIR at a larger disk."
        )
    return f"{error.filename}: {error.strerror}." if error.filename else str(error)


def _exit_through_cleanup(number: int, _frame: FrameType | None) -> None:
    sys.exit(128 + number)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for an ASCII locale
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _exit_through_cleanup)
    try:
        status: int = args.function(find_series(), args)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        print("flexfork: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (FlexforkError, OSError) as error:
        message = _describe(error) if isinstance(error, OSError) else error
        print(f"flexfork: error: {message}", file=sys.stderr)
        return 1
