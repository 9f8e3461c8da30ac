"""FlexAttention's operators under compiled ``torch.func`` transforms.

``grad`` and ``vmap`` keep the fused kernels. Both go through two ``autograd.Function``s, which
take an operator's arguments flattened.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import Tensor
from torch._C._functorch import TransformType
from torch._higher_order_ops import flex_attention_extras as extras
from torch._higher_order_ops.flex_attention_plain import autocast, plain_attention
from torch._higher_order_ops.utils import save_values_for_backward, saved_values


# Of the arguments after the query, the key and the value.
_SCORE_MOD, _MASK, _SCALE, _OPTIONS, _CAPTURES, _MASK_CAPTURES = range(6)


class _Call:
    """The structure of those arguments, and which of their leaves need a gradient."""

    def __init__(self, spec: pytree.TreeSpec, learned: Sequence[bool] = ()) -> None:
        self.spec, self.learned = spec, learned

    def arguments(self, leaves: Sequence[Any]) -> list[Any]:
        return list(pytree.tree_unflatten(leaves, self.spec))


def _merged(x: Tensor, dim: int | None, size: int, batch: int) -> Tensor:
    """The mapped dimension becomes the outer part of the batch."""
    x = x.unsqueeze(0) if dim is None else x.movedim(dim, 0)
    return x.expand(size, batch, *x.shape[2:]).flatten(0, 1)


def _merged_call(
    call: _Call, leaves: Sequence[Any], size: int, batch: int
) -> tuple[_Call, list[Any]]:
    score_mod, mask, scale, options, captures, mask_captures = call.arguments(leaves)
    *tables, mask_mod = mask
    tables = [
        _merged(x, None, size, batch) if isinstance(x, Tensor) and x.size(0) > 1 else x
        for x in tables
    ]
    codes = [options.get(name) for name in extras.NAMES[1:]]
    captures = tuple(
        _merged(x, None, size, batch) if i in codes else x
        for i, x in enumerate(captures)
    )
    arguments = (
        lambda score, b, *rest: score_mod(score, b % batch, *rest),
        (*tables, lambda b, *rest: mask_mod(b % batch, *rest)),
        *(scale, options, captures, mask_captures),
    )
    leaves, spec = pytree.tree_flatten(arguments)
    return _Call(spec, call.learned), list(leaves)


def _vmap(
    function: Callable[..., Any], count: int, size: int, dims: Sequence[Any], *args: Any
) -> tuple[Any, Any]:
    """After the call come ``count`` tensors with a batch, and then the leaves."""
    call, tensors, leaves = args[0], args[1 : 1 + count], args[1 + count :]
    if any(call.learned) or any(dim is not None for dim in dims[1 + count :]):
        # Each slice has its own captures or their own gradients, and so its own launch.
        slices = [
            function(*(x if d is None else x.select(d, i) for x, d in zip(args, dims)))
            for i in range(size)
        ]
        results = [torch.stack(parts) for parts in zip(*slices)]
    else:
        batches = [
            x.size(1 if dim == 0 else 0) for x, dim in zip(tensors[:2], dims[1:3])
        ]
        batch = int(batches[0])
        call, repeated = _merged_call(call, leaves, size, batch)
        merged = (_merged(x, dim, size, batch) for x, dim in zip(tensors, dims[1:]))
        results = [
            x.unflatten(0, (size, batch)) for x in function(call, *merged, *repeated)
        ]
        if count > 3 and batches[1] != batch:
            results[1:] = (x.sum(1, keepdim=True) for x in results[1:])
    return tuple(results), (0,) * len(results)


class _Backward(torch.autograd.Function):
    """Returns the gradients of the query, the key, the value and the learned leaves."""

    @staticmethod
    def forward(call: _Call, *args: Any) -> tuple[Tensor, ...]:
        from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
        from torch._higher_order_ops.flex_attention import (
            create_fw_bw_graph,
            flex_attention_backward,
        )

        query, leaves = args[0], args[7:]
        score_mod, *rest = call.arguments(leaves)
        learned = call.arguments(call.learned)[_CAPTURES]
        examples = tuple(
            x.detach().requires_grad_(is_learned) if isinstance(x, Tensor) else x
            for x, is_learned in zip(rest[_CAPTURES - 1], learned)
        )
        with torch.enable_grad(), TransformGetItemToIndex():
            score = query.new_zeros((), requires_grad=True)
            indices = [query.new_zeros((), dtype=torch.int) for _ in range(4)]
            graphs = create_fw_bw_graph(score_mod, (score, *indices), examples)
        *gradients, captured = flex_attention_backward(*args[:7], *graphs, *rest)
        return *gradients, *(
            torch.zeros_like(x) if gradient is None else gradient
            for x, gradient, is_learned in zip(examples, captured, learned)
            if is_learned
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise NotImplementedError(
            "Compiled flex_attention has no second derivative. Call it without torch.compile."
        )

    @staticmethod
    def vmap(info: Any, in_dims: Any, *args: Any) -> Any:
        return _vmap(_Backward.apply, 7, info.batch_size, in_dims, *args)


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(call: _Call, *args: Any) -> tuple[Tensor, ...]:
        from torch._higher_order_ops.flex_attention import flex_attention

        arguments = call.arguments(args[3:])
        arguments[_OPTIONS] = arguments[_OPTIONS] | {"OUTPUT_LOGSUMEXP": True}
        return flex_attention(*args[:3], *arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.call = inputs[0]
        ctx.mark_non_differentiable(output[2])
        # Only tensors and sizes can be saved.
        is_value = [isinstance(x, (Tensor, torch.SymInt)) for x in inputs[4:]]
        ctx.constants = {i: x for i, x in enumerate(inputs[4:]) if not is_value[i]}
        values = [x if is_value[i] else None for i, x in enumerate(inputs[4:])]
        save_values_for_backward(ctx, (*inputs[1:4], *output[:2], *values))

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor, _: Tensor) -> Any:
        saved = saved_values(ctx)
        arguments = ctx.call.arguments(
            [ctx.constants.get(i, x) for i, x in enumerate(saved[5:])]
        )
        if arguments[_MASK][7] is None:
            raise NotImplementedError(
                "Under torch.func, the backward needs a mask made with compute_q_blocks=True."
            )
        learned = ctx.needs_input_grad[4:]
        gradients = iter(
            _Backward.apply(
                _Call(ctx.call.spec, learned),
                *(*saved[:5], grad_out, grad_lse),
                *pytree.tree_leaves(arguments),
            )
        )
        return None, *(next(gradients) if x else None for x in (True,) * 3 + learned)

    @staticmethod
    def vmap(info: Any, in_dims: Any, *args: Any) -> Any:
        return _vmap(_Forward.apply, 3, info.batch_size, in_dims, *args)


def _transformed(interpreter: Any, *args: Any) -> tuple[Tensor, ...]:
    leaves, spec = pytree.tree_flatten(args[3:])
    return _Forward.apply(_Call(spec), *map(autocast, args[:3]), *leaves)


def register_transforms(operator: Any) -> None:
    operator.py_impl(TransformType.Grad)(_transformed)
    operator.py_impl(TransformType.Vmap)(_transformed)
    operator.py_impl(TransformType.Jvp)(lambda _, *args: plain_attention(*args))
