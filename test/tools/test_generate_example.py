"""`flexfork test` gives the example patched torch."""

import importlib
from pathlib import Path

import pytest


@pytest.fixture
def generate(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).resolve().parents[2] / "examples")
    return importlib.import_module("generate")


def tiny_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    import torch

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=50,
        hidden_size=96,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=2,
        # Large enough for attention to decide the tokens.
        initializer_range=0.3,
    )
    return LlamaForCausalLM(config).eval()


def test_greedy_tokens_are_those_of_transformers(generate, monkeypatch):
    import torch

    # Compiling for the CPU takes a minute. The kernels have their own tests.
    monkeypatch.setattr(generate, "attend", generate.flex_attention)
    model = tiny_llama()
    prompts = [torch.randint(3, 50, (n,)).tolist() for n in (70, 1, 64, 17, 130)]
    expected = [
        model.generate(torch.tensor([p]), max_new_tokens=9, eos_token_id=[7, 8])[0]
        for p in prompts
    ]
    assert len({len(e) - len(p) for e, p in zip(expected, prompts)}) > 1
    # The pages suffice for only some of the requests at once.
    server = generate.Server(model, slots=3, max_length=139, pages=15, page_size=16)
    requests = [generate.Request(prompt) for prompt in prompts]
    server.serve(requests, new_tokens=9, stops={7, 8})
    assert [r.prompt + r.answer for r in requests] == [e.tolist() for e in expected]
    assert len(server.pages.empty_pages) == 15

    small = generate.Server(model, slots=1, max_length=139, pages=2, page_size=16)
    with pytest.raises(AssertionError, match="make a cache with more pages"):
        small.serve([generate.Request(prompts[0])], new_tokens=9, stops=set())
