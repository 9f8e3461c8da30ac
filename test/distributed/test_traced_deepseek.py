# Owner(s): ["oncall: distributed"]

"""A small DeepSeek-style model, trained through one graph with every pass applied."""

import copy
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F
from torch import nn
from torch._inductor.fx_passes.overlap_manual_scheduling import manual_overlap_bucketing
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    checkpoint_wrapper,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.simple_fsdp import data_parallel, reshard_after_forward
from torch.distributed.tensor import (
    distribute_module,
    distribute_tensor,
    Replicate,
    Shard,
)
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    parallelize_module,
    PrepareModuleInput,
    RowwiseParallel,
)
from torch.fx.experimental.traced_step import trace_step
from torch.fx.passes.regional_inductor import regional_inductor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_fake_world import fake_world
from torch.testing._internal.common_flex_attention import dense_attention, document_ids
from torch.testing._internal.common_ranks import run_on_ranks
from torch.testing._internal.common_traced_graphs import calls, region
from torch.testing._internal.common_utils import run_tests, TestCase
from torch.utils.checkpoint import create_selective_checkpoint_contexts


aten = torch.ops.aten
c10d = torch.ops._c10d_functional
FORWARD = torch.ops.higher_order.flex_attention
BACKWARD = torch.ops.higher_order.flex_attention_backward

VOCABULARY, WIDTH, LATENT, HIDDEN = 50, 32, 16, 16
CONTENT_DIM, ROTARY_DIM, VALUE_DIM = 16, 16, 16
EXPERTS, CHOSEN = 4, 2
LENGTH = 160
# The same in every layout, so that all of them share the compiled attention.
LOCAL_BATCH, LOCAL_HEADS = 2, 2


def attend_with_flex(q, k, v, mask):
    with region():
        return flex_attention(q, k, v, block_mask=mask)


def attend_densely(q, k, v, mask):
    return dense_attention(q, k, v, mask.mask_mod).float()


class LatentAttention(nn.Module):
    def __init__(self, heads):
        super().__init__()
        self.heads, self.attend = heads, attend_with_flex
        self.query = nn.Linear(WIDTH, heads * (CONTENT_DIM + ROTARY_DIM), bias=False)
        self.compress = nn.Linear(WIDTH, LATENT + ROTARY_DIM, bias=False)
        self.latent_norm = nn.RMSNorm(LATENT)
        self.expand = nn.Linear(LATENT, heads * (CONTENT_DIM + VALUE_DIM), bias=False)
        self.out = nn.Linear(heads * VALUE_DIM, WIDTH, bias=False)
        angles = torch.arange(LENGTH)[:, None] * torch.logspace(0, -2, ROTARY_DIM // 2)
        self.register_buffer("cos", angles.cos()[:, None])
        self.register_buffer("sin", angles.sin()[:, None])

    def _rotate(self, x):
        a, b = x.chunk(2, -1)
        return torch.cat([a * self.cos - b * self.sin, a * self.sin + b * self.cos], -1)

    def forward(self, x, mask):
        by_head = lambda t: t.unflatten(-1, (self.heads, -1))
        q, q_rotary = by_head(self.query(x)).split([CONTENT_DIM, ROTARY_DIM], -1)
        latent, k_rotary = self.compress(x).split([LATENT, ROTARY_DIM], -1)
        kv = by_head(self.expand(self.latent_norm(latent)))
        k, v = kv.split([CONTENT_DIM, VALUE_DIM], -1)
        q = torch.cat([q, self._rotate(q_rotary)], -1)
        k = torch.cat([k, self._rotate(k_rotary[:, :, None]) + torch.zeros_like(k)], -1)
        out = self.attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask)
        return self.out(out.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = (nn.Linear(WIDTH, HIDDEN, bias=False) for _ in range(2))
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


def count(indices, size):
    return (indices[:, None] == torch.arange(size, device=indices.device)).sum(0)


def in_order_of(keys, function, *tensors):
    """Applies ``function`` to rows sorted by ``keys``, and undoes the sorting."""
    order = keys.argsort(stable=True)
    return function(*(x[order] for x in tensors))[order.argsort()]


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up = nn.Parameter(torch.randn(EXPERTS, 2 * HIDDEN, WIDTH) / 6)
        self.down = nn.Parameter(torch.randn(EXPERTS, WIDTH, HIDDEN) / 4)
        self.mesh = None

    def _compute(self, x, experts):
        gate_up, down = self.gate_up, self.down
        if self.mesh is not None:
            gate_up, down = gate_up.to_local(), down.to_local()
        offsets = count(experts, down.size(0)).cumsum(0).int()
        gate, up = torch._grouped_mm(x, gate_up.mT, offsets).chunk(2, -1)
        return torch._grouped_mm(F.silu(gate) * up, down.mT, offsets)

    def _compute_on_their_ranks(self, x, experts):
        per_rank = EXPERTS // self.mesh.size()
        exchange = partial(funcol.all_to_all_single_autograd, group=self.mesh)
        sent = count(experts // per_rank, self.mesh.size())
        received = exchange(sent, None, None).tolist()
        sent = sent.tolist()
        x, experts = (exchange(t, received, sent) for t in (x, experts % per_rank))
        return exchange(in_order_of(experts, self._compute, x, experts), sent, received)

    def forward(self, x, experts):
        compute = self._compute if self.mesh is None else self._compute_on_their_ranks
        return in_order_of(experts, compute, x, experts)


class Layer(nn.Module):
    def __init__(self, heads, has_experts):
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(WIDTH) for _ in range(2))
        self.attention, self.shared = LatentAttention(heads), FeedForward()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False) if has_experts else None
        self.experts = Experts() if has_experts else None

    def forward(self, x, mask):
        x = x + self.attention(self.norms[0](x), mask)
        normed = self.norms[1](x)
        x = x + self.shared(normed)
        if self.experts is None:
            return x
        weights, experts = self.router(normed).sigmoid().topk(CHOSEN)
        tokens = normed[:, :, None].expand(-1, -1, CHOSEN, -1)
        routed = self.experts(tokens.flatten(0, 2), experts.flatten())
        return x + (routed.view_as(tokens) * weights[..., None]).sum(2)


class Model(nn.Module):
    def __init__(self, heads):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Layer(heads, i > 0) for i in range(3))
        self.norm, self.head = (
            nn.RMSNorm(WIDTH),
            nn.Linear(WIDTH, VOCABULARY, bias=False),
        )

    def forward(self, tokens, mask):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, mask)
        return self.head(self.norm(x))


def step(model, tokens, mask):
    logits = model(tokens, mask)
    loss = F.cross_entropy(logits.flatten(0, 1), tokens.roll(-1, 1).flatten())
    return loss, torch.autograd.grad(loss, list(model.parameters()))


def document_mask(documents):
    def mask_mod(b, h, q, kv):
        return (q >= kv) & (documents[b, q] == documents[b, kv])

    return create_block_mask(
        mask_mod, len(documents), None, LENGTH, LENGTH, documents.device
    )


def make_batch(size, device):
    cuts = torch.randint(1, LENGTH, [size]).tolist()
    tokens = torch.randint(VOCABULARY, (size, LENGTH)).to(device)
    return tokens, document_ids(device, *cuts, length=LENGTH)


def apply_tensor_parallelism(model, mesh):
    plan = {
        "attention": PrepareModuleInput(
            input_layouts=(Replicate(), None), desired_input_layouts=(Replicate(), None)
        ),
        "attention.query": ColwiseParallel(use_local_output=False),
        "attention.expand": ColwiseParallel(use_local_output=False),
        "attention.out": RowwiseParallel(),
        "shared.gate": ColwiseParallel(),
        "shared.up": ColwiseParallel(),
        "shared.down": RowwiseParallel(),
    }
    for layer in model.layers:
        parallelize_module(layer, mesh, plan, src_data_rank=None)
        distribute_module(layer.attention, mesh)  # Replicates the rest.


def apply_expert_parallelism(model, mesh):
    for layer in model.layers[1:]:
        experts = layer.experts
        experts.mesh = mesh["ep"]
        for name, param in list(experts.named_parameters()):
            shards = distribute_tensor(param, experts.mesh, [Shard(0)])
            experts.register_parameter(name, nn.Parameter(shards))
        data_parallel(experts, mesh["dp"], gradient_divide_factor=mesh.size())


def apply_checkpointing(model):
    """Recomputes all of the first layer, some of the second, and none of the third."""
    saved = [FORWARD, aten._grouped_mm.default]
    contexts = partial(create_selective_checkpoint_contexts, saved)
    model.layers[0] = checkpoint_wrapper(model.layers[0])
    model.layers[1] = checkpoint_wrapper(model.layers[1], context_fn=contexts)


def bucket_plan(model):
    plan = ["embedding", ["norm", "head"]]
    for i, layer in enumerate(model.layers):
        names = lambda *names, i=i: [f"layers.{i}.{name}" for name in names]
        is_dense = layer.experts is None
        plan.append(
            [names("norms", "attention", "shared"), [] if is_dense else names("router")]
        )
        plan.append([] if is_dense else names("experts"))
    return plan


def trace_with_all_passes(model, tokens, mask):
    traced = trace_step(step, model, tokens, mask)
    gm = traced.graph_module
    reshard_after_forward(gm)
    manual_overlap_bucketing(gm, bucket_plan(model))

    def by_direction(nodes):
        backward = sum(node.meta.get("autograd_backward", False) for node in nodes)
        return len(nodes) - backward, backward

    def of_parameters(*ops):
        nodes = calls(gm, *ops)
        return [node for node in nodes if "module_fqn" in node.meta.get("custom", {})]

    check = TestCase().assertEqual
    # There are seven buckets. The embedding's backward does not read its weight.
    gathers = of_parameters(
        c10d.all_gather_into_tensor, c10d.all_gather_into_tensor_out
    )
    check(by_direction(gathers), (7, 6))
    check(by_direction(of_parameters(c10d.reduce_scatter_tensor)), (0, 7))
    check(by_direction(calls(gm, aten._grouped_mm)), (4, 8))
    check(by_direction(calls(gm, FORWARD)), (3, 1))
    check(by_direction(calls(gm, BACKWARD)), (0, 3))
    check(calls(gm, aten.empty_strided), [])  # Of DTensor's shape propagation.
    return traced


def compile_attention(traced):
    gm = regional_inductor(traced.graph_module)
    compiled = [
        node.target for node in gm.graph.nodes if hasattr(node.target, "__wrapped__")
    ]
    TestCase().assertEqual(calls(gm, FORWARD, BACKWARD), [])
    TestCase().assertEqual((len(compiled), len(set(compiled))), (7, 2))


def check_training(device, heads, dp_mesh, parallelize):
    reference = Model(heads).to(device)
    model = copy.deepcopy(reference)
    for layer in reference.layers:
        layer.attention.attend = attend_densely
    parallelize(model)
    apply_checkpointing(model)
    data_parallel(model, dp_mesh)

    traced = None
    for _ in range(3):
        batch = make_batch(LOCAL_BATCH * dp_mesh.size(), device)
        tokens, documents = (
            x.chunk(dp_mesh.size())[dp_mesh.get_local_rank()].clone() for x in batch
        )
        mask = document_mask(documents)
        if traced is None:
            traced = trace_with_all_passes(model, tokens, mask)
            for is_turn in (dist.get_rank() == 0, dist.get_rank() > 0):
                if is_turn:  # The other ranks find the first one's code in the cache.
                    compile_attention(traced)
                dist.barrier()

        loss, gradients = traced(model, tokens, mask)
        expected_loss, expected = step(reference, batch[0], document_mask(batch[1]))
        dist.all_reduce(loss, group=dp_mesh.get_group())
        torch.testing.assert_close(
            loss / dp_mesh.size(), expected_loss, rtol=1e-5, atol=0
        )
        names = [name for name, _ in reference.named_parameters()]
        for name, actual, wanted in zip(names, gradients, expected, strict=True):
            error = (actual.full_tensor() - wanted).abs().max() / wanted.abs().max()
            TestCase().assertLess(error.item(), 1e-4, name)
        with torch.no_grad():
            for module, updates in ((model, gradients), (reference, expected)):
                for param, update in zip(module.parameters(), updates):
                    param -= update


def check_both_layouts(device):
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("dp", "tp"))
    parallelize = partial(apply_tensor_parallelism, mesh=mesh["tp"])
    check_training(device, 2 * LOCAL_HEADS, mesh["dp"], parallelize)

    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("dp", "ep"))
    parallelize = partial(apply_expert_parallelism, mesh=mesh)
    check_training(device, LOCAL_HEADS, init_device_mesh(device, (4,)), parallelize)


class TestTracedDeepSeek(TestCase):
    def test_eight_fake_ranks_run_with_all_attention_compiled(self, device):
        device = torch.device(device).type
        with fake_world(8):
            mesh = init_device_mesh(device, (4, 2), mesh_dim_names=("dp", "tp"))
            model = Model(2 * LOCAL_HEADS).to(device)
            apply_tensor_parallelism(model, mesh["tp"])
            apply_checkpointing(model)
            data_parallel(model, mesh["dp"])
            tokens, documents = make_batch(LOCAL_BATCH, device)
            traced = trace_with_all_passes(model, tokens, document_mask(documents))
            compile_attention(traced)
            loss, gradients = traced(model, tokens, document_mask(documents))
            self.assertEqual(
                [(g.placements, g.to_local().shape) for g in gradients],
                [(p.placements, p.to_local().shape) for p in model.parameters()],
            )
            self.assertTrue(loss.isfinite())

    def test_four_ranks_match_the_unsharded_model(self, device):
        run_on_ranks(4, device, check_both_layouts)


instantiate_device_type_tests(TestTracedDeepSeek, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
