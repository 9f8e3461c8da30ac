# Owner(s): ["oncall: export"]

import io

import torch
from torch._dynamo.test_case import run_tests, TestCase
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_flex_attention import (
    allow_cpu_gradients,
    assert_near,
    assert_near_with_grads,
    dense_attention,
    document_ids,
    make_qkv,
)
from torch.testing._internal.common_mask_mods import (
    by_closure,
    by_nested_masks,
    document_mask,
)
from torch.testing._internal.common_utils import parametrize


def saved_and_loaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file).module()


class Attention(torch.nn.Module):
    def forward(self, q, k, v, block_mask):
        return flex_attention(q, k, v, block_mask=block_mask)


class Alibi(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.slopes = torch.nn.Parameter(torch.tensor([0.1, 0.02]))

    def score_mod(self, score, b, h, i, j):
        return score - self.slopes[h] * (i - j).abs()

    def forward(self, q, k, v):
        return flex_attention(q, k, v, self.score_mod)


@allow_cpu_gradients()
class TestFlexAttentionSerde(TestCase):
    @parametrize("strict", [False, True])
    def test_score_mod_with_a_parameter(self, device, strict):
        model, qkv = Alibi().to(device), make_qkv(device)
        loaded = saved_and_loaded(torch.export.export(model, qkv, strict=strict))
        out, expected = loaded(*qkv), dense_attention(*qkv, score_mod=model.score_mod)
        assert_near(out, expected)
        for actual, wanted in zip(
            torch.autograd.grad(out.square().sum(), [*qkv, loaded.slopes]),
            torch.autograd.grad(expected.square().sum(), [*qkv, model.slopes]),
        ):
            assert_near(actual, wanted)

    def test_model_that_builds_its_mask(self, device):
        class Packed(torch.nn.Module):
            def forward(self, q, k, v, ids):
                return flex_attention(q, k, v, block_mask=document_mask(ids))

        qkv, ids = make_qkv(device), document_ids(device, 128, 30)
        program = torch.export.export(Packed(), (*qkv, document_ids(device, 100, 128)))
        out = saved_and_loaded(program)(*qkv, ids)
        assert_near_with_grads(out, dense_attention(*qkv, by_closure(ids)), qkv)

    @parametrize("decomposed", [False, True])
    def test_mask_argument_of_any_length(self, device, decomposed):
        def example(length):
            mask = document_mask(
                document_ids(device, 100, 200, length=length), by_nested_masks
            )
            return (*make_qkv(device, length=length, requires_grad=False), mask)

        shapes = torch.export.AdditionalInputs()
        shapes.add(example(520))
        program = torch.export.export(Attention(), example(300), dynamic_shapes=shapes)
        loaded = saved_and_loaded(
            program.run_decompositions() if decomposed else program
        )
        *qkv, mask = example(700)
        assert_near(loaded(*qkv, mask), dense_attention(*qkv, mask.mask_mod))

    def test_shifts_and_lookups_by_a_constant(self, device):
        def shifted(tokens):
            offset = torch.tensor([tokens], device=device)
            mask_mod = lambda b, h, i, j: (i + offset[0]) >> 4 >= j >> 4
            return create_block_mask(mask_mod, None, None, 256, 256, device)

        qkv, mask = make_qkv(device, requires_grad=False), shifted(40)
        loaded = saved_and_loaded(torch.export.export(Attention(), (*qkv, shifted(3))))
        assert_near(loaded(*qkv, mask), dense_attention(*qkv, mask.mask_mod))

    def test_loaded_program_refuses_another_function(self, device):
        def window(width):
            mask_mod = lambda b, h, i, j: (i - j).abs() < width
            return create_block_mask(mask_mod, None, None, 256, 256, device)

        qkv = make_qkv(device, requires_grad=False)
        loaded = saved_and_loaded(torch.export.export(Attention(), (*qkv, window(8))))
        assert_near(loaded(*qkv, window(8)), dense_attention(*qkv, window(8).mask_mod))
        with self.assertRaisesRegex(ValueError, "mask_mod"):
            loaded(*qkv, window(9))


instantiate_device_type_tests(
    TestFlexAttentionSerde, globals(), only_for=("cpu", "cuda")
)

if __name__ == "__main__":
    run_tests()
