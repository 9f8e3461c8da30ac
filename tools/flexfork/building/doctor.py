"""Says which patches the user's torch has, and which kernels their GPU will get."""

import json
import subprocess
import sys
import textwrap
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from flexfork.errors import FlexforkError
from flexfork.series import Series
from flexfork.upstream import find_installed


# Runs in a process of its own: this package never imports torch.
_PROBE = """
import importlib.util, json, torch, torch._inductor.config as config
gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
print("\\nfacts", json.dumps({
    "gpus": [(torch.cuda.get_device_name(i), torch.cuda.get_device_capability(i)) for i in gpus],
    "is_rocm": torch.version.hip is not None,
    "is_cpu_build": torch.version.cuda is None and torch.version.hip is None,
    "has_triton": importlib.util.find_spec("triton") is not None,
    "hopper_switch": getattr(config, "flex_attention_hopper", None),
}))
"""
_PROBE_SECONDS = 120
_HOPPER_CALLS = "bf16 and fp16 at head dimensions that are multiples of 8, up to 256"
_SWITCH = "torch._inductor.config.flex_attention_hopper"


@dataclass(frozen=True)
class _Facts:
    gpus: list[tuple[str, list[int]]]
    is_rocm: bool
    is_cpu_build: bool
    has_triton: bool
    hopper_switch: bool | None  # None where torch has no such setting


def _ask_torch(location: Path) -> _Facts:
    # The same torch as ours, whatever the current folder holds.
    probe = f"import sys; sys.path.insert(0, {str(location)!r}){_PROBE}"
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", probe],
            capture_output=True,
            errors="replace",
            timeout=_PROBE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise FlexforkError(
            f"torch did not answer within {_PROBE_SECONDS} s. Check the GPU's driver."
        ) from None
    for line in done.stdout.splitlines():
        if line.startswith("facts {"):
            return _Facts(**json.loads(line.removeprefix("facts ")))
    reason = (done.stderr.strip().splitlines() or [f"status {done.returncode}"])[-1]
    raise FlexforkError(
        f"this torch fails to start ({reason}). Reinstall it, or mend the GPU's driver."
    )


def _listing(title: str, names: Collection[str]) -> Iterator[str]:
    if names:
        yield f"{title} ({len(names)}):"
        yield textwrap.indent(
            textwrap.fill(", ".join(names), 84, break_on_hyphens=False), "    "
        )


def _patches(
    series: Series, base: str, applied: Collection[str] | None
) -> Iterator[str]:
    if applied is None:
        if base in series.bases:
            remedy = "`flexfork wheel --installed` builds a patched wheel from it"
        else:
            remedy = f"They are for torch {' and '.join(series.bases)}, not {base}"
        yield f"Patches: none; this is stock torch. {remedy}."
        return
    fixed = [patch.name for patch in series.patches if base in patch.fixed_upstream]
    wanted = [patch for patch in series.patches if patch.name not in fixed]
    present = [patch.name for patch in wanted if patch.is_among(applied)]
    lacking = [p.name for p in wanted if p.name not in present and not p.is_test_code]
    yield from _listing("Patches that it has", present)
    yield from _listing("Patches that it lacks", lacking)
    yield from _listing("Fixed upstream in this release", fixed)
    yield from _listing(
        "Patches that this flexfork does not know",
        [n for n in applied if not any(n in patch.names for patch in series.patches)],
    )


def _gpu_backend(facts: _Facts, capability: list[int], applied: Collection[str]) -> str:
    if not facts.has_triton:
        return "none: compiled FlexAttention needs Triton. Reinstall torch with its dependencies."
    if facts.is_rocm or capability != [9, 0]:
        return "the Triton kernels."
    if "flex-hopper-forward" not in applied:
        return (
            "the Triton kernels. A fully patched torch has Hopper kernels for this GPU."
        )
    has_backward = "flex-hopper-backward" in applied
    if has_backward and facts.hopper_switch:
        return (
            f"the Hopper kernels, for {_HOPPER_CALLS}. Small calls, and those that they "
            "cannot serve, get the Triton kernels; TORCH_LOGS=inductor shows each choice. "
            f"To turn them off, set {_SWITCH} = False."
        )
    switch = "" if facts.hopper_switch is None else f", or set {_SWITCH} = True"
    return (
        f"the Triton kernels. The Hopper {'kernels are' if has_backward else 'forward is'} "
        f'opt-in, for {_HOPPER_CALLS}: pass kernel_options={{"BACKEND": "HOPPER"}}{switch}.'
    )


def _backends(facts: _Facts, applied: Collection[str]) -> Iterator[str]:
    for index, (name, capability) in enumerate(facts.gpus):
        level = (
            "" if facts.is_rocm else ", compute capability {}.{}".format(*capability)
        )
        yield f"GPU {index} ({name}{level}): {_gpu_backend(facts, capability, applied)}"
    if not facts.gpus:
        why = "this is a CPU build" if facts.is_cpu_build else "torch finds none"
        yield f"GPU: none; {why}."
    training = (
        "runs the eager operations, in quadratic memory"
        if "flex-cpu-gradients" in applied
        else "is not supported"
    )
    yield f"CPU: Inductor's C++ kernel for inference. Training {training}."


def diagnose(series: Series) -> Iterator[str]:
    """Yields as it goes, so that a torch that fails to start still has its patches shown."""
    installed = find_installed()
    if installed is None:
        yield f"torch is not installed for {sys.executable}."
        yield "`flexfork wheel` builds a patched wheel, and says how to install it."
        return
    stamp = installed.stamp()
    yield f"torch {installed.version()} in {installed.location}"
    release = installed.version().partition("flexfork.")[2]
    if release not in ("", str(series.release)):
        yield (
            f"Release {release} of flexfork built it, and this is release {series.release}: "
            "patches of the same name may differ."
        )
    yield from _patches(series, installed.base(), stamp.patches if stamp else None)
    facts = _ask_torch(installed.location)
    yield "Backends of compiled flex_attention:"
    for line in _backends(facts, stamp.patches if stamp else ()):
        yield textwrap.fill(
            line,
            88,
            initial_indent="    ",
            subsequent_indent=" " * 8,
            break_on_hyphens=False,
        )
