"""Records a mask_mod or score_mod as a program. See _traced_mod.py for the format."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.utils._pytree as pytree
from torch import fx, Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    ShapeEnv,
    StatelessSymbolicContext,
)
from torch.nn.attention._traced_mod import CONSTANT, Program, SCALAR_OPERATIONS
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes


class UntraceableModError(RuntimeError):
    pass


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


def _hint(size: Any) -> Any:
    """An example of a symbolic number, taken without adding a guard."""
    if not isinstance(size, torch.types.py_sym_types):
        return size
    return 2 if size.node.hint is None else size.node.hint


def spec_of(value: Any) -> Any:
    """Describes a tensor or a symbolic integer."""
    if isinstance(value, Tensor):
        return TensorSpec(tuple(map(_hint, value.shape)), value.dtype)
    return _hint(value)


class _RecordingMode(TorchFunctionMode):
    def __init__(self, is_differentiable: bool) -> None:
        super().__init__()
        self.is_differentiable = is_differentiable

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self.is_differentiable and not torch.is_grad_enabled():
            raise UntraceableModError("it uses no_grad or an autograd.Function")
        if func is Tensor.__getitem__:
            # As in FlexAttention itself, a scalar tensor is an index and not a Python int.
            indices = pytree.tree_leaves(args[1])
            if all(isinstance(index, (Tensor, int)) for index in indices):
                indices = [
                    i if isinstance(i, Tensor) else torch.full((), i) for i in indices
                ]
                return torch.ops.aten.index(args[0], indices)
        return func(*args, **(kwargs or {}))


class Substitution(TorchFunctionMode):
    """Lets a function read other tensors than it holds, with no need to copy it."""

    def __init__(self, old: Sequence[Any], new: Sequence[Any]) -> None:
        super().__init__()
        if not all(isinstance(leaf, Tensor) for leaf in old):
            raise UntraceableModError("a symbolic size in it cannot be replaced")
        self.tensors = dict(zip(map(id, old), new))

    def replace(self, value: Any) -> Any:
        return self.tensors.get(id(value), value)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = pytree.tree_map(self.replace, (args, kwargs or {}))
        return func(*args, **kwargs)


class _FindingMode(TorchFunctionMode):
    """Computes on the meta device, and notes the tensors that come from outside."""

    def __init__(self, arguments: list[Tensor]) -> None:
        super().__init__()
        self.made = {id(tensor): tensor for tensor in arguments}
        self.found: dict[int, Tensor] = {}

    def _meta(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self.made:
            self.found[id(tensor)] = tensor
        return torch.empty(spec_of(tensor).shape, dtype=tensor.dtype, device="meta")

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = pytree.tree_map_only(Tensor, self._meta, (args, kwargs or {}))
        result = func(*args, **kwargs)
        self.made.update({id(x): x for x in pytree.tree_leaves(result)})
        return result


def _encode(arg: Any, registers: dict[fx.Node, int]) -> Any:
    if arg is None or type(arg) is int:
        return arg
    if isinstance(arg, fx.Node):
        return ("register", registers[arg])
    if isinstance(arg, (list, tuple)):
        return ("list", *(_encode(item, registers) for item in arg))
    if isinstance(arg, bool):
        return ("bool", int(arg))
    if isinstance(arg, float):
        return ("float", repr(arg))
    if isinstance(arg, str):
        return ("str", arg)
    if isinstance(arg, torch.device):
        return ("device",)
    return ("torch", str(arg).removeprefix("torch."))


# Spelled out by some tracers and not by others.
_DEFAULT_KWARGS = (("layout", torch.strided), ("pin_memory", False))


def _to_program(gm: fx.GraphModule, num_arguments: int) -> Program:
    names = {function: name for name, function in SCALAR_OPERATIONS.items()}
    registers = {
        node: i for i, node in enumerate(gm.graph.find_nodes(op="placeholder"))
    }
    num_inputs = len(registers)
    steps: list[Any] = []
    for node in gm.graph.nodes:
        if node.target is torch.ops.aten.lift_fresh_copy.default:
            registers[node] = registers[node.args[0]]
            continue
        if node.op == "get_attr":
            constant = getattr(gm, node.target)
            operation, args = CONSTANT, [constant.tolist()]
            kwargs = {"dtype": constant.dtype, "device": constant.device}
        elif node.op == "call_function":
            operation = names.get(node.target, str(node.target))
            if node.target not in names and not operation.startswith("aten."):
                raise UntraceableModError(f"it calls {operation}")
            args, kwargs = node.args, node.kwargs
        else:
            continue
        registers[node] = num_inputs + len(steps)
        keywords = [
            pair for pair in sorted(kwargs.items()) if pair not in _DEFAULT_KWARGS
        ]
        steps.append(
            (
                operation,
                tuple(_encode(arg, registers) for arg in args),
                tuple((name, _encode(arg, registers)) for name, arg in keywords),
            )
        )
    result = _encode(gm.graph.output_node().args[0], registers)
    return num_arguments, tuple(steps), result


def _example(fake_mode: FakeTensorMode, spec: Any, name: str) -> Any:
    """Sizes are symbolic, so that the program reads them and serves other lengths too."""
    from torch._dynamo.source import ConstantSource

    source = ConstantSource(name)
    if isinstance(spec, TensorSpec):
        context = StatelessSymbolicContext([DimDynamic.DYNAMIC] * len(spec.shape))
        meta = torch.empty(spec.shape, dtype=spec.dtype, device="meta")
        fake = fake_mode.from_tensor(meta, source=source, symbolic_context=context)
        with fake_mode:
            return torch.empty(fake.shape, dtype=spec.dtype, device="cpu")
    if type(spec) is not int:
        raise UntraceableModError(f"it captures a symbolic {type(spec).__name__}")
    shape_env = fake_mode.shape_env
    symbol = shape_env.create_unspecified_symbol(spec, source, DimDynamic.DYNAMIC)
    return shape_env.create_symintnode(symbol, hint=spec, source=source)


@contextlib.contextmanager
def _apart_from_other_tracing() -> Iterator[None]:
    outer_modes = [
        torch._C._pop_torch_function_stack()
        for _ in range(torch._C._len_torch_function_stack())
    ]
    try:
        with (
            _disable_current_modes(),
            torch._guards.tracing(None),
            torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack(),
            torch._C._DisableAutocast(),
            torch.inference_mode(False),
        ):
            yield
    finally:
        for mode in reversed(outer_modes):
            torch._C._push_on_torch_function_stack(mode)


def _argument_dtypes(score_dtype: torch.dtype | None) -> list[torch.dtype]:
    return [score_dtype] * (score_dtype is not None) + [torch.int64] * 4


def tensors_read(
    mod: Callable[..., Tensor], score_dtype: torch.dtype | None
) -> list[Tensor]:
    """Calls the function to find its tensors. If it raises, those that it has read by then."""
    with _apart_from_other_tracing():
        dtypes = _argument_dtypes(score_dtype)
        arguments = [torch.empty((), dtype=dtype, device="meta") for dtype in dtypes]
        finder = _FindingMode(arguments)
        with contextlib.suppress(Exception), _RecordingMode(False), finder:
            mod(*arguments)
    return list(finder.found.values())


def trace_mod(
    function: Callable[..., Tensor],
    inputs: Sequence[Any],
    score_dtype: torch.dtype | None,
) -> Program:
    """Traces ``function([score,] b, h, q_idx, kv_idx, *inputs)``, for inputs as ``spec_of`` gives."""
    arguments = [TensorSpec((), dtype) for dtype in _argument_dtypes(score_dtype)]

    def record(*args: Any) -> Tensor:
        with torch.enable_grad(), _RecordingMode(score_dtype is not None):
            return function(*args)

    try:
        with _apart_from_other_tracing():
            fake_mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
            specs = enumerate([*arguments, *inputs])
            examples = [_example(fake_mode, spec, f"input_{i}") for i, spec in specs]
            with fake_mode:
                gm = make_fx(record)(*examples)
            gm.graph.eliminate_dead_code()
            return _to_program(gm, len(arguments))
    except UntraceableModError:
        raise
    except Exception as error:
        raise UntraceableModError(str(error).partition("\n")[0]) from error
