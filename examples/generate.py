"""Serves a batch of prompts with continuous batching over a paged cache, by greedy decoding.

The model is a Llama-like one from transformers, and only its attention is replaced. Each slot
holds one request; when that ends, its pages come free and the next takes the slot. A decoding
step builds its mask from the lengths, on the device, so on a GPU it is one CUDA graph.
"""

import argparse
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import torch
from torch import Tensor
from torch.nn.attention.experimental._paged_attention import PagedAttention
from torch.nn.attention.flex_attention import BlockMask, flex_attention


# A prompt is read in chunks of this many tokens, so that one compiled kernel serves all.
CHUNK = 64
PROMPTS = [
    "What is the capital of France?",
    "Write a haiku about autumn.",
    "Explain gravity to a child of five.",
    "Name three uses of copper.",
    "Write a Python function that reverses a string.",
    "Why is the sky blue?",
]

attend = torch.compile(flex_attention, dynamic=False)


@dataclass
class Request:
    prompt: list[int]
    answer: list[int] = field(default_factory=list)


def paged_attention(
    layer: Any, q: Tensor, k: Tensor, v: Tensor, _: None, *, step: Any, **options: Any
) -> tuple[Tensor, None]:
    if any(
        options.get(name) is not None for name in ("sliding_window", "softcap", "s_aux")
    ):
        raise ValueError(
            "This example has only a causal mask. Choose a Llama-like model."
        )
    server, slots, positions, mask = step
    caches = server.caches[layer.layer_idx]
    server.pages.assign(slots, positions, k, v, *caches)
    out = attend(q, *caches, None, mask, scale=options["scaling"], enable_gqa=True)
    return out.transpose(1, 2), None


class Server:
    """Each slot holds one request. An idle slot decodes into a page of its own."""

    def __init__(
        self, model: Any, slots: int, max_length: int, pages: int, page_size: int
    ) -> None:
        AttentionInterface.register("paged", paged_attention)
        model.set_attn_implementation("paged")
        self.model, self.max_length = model, max_length
        self.pages = PagedAttention(pages + slots, page_size, slots, model.device)
        config = model.config
        head_dim = model.model.layers[0].self_attn.head_dim
        shape = 1, config.num_key_value_heads, (pages + slots) * page_size, head_dim
        self.caches = [
            [torch.zeros(shape, dtype=model.dtype, device=model.device) for _ in "kv"]
            for _ in range(config.num_hidden_layers)
        ]
        self.slots = torch.arange(slots, device=model.device)
        # The inputs of a decoding step. A CUDA graph reads them in place.
        self.tokens, self.lengths = (torch.zeros_like(self.slots) for _ in range(2))
        for slot in range(slots):
            self.reserve(slot, 1)

    def reserve(self, slot: int, length: int) -> None:
        """Frees what the slot held."""
        self.pages.erase(self.slots[slot, None])
        self.pages.reserve(self.slots[slot, None], self.slots.new_tensor([length]))
        self.lengths[slot] = 0

    def causal_mask(self, past: Tensor, queries: int) -> BlockMask:
        """Pages before the queries are full, and those that they lie in are partial."""
        size, longest = self.pages.page_size, self.max_length + CHUNK
        full = (past // size).int().view(-1, 1, 1)
        partial = ((past + queries - 1) // size).int().view(-1, 1, 1) - full + 1
        blocks = torch.arange(-(-longest // size), device=past.device).int()
        return BlockMask.from_kv_blocks(
            partial,
            (full[..., None] + blocks) % len(blocks),
            full,
            blocks.repeat(len(past), 1, 1, 1),
            BLOCK_SIZE=(CHUNK, size),
            mask_mod=lambda b, h, i, j: j <= past[b] + i,
            seq_lengths=(queries, longest),
            compute_q_blocks=False,
        )

    def forward(self, tokens: Tensor, slots: Tensor, past: Tensor) -> Tensor:
        """The likeliest token after each of ``tokens``, which follow ``past`` others."""
        positions = past[:, None] + torch.arange(tokens.size(1), device=past.device)
        logical = self.causal_mask(past, tokens.size(1))
        mask = self.pages.convert_logical_block_mask(logical, slots)
        step = self, slots, positions, mask
        output = self.model(tokens, position_ids=positions, use_cache=False, step=step)
        return output.logits.argmax(-1)

    def prefill(self, slot: int, prompt: Sequence[int]) -> int:
        """Returns the answer's first token. Later ones overwrite the padding's keys."""
        padded = self.tokens.new_tensor([*prompt, *[0] * (-len(prompt) % CHUNK)])
        for i, chunk in enumerate(padded.view(-1, 1, CHUNK)):
            past = self.lengths.new_tensor([i * CHUNK])
            following = self.forward(chunk, self.slots[slot, None].clone(), past)
        self.tokens[slot] = following[0, (len(prompt) - 1) % CHUNK]
        self.lengths[slot] = len(prompt)
        return int(self.tokens[slot])

    def decoder(self) -> Callable[[], object]:
        """A step that moves every busy slot on by one token: on a GPU, one CUDA graph."""

        def decode() -> None:
            following = self.forward(self.tokens[:, None], self.slots, self.lengths)
            self.tokens.copy_(following[:, 0])
            self.lengths += self.lengths > 0

        decode()
        if not self.tokens.is_cuda:
            return decode
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            decode()
        return graph.replay

    @torch.no_grad()
    def serve(
        self, requests: Sequence[Request], new_tokens: int, stops: set[int]
    ) -> None:
        if max(len(r.prompt) for r in requests) + new_tokens > self.max_length:
            raise ValueError(
                f"A request may pass {self.max_length} tokens: raise the limit."
            )
        decode, waiting = self.decoder(), deque(requests)
        running: dict[int, Request] = {}
        while waiting or running:
            for slot in set(range(len(self.slots))) - running.keys():
                length = (
                    len(waiting[0].prompt) + max(new_tokens, CHUNK) if waiting else 0
                )
                room = (len(self.pages.empty_pages) + 1) * self.pages.page_size
                # A request waits for pages, unless none will come free.
                if waiting and (length <= room or not running):
                    self.reserve(slot, length)
                    request = running[slot] = waiting.popleft()
                    request.answer.append(self.prefill(slot, request.prompt))
            for slot, request in list(running.items()):
                if request.answer[-1] in stops or len(request.answer) >= new_tokens:
                    self.reserve(slot, 1)
                    del running[slot]
            decode()
            tokens = self.tokens.tolist()
            for slot, request in running.items():
                request.answer.append(tokens[slot])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder"
    )
    for name, default, meaning in [
        ("new-tokens", 48, "at most, for each prompt"),
        ("slots", 4, "requests that run at once"),
        ("pages", 256, "of the cache"),
        ("page-size", 16, "in tokens"),
    ]:
        parser.add_argument(f"--{name}", type=int, default=default, help=meaning)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    args = parser.parse_args()
    if min(args.new_tokens, args.slots, args.pages, args.page_size) < 1:
        parser.error("all numbers must be positive")

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    ends = model.generation_config.eos_token_id
    stops = set(ends if isinstance(ends, list) else [ends])

    def encode(text: str) -> list[int]:
        if tokenizer.chat_template is None:
            return tokenizer(text).input_ids
        chat = [{"role": "user", "content": text}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids

    requests = [Request(encode(text)) for text in args.prompts]
    max_length = max(len(r.prompt) for r in requests) + args.new_tokens
    server = Server(model, args.slots, max_length, args.pages, args.page_size)
    server.serve([Request(requests[0].prompt)], 1, stops)  # compiles
    start = time.perf_counter()
    server.serve(requests, args.new_tokens, stops)
    seconds = time.perf_counter() - start
    for text, request in zip(args.prompts, requests):
        print(
            f"> {text}\n{tokenizer.decode(request.answer, skip_special_tokens=True)}\n"
        )
    count = sum(len(request.answer) for request in requests)
    print(f"{count} tokens in {seconds:.1f} s: {count / seconds:.1f} tokens a second")


if __name__ == "__main__":
    main()
