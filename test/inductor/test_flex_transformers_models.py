# Owner(s): ["module: flex attention"]

import importlib.util
import sys
import unittest

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import assert_near
from torch.testing._internal.common_utils import parametrize


@unittest.skipUnless(importlib.util.find_spec("transformers"), "needs transformers")
class TestTransformersModels(TestCase):
    def tearDown(self):
        # assertWarns asks every module for this, and a lazy one may then import torchvision.
        for name, module in list(sys.modules.items()):
            if name.startswith("transformers."):
                vars(module).setdefault("__warningregistry__", {})
        super().tearDown()

    @parametrize("model_type", ["llama", "gemma2"])
    def test_loss_and_gradients_match_eager_attention(self, device, model_type):
        from transformers import AutoConfig, AutoModelForCausalLM

        sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64}
        sizes.update(num_hidden_layers=2)
        sizes.update(num_attention_heads=4, num_key_value_heads=2, head_dim=16)
        if model_type == "gemma2":
            sizes.update(
                sliding_window=40, attn_logit_softcapping=0.5, query_pre_attn_scalar=1
            )
        tokens = torch.randint(64, (2, 200), device=device)
        is_token = torch.arange(200, device=device) < torch.tensor(
            [[200], [180]], device=device
        )
        labels = tokens.masked_fill(~is_token, -100)

        def loss_and_gradients(attention, dtype):
            torch.manual_seed(0)
            config = AutoConfig.for_model(model_type, initializer_range=0.1, **sizes)
            model = AutoModelForCausalLM.from_config(
                config, attn_implementation=attention
            )
            model.to(device, dtype)
            loss = model(
                tokens, attention_mask=is_token, labels=labels, use_cache=False
            ).loss
            return loss, *torch.autograd.grad(loss, list(model.parameters()))

        for pair in zip(
            loss_and_gradients("flex_attention", torch.float32),
            loss_and_gradients("eager", torch.float64),
            strict=True,
        ):
            assert_near(*pair)


instantiate_device_type_tests(
    TestTransformersModels, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
