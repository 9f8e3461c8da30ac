"""Times a whole decoding step of examples/generate.py, on stock and on patched torch.

The model has Llama 3 8B's shapes and random weights. Run it with stock torch on a GPU: the
patched torch is a view of it.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from attention_cases import Case, request_lengths, SHAPES

from flexfork.patching import patched_package
from flexfork.series_file import find_series
from flexfork.upstream import require_installed
from flexfork.view import environment, patched_view


REQUESTS = Case(SHAPES["decode-16k"], "ragged")
STEPS = 20


def time_step(page_size: int) -> None:
    """Prints the milliseconds, once a line of input says that the GPU is free."""
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    from generate import Server
    from transformers import AutoModelForCausalLM, LlamaConfig

    import torch

    config = LlamaConfig(
        vocab_size=128256, intermediate_size=14336, num_key_value_heads=8
    )
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    lengths = request_lengths(REQUESTS)
    spare = 2 * STEPS + 2
    pages = sum((length + spare) // page_size for length in lengths)
    server = Server(model, len(lengths), max(lengths) + spare, pages, page_size)
    for slot, length in enumerate(lengths):
        server.reserve(slot, length + spare)
        server.lengths[slot] = length
    for caches in server.caches:
        for cache in caches:
            cache.normal_()
    with torch.no_grad():
        decode = server.decoder()
    torch.cuda.synchronize()
    print(torch.cuda.get_device_name(), flush=True)
    input()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for event in (start, end):
        for _ in range(STEPS):
            decode()
        event.record()
    end.synchronize()
    print(start.elapsed_time(end) / STEPS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--page-size", type=int, default=128)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return time_step(args.page_size)

    series = find_series()
    installed = require_installed(series)
    files = patched_package(series, installed, series.patches)
    with patched_view(installed, files) as view:
        workers = [
            subprocess.Popen(
                [sys.executable, __file__, "--worker", *sys.argv[1:]],
                env=env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            for env in (environment(), environment(view))
        ]
        gpus = [worker.stdout and worker.stdout.readline() for worker in workers]
        answers = [worker.communicate("\n")[0] for worker in workers]
    if not all(answers):
        sys.exit("A worker failed; see above.")
    stock, patched = map(float, answers)
    print(f"{str(gpus[0]).strip()}, torch {installed.version()}")
    print(
        f"Stock {stock:.2f} ms, patched {patched:.2f} ms: {stock / patched:.2f} times"
    )


if __name__ == "__main__":
    main()
