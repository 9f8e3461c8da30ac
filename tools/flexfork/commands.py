"""What each command does, given its parsed arguments."""

import shlex
import sys
import textwrap
from argparse import Namespace
from contextlib import AbstractContextManager, nullcontext

from flexfork.bench.compare import measure, table
from flexfork.building.doctor import diagnose
from flexfork.building.source import patch_checkout
from flexfork.building.wheel import build_wheel
from flexfork.building.wheel_source import (
    download_wheel,
    InstalledWheel,
    open_wheel,
    target_options,
    WheelSource,
)
from flexfork.errors import FlexforkError
from flexfork.maintaining import workspace
from flexfork.maintaining.catalogue import (
    CATALOGUE,
    catalogue_is_stale,
    write_catalogue,
)
from flexfork.maintaining.check import ownership_faults, round_trip_faults
from flexfork.maintaining.port import continue_port, is_port, port_report, start_port
from flexfork.maintaining.refresh import refresh
from flexfork.maintaining.stock import few_stock_files, open_origin, stock_files
from flexfork.patching import patched_package
from flexfork.series import Series
from flexfork.testing.cuda_record import cuda_status
from flexfork.testing_commands import (
    certify_command as certify_command,
    prove_command as prove_command,
    test_command as test_command,
    verify_command as verify_command,
)
from flexfork.upstream import find_installed, require_installed
from flexfork.upstreaming.conventions import convention_faults
from flexfork.upstreaming.description import docs_section
from flexfork.upstreaming.export import (
    configured_author,
    DESCRIPTION_FILE,
    export,
    export_base,
    NO_AUTHOR,
    require_exportable,
)
from flexfork.view import environment, patched_view, run_to_end


def wheel_command(series: Series, args: Namespace) -> int:
    patches = series.select(args.only)
    base = series.require_base(args.base or series.default_base)
    opened: AbstractContextManager[WheelSource]
    target = target_options(args.python_version, args.platform)
    if target and (args.installed or args.wheel):
        raise FlexforkError(
            "--python-version and --platform choose the wheel to download. "
            "Leave them out with --from and --installed."
        )
    if args.installed:
        opened = nullcontext(InstalledWheel(require_installed(series).location))
    else:
        opened = open_wheel(args.wheel) if args.wheel else download_wheel(base, target)
    with opened as source:
        source.require_stock(series, args.base)
        path = build_wheel(series, source, patches, args.output)
    print(f"pip install {shlex.quote(str(path))}")
    return 0


def source_command(series: Series, args: Namespace) -> int:
    patch_checkout(series, args.checkout, series.select(args.only), args.output)
    print(f"The patched source is in {args.output}")
    return 0


def run_command(series: Series, args: Namespace) -> int:
    installed = require_installed(series)
    if args.edited:
        folder = workspace.default_folder(series, installed.base())
        installed.require_stock(
            series.with_base(installed.base()) if is_port(folder) else series
        )
        files = workspace.working_files(series, folder)
    else:
        files = patched_package(series, installed, series.select(args.only))
    with patched_view(installed, files) as view:
        return run_to_end(args.rest, environment(view))


def bench_command(series: Series, args: Namespace) -> int:
    if args.shape and (min(args.shape) < 1 or args.shape[1] % args.shape[2]):
        raise FlexforkError(
            "the sizes of --shape must be positive, and HEADS a multiple of KEY_HEADS."
        )
    installed = require_installed(series)
    files = patched_package(series, installed, series.patches)
    workloads = list(dict.fromkeys(args.workloads))
    print("Compiling on stock and on patched torch", file=sys.stderr)
    with patched_view(installed, files) as view:
        results = measure(view, {"workloads": workloads, "shape": args.shape})
    print(*table(results, workloads), sep="\n")
    return int(any(isinstance(x, str) for x in results["patched"]["times"].values()))


def list_command(series: Series, args: Namespace) -> int:
    for patch in series.patches:
        details = [patch.summary]
        details.append(
            ", ".join(f"{base}: {series.state(patch, base)}" for base in series.bases)
        )
        for label, names in (
            ("needs", patch.needs),
            ("its tests need", patch.test_needs),
            ("also named", patch.aliases),
        ):
            if names:
                details.append(f"{label} {', '.join(names)}")
        if args.verbose:
            details += [f"upstream: {patch.upstream}", "", patch.why.strip(), ""]
        print(patch.name, textwrap.indent("\n".join(details), "    "), sep="\n")
    return 0


def _chosen_base(series: Series, args: Namespace) -> str:
    if args.base:
        return series.require_base(args.base)
    if args.wheel:
        with open_origin(args.wheel) as upstream:
            return series.require_base(upstream.base())
    installed = find_installed()
    return (
        installed.base()
        if installed and installed.base() in series.bases
        else series.default_base
    )


def _port(series: Series, args: Namespace) -> int:
    folder = (args.workspace or workspace.default_folder(series, args.onto)).absolute()
    if not is_port(folder):
        if args.skip:
            raise FlexforkError(f"there is no port in {folder}. Leave out --skip.")
        start_port(series, args.onto, args.base, args.wheel, folder)
    print(port_report(continue_port(series, args.onto, folder, args.skip), folder))
    return 0


def edit_command(series: Series, args: Namespace) -> int:
    series.require_checkout()
    if args.onto is not None:
        return _port(series, args)
    if args.skip:
        raise FlexforkError("--skip goes with --onto.")
    base = _chosen_base(series, args)
    folder = (args.workspace or workspace.default_folder(series, base)).absolute()
    if workspace.is_workspace(folder):
        if args.base not in (None, present := workspace.State.load(folder).base):
            raise FlexforkError(
                f"{folder} is a workspace of torch {present}. Choose another."
            )
        workspace.rebuild_workspace(series, folder)
    else:
        with stock_files(base, args.wheel) as upstream:
            upstream.require_stock(series, base)
            workspace.create_workspace(series, upstream, folder)
    print(f"The workspace is {folder}")
    print("Commit changes there as 'fixup! PATCH', then run `flexfork refresh`.")
    return 0


def refresh_command(series: Series, args: Namespace) -> int:
    series.require_checkout()
    if args.workspace:
        folders = [args.workspace.absolute()]
    else:
        bases = [series.require_base(args.base)] if args.base else series.bases
        folders = [workspace.default_folder(series, base) for base in bases]
        folders = list(filter(workspace.is_workspace, folders)) or folders[:1]
    for folder in folders:
        written = refresh(series, folder)
        print(
            "\n".join(f"Wrote {path}" for path in written)
            or f"Nothing changed in {folder}"
        )
    return catalogue_command(series, args) if catalogue_is_stale(series) else 0


def catalogue_command(series: Series, _args: Namespace) -> int:
    series.require_checkout()
    write_catalogue(series)
    print(f"Wrote {CATALOGUE}")
    return 0


def doctor_command(series: Series, _args: Namespace) -> int:
    for line in diagnose(series):
        print(line, flush=True)
    return 0


def check_command(series: Series, args: Namespace) -> int:
    base = _chosen_base(series, args)
    faults = ownership_faults(series)
    if not faults:
        with stock_files(base, args.wheel) as upstream:
            upstream.require_stock(series, base)
            faults = round_trip_faults(series, upstream)
            print(cuda_status(series, upstream))
    print(
        "\n".join(faults)
        or f"Every file has its patch and survives edit and refresh on {base}"
    )
    if catalogue_is_stale(series):
        print(f"{CATALOGUE} is out of date: run `flexfork catalogue`", file=sys.stderr)
    return 1 if faults else 0


def export_command(series: Series, args: Namespace) -> int:
    patch = series.named(args.patch)
    wanted = _chosen_base(series, args) if args.base or args.wheel else None
    base = export_base(series, patch, wanted)
    author = args.author or configured_author()
    require_exportable(args.output, author)
    with few_stock_files(series, base, args.wheel) as upstream:
        upstream.require_stock(series, base)
        mails = export(series, upstream, patch, args.output, author)
        warnings = [
            fault
            for need in series.stack(patch, base)
            for fault in convention_faults(series, upstream, need)
        ]
    warnings += [
        f"docs/{reference} is not there, so the description lacks its figures"
        for reference in patch.figures
        if not docs_section(series, reference)
    ]
    if author == NO_AUTHOR:
        warnings.append("the mails name no author: set your git identity, or --author")
    for warning in warnings:
        print(f"flexfork: warning: {warning}", file=sys.stderr)
    print(*mails, args.output / DESCRIPTION_FILE, sep="\n")
    folder = shlex.quote(str(args.output.absolute()))
    print(
        f"Nothing was sent. In a checkout of PyTorch v{base}: git am {folder}/*.patch"
    )
    return 0
