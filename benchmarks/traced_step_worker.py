"""Measures regional_inductor in one torch, for traced_step.py."""

import argparse
import copy
import gc
import time
from typing import Any
from unittest import mock

import torch
import torch._inductor.compile_fx
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.regional_inductor import (
    _create_inductor_marked_regions,
    regional_inductor,
)
from torch.fx.traceback import annotate, preserve_node_meta
from torch.nn.attention.flex_attention import create_block_mask


FORWARD = torch.ops.higher_order.flex_attention
BACKWARD = torch.ops.higher_order.flex_attention_backward
ANNOTATION: dict[str, Any] = {"compile_with_inductor": {}}
LENGTH, HEADS, HEAD_DIM = 128, 2, 16
WIDTH = HEADS * HEAD_DIM


def trace_transformer(layers: int) -> GraphModule:
    mask = create_block_mask(
        lambda b, h, q, k: q >= k, None, None, LENGTH, LENGTH, "cpu"
    )

    def layer(x: torch.Tensor, weights: list[torch.Tensor]) -> torch.Tensor:
        normed = torch.rms_norm(x, [WIDTH])
        q, k, v = (
            (normed @ w).view(1, LENGTH, HEADS, HEAD_DIM).transpose(1, 2)
            for w in weights[:3]
        )
        # The operator itself, since stock flex_attention refuses gradients on the CPU.
        with annotate(ANNOTATION):
            options = {"OUTPUT_LOGSUMEXP": True}
            out, _, _ = FORWARD(q, k, v, lambda s, *_: s, mask.as_tuple(), 1.0, options)
        x = x + out.transpose(1, 2).flatten(2) @ weights[3]
        return x + (torch.rms_norm(x, [WIDTH]) @ weights[4]).relu() @ weights[5]

    def step(x: torch.Tensor, *weights: torch.Tensor) -> tuple[torch.Tensor, ...]:
        for first in range(0, len(weights), 6):
            x = layer(x, list(weights[first : first + 6]))
        return torch.autograd.grad(x.sum(), weights)

    weights = [torch.ones(WIDTH, WIDTH, requires_grad=True) for _ in range(6 * layers)]
    with preserve_node_meta():
        trace = make_fx(step, tracing_mode="fake", _allow_non_fake_inputs=True)
        return trace(torch.ones(1, LENGTH, WIDTH), *weights)


def annotate_backward(gm: GraphModule) -> None:
    """Stock torch would leave it out, and so have half the work."""
    for backward in gm.graph.find_nodes(op="call_function", target=BACKWARD):
        attributes = [n for n in backward.all_input_nodes if n.op == "get_attr"]
        for node in (backward, *backward.users, *attributes):
            node.meta["custom"] = ANNOTATION


def partition_seconds(layers: int, rounds: int) -> float:
    traced = trace_transformer(layers)
    annotate_backward(traced)
    times = []
    for _ in range(rounds):
        gm = GraphModule(traced, copy.deepcopy(traced.graph))
        gc.collect()
        gc.freeze()  # Or the collector would walk all of torch on some rounds.
        start = time.process_time()
        _create_inductor_marked_regions(gm)
        times.append(time.process_time() - start)
    return min(times)


def attention_compiles(layers: int) -> list[int]:
    """How often Inductor compiles a forward and a backward."""
    counts = dict.fromkeys((FORWARD, BACKWARD), 0)
    compile_fx = torch._inductor.compile_fx.compile_fx

    def counting(gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
        for op in counts:
            counts[op] += len(gm.graph.find_nodes(op="call_function", target=op))
        return compile_fx(gm, *args, **kwargs)

    with mock.patch.object(torch._inductor.compile_fx, "compile_fx", counting):
        gm = regional_inductor(trace_transformer(layers))
    if any(node.target in counts for node in gm.graph.nodes):
        raise SystemExit("Some attention was not compiled.")
    return list(counts.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["partition", "compiles"])
    parser.add_argument("layers", type=int)
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    if args.measure == "partition":
        print(partition_seconds(args.layers, args.rounds))
    else:
        print(*attention_compiles(args.layers))


if __name__ == "__main__":
    main()
