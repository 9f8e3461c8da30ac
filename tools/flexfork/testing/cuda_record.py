"""The record of the kernels' source as it was when the CUDA suite last passed."""

import json
import re
import sys
import tomllib
from collections.abc import Mapping

from flexfork.files import replace_files
from flexfork.patching import patched_files
from flexfork.series import Series
from flexfork.stamp import Stamp
from flexfork.testing.machine import Gpu
from flexfork.toml_tables import checked, reading
from flexfork.upstream import Upstream


# Of the files that the series adds or edits: the mask builder's kernels, and Inductor's but for
# graph passes and the CPU's.
_KERNEL_SOURCE = re.compile(
    r"torch/nn/attention/_mask_kernels/|torch/_inductor/(?!fx_passes/)(?!.*(cpu|cpp))"
)
_KEYS: dict[str, type] = {
    **dict.fromkeys(("kernels", "gpu", "torch", "triton"), str),
    **dict.fromkeys(("passed", "skipped", "slow_left_out"), int),
}


def _path(base: str) -> str:
    return f"records/cuda-{base}.toml"


def _digest(files: Mapping[str, bytes]) -> str:
    kernels = {name: text for name, text in files.items() if _KERNEL_SOURCE.match(name)}
    return Stamp.of((), kernels).digest


def kernels_in(series: Series, torch: Upstream) -> str:
    """The digest of what a patched torch holds, which need not be what the series does."""
    base = torch.base()
    names = {name for patch in series.patches for name in series.changes(patch, base)}
    return _digest({name: torch.read(name) or b"" for name in names})


def record_cuda_pass(
    series: Series, torch: Upstream, kernels: str, gpu: Gpu, counts: Mapping[str, int]
) -> None:
    values = {
        "kernels": kernels,
        "gpu": gpu.name,
        "torch": torch.version(),
        "triton": gpu.triton,
        "passed": counts["ran"],
        "skipped": counts.get("skipped", 0),
        "slow_left_out": counts.get("slow", 0),
    }
    text = "# Written by a whole, passing `flexfork test --device cuda`.\n"
    text += "".join(f"{key} = {json.dumps(value)}\n" for key, value in values.items())
    path = _path(torch.base())
    print(f"The record of this run, to commit as {path}:\n{text}", end="", flush=True)
    if series.is_checkout:
        try:
            replace_files(series.root, {path: text.encode()})
        except OSError as error:
            message = f"{path} was not written: {error.strerror}"
            print(f"flexfork: warning: {message}", file=sys.stderr)


def cuda_status(series: Series, stock: Upstream) -> str:
    base = stock.base()
    remedy = (
        "Run `flexfork test --device cuda` on an H100 or H200, and commit its record."
    )
    if not (series.root / _path(base)).is_file():
        return f"No pass of the CUDA suite on {base} is on record. {remedy}"
    with reading(series.root / _path(base)) as text:
        record = checked(tomllib.loads(text), _KEYS, {}, "the record")
    run = (
        "the CUDA suite last passed ({gpu}, torch {torch}, Triton {triton}: {passed} passed, "
        "{skipped} skipped, {slow_left_out} slow ones left out)"
    ).format_map(record)
    if record["kernels"] == _digest(patched_files(series, stock, series.patches)):
        return f"The kernels' source is as it was when {run}"
    return f"The kernels' source has CHANGED since {run}. {remedy}"
