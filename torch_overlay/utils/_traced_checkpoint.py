"""What ``checkpoint`` needs when ``make_fx`` records its recomputation into the graph."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.fx.traceback as fx_traceback
import torch.utils._pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode


_KEYS = torch._C._TorchDispatchModeKey
_MASK_DTYPES = (torch.bool, torch.uint8)


def is_recomputation_traced() -> bool:
    """True under plain ``make_fx``, where no partitioner follows to act on tags."""
    if torch._C._get_dispatch_mode(_KEYS.PROXY) is None:
        return False
    if torch._C._get_dispatch_mode(_KEYS.FUNCTIONAL) or torch.compiler.is_exporting():
        return False
    # AOTAutograd defers saved-tensor hooks, and with them the recomputation.
    # The flag has no getter.
    hooks_are_deferred = torch._C._autograd._saved_tensors_hooks_set_tracing(False)
    torch._C._autograd._saved_tensors_hooks_set_tracing(hooks_are_deferred)
    return not hooks_are_deferred


def _is_unrepeatable(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None
) -> bool:
    """Whether a second call would give the graph other random numbers or new symbols."""
    tags = getattr(func, "tags", ())
    if func is torch.ops.aten.index.Tensor:
        return any(x is not None and x.dtype in _MASK_DTYPES for x in args[1])
    if func is torch.ops.aten._local_scalar_dense.default:
        from torch._subclasses.fake_tensor import is_fake

        # Dynamo passes a float that varies as a constant tensor, and may do so in one run only.
        return is_fake(args[0]) and getattr(args[0], "constant", None) is None
    if torch.Tag.nondeterministic_seeded not in tags:
        return torch.Tag.dynamic_output_shape in tags
    # Fused attention is tagged as random even without dropout.
    for i, argument in enumerate(func._schema.arguments):
        if argument.name == "dropout_p":
            default = (kwargs or {}).get(argument.name, argument.default_value)
            return (args[i] if i < len(args) else default) != 0
    return True


def is_replayed(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None
) -> bool:
    """Whether selective checkpointing must leave this call to the modes below."""
    return _is_unrepeatable(func, args, kwargs) and is_recomputation_traced()


def _written(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    return [
        args[i] if i < len(args) else kwargs[argument.name]
        for i, argument in enumerate(func._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def _returns_its_input(func: Any) -> bool:
    returns = func._schema.returns
    return bool(returns) and returns[0].alias_info is not None


def _clone(tensors: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, torch.clone, tensors)


class _ResultsMode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __init__(self, results: list[tuple[Any, Any, Any]]) -> None:
        super().__init__()
        self.results = results
        self._tracer = torch._C._get_dispatch_mode(_KEYS.PROXY)

    def applies_to(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> bool:
        # A subgraph, such as a score_mod, is traced apart and cannot share values.
        tracer = torch._C._get_dispatch_mode(_KEYS.PROXY)
        return tracer is self._tracer and _is_unrepeatable(func, args, kwargs)


class _RecordResults(_ResultsMode):
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        out = func(*args, **kwargs)
        if self.applies_to(func, args, kwargs):
            written = _written(func, args, kwargs)
            fresh = None if _returns_its_input(func) else out
            # Copies, since the region may go on to write to them.
            self.results.append((func, _clone(fresh), _clone(written)))
        return out


class _ReplayResults(_ResultsMode):
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not self.applies_to(func, args, kwargs):
            return func(*args, **kwargs)
        if not self.results or self.results[0][0] is not func:
            raise RuntimeError(
                f"The recomputation of a checkpointed function calls {func} where its "
                "forward did not. The function must run the same operators both times."
            )
        _, out, written = self.results.pop(0)
        targets = _written(func, args, kwargs)
        for target, value in zip(*map(pytree.tree_leaves, (targets, written))):
            target.copy_(value)
        return targets[0] if _returns_its_input(func) else _clone(out)


class TracedCheckpoint:
    """Carries what cannot be recomputed, and annotations, over from the forward.

    A graph does not record that the generator's state was restored, so it would draw
    new random numbers. And a size that depends on data would get a new symbol, which
    nothing shows to be equal to the forward's.
    """

    def __init__(self, is_partitioned: bool = False) -> None:
        self._is_traced = not is_partitioned and is_recomputation_traced()
        self._results: list[tuple[Any, Any, Any]] = []
        self._annotations = dict(fx_traceback.get_current_meta().get("custom") or {})

    def forward(self) -> contextlib.AbstractContextManager[Any]:
        if not self._is_traced:
            return contextlib.nullcontext()
        return _RecordResults(self._results)

    @contextlib.contextmanager
    def recomputation(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._is_traced:
                stack.enter_context(_ReplayResults(list(self._results)))
                if self._annotations:
                    active = fx_traceback.get_current_meta().get("custom") or {}
                    annotations = {**self._annotations, **active}
                    stack.enter_context(fx_traceback.annotate(annotations))
            yield
