"""Templates that only hand their tensors and subgraphs to device code in a Python module."""

import ast
from typing import Any

from torch._inductor import config as inductor_config
from torch._inductor.codegen.triton import texpr
from torch._inductor.ir import TensorBox
from torch._inductor.select_algorithm import (
    SymbolicGridFn,
    TritonTemplate,
    TritonTemplateKernel,
)
from torch._inductor.virtualized import V


class ModuleTemplateKernel(TritonTemplateKernel):
    """Offers ``tensor`` and ``global_constants`` in place of ``load_input`` and ``store_output``."""

    grid_fn: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._register_extra_template_env_fns(
            self.config,
            self.output_is_used,
            self.pointer,
            self.tensor,
            self.global_constants,
        )

    def additional_call_args_and_types(self) -> Any:
        """A plain grid function is called at each launch, even for static sizes.

        Where a launch cannot call Python, the function's ``symbolic`` form stands in.
        """
        is_tuned_now = inductor_config.triton.autotune_at_compile_time
        if V.graph.cpp_wrapper or V.graph.fx_wrapper or is_tuned_now:
            self.grid_fn = getattr(self.grid_fn, "symbolic", self.grid_fn)
        if isinstance(self.grid_fn, SymbolicGridFn):
            return super().additional_call_args_and_types()
        return (), ()

    def config(self) -> str:
        """An expression for the ``config`` that was given to ``lower``."""
        return ast.literal_eval(self.meta["CONFIG"])

    def _node(self, name: str | None) -> Any:
        return self.output_node if name is None else self.named_input_nodes[name]

    def _show(self, *values: Any) -> str:
        return ", ".join(texpr(self.rename_indexing(value)) for value in values)

    def output_is_used(self) -> bool:
        """A kernel may be kept for the inputs that it mutates, and its output dropped."""
        return self.output_node.get_name() not in V.graph.removed_buffers

    def pointer(self, name: str | None) -> str:
        """The first element of an input, or for ``None`` of the output."""
        node = self._node(name)
        argument = self.args.output if name is None else self.args.input
        pointer, offset = argument(node.get_name()), node.get_layout().offset
        return f"{pointer} + {self._show(offset)}" if offset else pointer

    def tensor(self, name: str | None) -> str:
        """The pointer, sizes and strides."""
        node = self._node(name)
        size, stride = self._show(*node.get_size()), self._show(*node.get_stride())
        return f"{self.pointer(name)}, [{size}], [{stride}]"

    def global_constants(self) -> str:
        """Defines the template's options for all of its functions."""
        constants = {**self.meta, "INDEX_DTYPE": self.index_dtype}
        del constants["CONFIG"]
        return "\n".join(f"{k} = tl.constexpr({v})" for k, v in constants.items())


class ModuleTemplate(TritonTemplate):
    kernel_type = ModuleTemplateKernel

    def lower(
        self, *, max_registers: int | None = None, config: Any = None, **kwargs: Any
    ) -> TensorBox:
        """Adds the kernel to the graph. ``kwargs`` are those of ``generate``.

        The layouts of the inputs must be frozen. ``max_registers`` is a thread's share at
        launch, which the warps of a specialized kernel then trade among themselves.
        """
        kwargs["CONFIG"] = repr(repr(config))  # Each option must be a literal.
        options = {"maxnreg": max_registers} if max_registers else {}
        out = self.generate(num_stages=1, triton_meta=options, **kwargs).output_node()
        # The kernel stores its output itself, and leaves no place for an epilogue.
        out.data.data.allow_epilogue_fusion = False
        return out
