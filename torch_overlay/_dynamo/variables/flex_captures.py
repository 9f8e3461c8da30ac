"""Dynamo's side of torch.nn.attention._captures, whose walk over closures it cannot trace."""

import operator
from collections.abc import Sequence
from typing import Any, TYPE_CHECKING

import torch
import torch.utils._pytree as pytree
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.constant import ConstantVariable
from torch._dynamo.variables.functions import (
    ClosureConversionError,
    UserFunctionVariable,
)
from torch._dynamo.variables.lists import TupleVariable
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import is_traceable_wrapper_subclass


if TYPE_CHECKING:
    from torch._dynamo.symbolic_convert import InstructionTranslator


def _literal(value: Any) -> VariableTracker:
    if isinstance(value, tuple):
        return TupleVariable([_literal(item) for item in value])
    return ConstantVariable.create(value)


def _example(proxy: torch.fx.Proxy) -> Any:
    return proxy.node.meta["example_value"]


class _CapturesAsPlainTensors(TorchFunctionMode):
    """Lets a function be traced with captures that are yet to be moved or unwrapped."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def plain(x: torch.Tensor) -> torch.Tensor:
            if x.device == self.device and not is_traceable_wrapper_subclass(x):
                return x
            return torch.empty(x.shape, dtype=x.dtype, device=self.device)

        # Dynamo's own calls, such as those that make fake tensors, are not the function's.
        if torch._dynamo.utils.get_current_node() is not None:
            args, kwargs = pytree.tree_map_only(torch.Tensor, plain, (args, kwargs))
        return func(*args, **(kwargs or {}))


class TemplateProgramVariable(UserFunctionVariable):
    """``_template_program(template, leaves)``"""

    def call_function(
        self, tx: "InstructionTranslator", args: Sequence[Any], kwargs: dict[str, Any]
    ) -> VariableTracker:
        template, leaves = (arg.realize() for arg in args)
        if template.source is not None:
            install_guard(template.source.make_guard(GuardBuilder.ID_MATCH))
        examples = [
            leaf.as_python_constant()
            if leaf.is_python_constant()
            else _example(leaf.as_proxy())
            for leaf in leaves.items
        ]
        return _literal(template.value.program(examples))


class LiftCapturesVariable(UserFunctionVariable):
    """``_lift_captures(mod, like, score_dtype)``: traces ``mod`` as flex_attention would."""

    def call_function(
        self, tx: "InstructionTranslator", args: Sequence[Any], kwargs: dict[str, Any]
    ) -> VariableTracker:
        from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
        from torch._dynamo.variables.builder import wrap_fx_proxy
        from torch._dynamo.variables.higher_order_ops import (
            discard_graph_changes,
            speculate_subgraph,
        )
        from torch.nn.attention._mod_tracer import (
            spec_of,
            trace_mod,
            UntraceableModError,
        )
        from torch.nn.attention.flex_attention import _sliced_mask_mod_error

        mod, like, score_dtype = (arg.realize() for arg in args)
        score_dtype = score_dtype.as_python_constant()
        if mod.is_constant_none() or getattr(mod, "fn", None) is _sliced_mask_mod_error:
            return _literal(("the mask has no mask_mod", ()))

        dtypes = [torch.int32] * 4
        if score_dtype is not None:
            dtypes.insert(0, score_dtype)
        with discard_graph_changes(tx):
            scalars = [
                like.call_method(
                    tx, "new_empty", [_literal(())], {"dtype": _literal(dtype)}
                )
                for dtype in dtypes
            ]
        with (
            TransformGetItemToIndex(),
            torch._dynamo.config.patch(skip_guards_on_constant_func_defaults=False),
            _CapturesAsPlainTensors(_example(like.as_proxy()).device),
        ):
            _, graph, lifted = speculate_subgraph(
                tx,
                mod,
                scalars,
                {},
                description="finding the tensors that a mask_mod or score_mod captures",
                source_target=torch.ops.higher_order.flex_attention,
                set_subgraph_inputs="flatten_manual",
            )

        inputs = sorted(
            lifted, key=lambda proxy: not isinstance(_example(proxy), torch.Tensor)
        )
        order = [[proxy.node for proxy in inputs].index(proxy.node) for proxy in lifted]
        subgraph = torch.fx.GraphModule(tx.output.nn_modules, graph)

        def call(*values: Any) -> torch.Tensor:
            arguments, captures = values[: len(dtypes)], values[len(dtypes) :]
            return subgraph.forward(*arguments, *[captures[i] for i in order])

        program: Any
        try:
            program = trace_mod(
                call, [spec_of(_example(p)) for p in inputs], score_dtype
            )
        except UntraceableModError as error:
            program = str(error)

        def variable(proxy: torch.fx.Proxy) -> VariableTracker:
            # A node can be wrapped only once, so pass it through one that does nothing.
            same = tx.output.create_proxy(
                "call_function", operator.getitem, ((proxy,), 0), {}
            )
            return wrap_fx_proxy(tx, same)

        return TupleVariable(
            [_literal(program), TupleVariable(list(map(variable, inputs)))]
        )


def returned_mask_context(variable: VariableTracker) -> Any:
    """The context of a mask that an exported function returns, or None for any other value.

    The graph outlives the function's closure, so the context holds its program.
    """
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch.nn.attention._block_mask_pytree import _Context
    from torch.nn.attention._captures import _CompiledTemplate, template_of_program
    from torch.nn.attention._traced_mod import without_last_inputs
    from torch.nn.attention.flex_attention import _MaskModWrapper

    if not isinstance(variable.value, (_Context, _MaskModWrapper)):
        return None
    tx = InstructionTranslator.current_tx()

    def attribute(owner: VariableTracker, name: str) -> Any:
        changes = tx.output.side_effects
        is_set = changes.has_pending_mutation_of_attr(owner, name)
        return changes.load_attr(owner, name) if is_set else None

    if isinstance(variable.value, _MaskModWrapper):
        spec = attribute(variable, "callable_spec")
        if not isinstance(getattr(spec, "value", None), _Context):
            return None
        context = returned_mask_context(spec)
        return context and _MaskModWrapper(context.template.mod, context)
    template = attribute(variable, "template")
    if not tx.export or not isinstance(
        getattr(template, "value", None), _CompiledTemplate
    ):
        return None

    program, inputs = (attribute(template, name) for name in ("_program", "_inputs"))
    program = program.as_python_constant()
    count = sum(item.is_tensor() for item in inputs.items)
    if not isinstance(program, str):
        program = without_last_inputs(program, count, len(inputs.items) - count)
    if not isinstance(program, tuple):
        raise ClosureConversionError(program or "mask_mod reads a dynamic size")
    names = ("cls", "tables", "settings")
    fields = [attribute(variable, name).as_python_constant() for name in names]
    return _Context(*fields, template_of_program(program, count))
