"""Decides whether a program from a file is harmless to replay. See _traced_mod.py for its format.

Any fault is a ValueError, raised in time that the limits bound. No message prints a part of
the program that has not been checked: a small file can hold a tuple of any size.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.attention._traced_mod import (
    apply,
    arguments_of,
    aten_operator,
    CONSTANT,
    decode,
    Program,
    SCALAR_OPERATIONS,
    SIZE,
)


MAX_STEPS = 1024
MAX_INPUTS = 256
MAX_ARGUMENTS = 2**17  # in all steps, with each entry of a list
MAX_DIMS = 8
# Elements in all results: of those that differ for each pair of tokens, and of the others.
MAX_PER_PAIR = 2048
MAX_SHARED, MAX_SHARED_PER_STORED = 2**16, 16

_ELEMENTWISE = """
    abs acos acosh add addcdiv addcmul angle asin asinh atan atan2 atanh bitwise_and
    bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor ceil clamp
    clamp_max clamp_min copysign cos cosh deg2rad div elu eq erf erfc erfinv exp exp2 expm1
    fill floor floor_divide fmax fmin fmod frac gcd ge gelu gt hardtanh heaviside hypot isinf
    isnan isneginf isposinf lcm le leaky_relu lerp lgamma log log10 log1p log2 logaddexp
    logical_and logical_not logical_or logical_xor logit lt masked_fill maximum minimum mul
    nan_to_num ne neg pow rad2deg reciprocal relu remainder round rsqrt rsub sgn sigmoid sign
    signbit silu sin sinc sinh softplus sqrt sub tan tanh trunc where xlogy
    __lshift__ __rshift__
""".split()
_REDUCTIONS = """
    _log_softmax _softmax addmm all amax amin any argmax argmin bmm bucketize count_nonzero
    cummax cummin cumprod cumsum dot isin linalg_vector_norm logsumexp max mean min mm mv prod
    searchsorted sort sum topk dist kthvalue median norm std var
""".split()
_FACTORIES = """
    arange full full_like new_full new_ones new_zeros ones ones_like scalar_tensor zeros
    zeros_like eye linspace
""".split()
_COPIES = """
    _to_copy cat clone constant_pad_nd embedding flip gather index index_select repeat roll
    scatter stack take tril triu
""".split()
_VIEWS = """
    _unsafe_view alias detach diagonal expand permute select slice squeeze t transpose
    unsqueeze view
""".split()
_SPLITS = ["split", "split_with_sizes", "unbind"]
_ITEM = "_local_scalar_dense"
_OPERATORS = frozenset(
    [*_ELEMENTWISE, *_REDUCTIONS, *_FACTORIES, *_COPIES, *_VIEWS, *_SPLITS, _ITEM]
)
# As in `keep &= i >= j`. They are pure where they overwrite a step's own result.
_IN_PLACE = {f"{name}_": name for name in _ELEMENTWISE}
_IN_PLACE.update(__ilshift__="__lshift__", __irshift__="__rshift__")

_STRINGS = frozenset("floor trunc left right none tanh".split())
_TORCH_NAMES = frozenset(
    "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 strided "
    "contiguous_format preserve_format".split()
)
_QUERY, _KEY = 2, 3  # the registers


def refuse(cause: str) -> NoReturn:
    raise ValueError(
        f"This saved BlockMask cannot be opened safely: {cause}. If you trust the file, "
        "torch.load opens it with weights_only=False."
    )


def _is_tuple(value: Any, length: int | None = None) -> bool:
    return type(value) is tuple and length in (None, len(value))


def _is_int64(value: Any) -> bool:
    return type(value) is int and -(2**63) <= value < 2**63


def _is_name(value: Any) -> bool:
    return type(value) is str and len(value) <= 64


def check_names(cls: Any, names: Iterable[Any]) -> None:
    """A stored attribute must not take the place of one of the class's, such as a method."""
    from torch.nn.attention.flex_attention import BlockMask

    for name in names:
        if not _is_name(name) or not name.isidentifier():
            refuse("one of its attributes has a malformed name")
        is_reserved = name.startswith("__") or name in ("mask_mod", "_stand_in_leaves")
        member = getattr(cls, name, None)  # a subclass may have a plain default
        is_code = callable(member) or hasattr(member, "__get__")
        if is_reserved or is_code or getattr(BlockMask, name, None) is not None:
            refuse(f"it sets the attribute {name}, which is BlockMask's own")


def _name_of(operation: str) -> str:
    name = operation.split(".")[1] if "." in operation else ""
    return _IN_PLACE.get(name, name)


def _is_in_place(operation: str) -> bool:
    return "." in operation and operation.split(".")[1] in _IN_PLACE


def _is_listed(operation: Any) -> bool:
    if not _is_name(operation):
        return False
    if operation in (CONSTANT, SIZE, *SCALAR_OPERATIONS):
        return True
    if not operation.startswith("aten.") or operation.count(".") != 2:
        return False
    if operation in map(str, torch.serialization.get_safe_globals()):
        return True
    _, name, overload = operation.split(".")
    if _name_of(operation) not in _OPERATORS:
        return False
    if overload not in getattr(torch.ops.aten, name).overloads():
        return False
    # The others write to an `out`, or are TorchScript's, for lists and strings.
    operator = aten_operator(operation)
    return operator._schema.is_mutable == _is_in_place(
        operation
    ) and torch._C._dispatch_has_kernel(operator.name())


def _is_scalar_argument(arg: Any, num_registers: int) -> bool:
    if not _is_tuple(arg, 2):
        return (
            arg is None
            or _is_int64(arg)
            or (_is_tuple(arg, 1) and _is_name(arg[0]) and arg[0] == "device")
        )
    tag, value = arg
    if not _is_name(tag):
        return False
    if tag in ("register", "bool"):
        return type(value) is int and 0 <= value < (
            2 if tag == "bool" else num_registers
        )
    if tag == "float" and _is_name(value):
        return value.lstrip("-") in ("inf", "nan") or _is_decimal(value)
    return _is_name(value) and value in {"str": _STRINGS, "torch": _TORCH_NAMES}.get(
        tag, ()
    )


def _is_decimal(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False


def _check_form(program: Any, num_inputs: int) -> int:
    """Returns the number of arguments."""
    if not _is_tuple(program, 3) or not _is_tuple(program[1]):
        refuse("its mask_mod is not a program")
    if type(program[0]) is not int or program[0] != 4:
        refuse("its mask_mod does not take four indices")
    if len(program[1]) > MAX_STEPS or num_inputs > MAX_INPUTS:
        refuse(f"its mask_mod has over {MAX_STEPS} steps or {MAX_INPUTS} tensors")
    count = 0
    for k, step in enumerate((*program[1], (CONSTANT, (program[2],), ()))):
        if not _is_tuple(step, 3) or not (_is_tuple(step[1]) and _is_tuple(step[2])):
            refuse(f"step {k} is not a tensor operation")
        operation, args, kwargs = step
        if not _is_listed(operation):
            name = repr(operation) if _is_name(operation) else f"step {k}"
            refuse(f"{name} is not a tensor operation that is listed as pure")
        if not all(_is_tuple(pair, 2) and _is_name(pair[0]) for pair in kwargs):
            refuse(f"step {k} is not a tensor operation: it has a malformed keyword")
        pending = [(arg, 0) for arg in (*args, *[arg for _, arg in kwargs])]
        count += len(pending)
        while pending and count <= MAX_ARGUMENTS:
            arg, depth = pending.pop()
            if _is_tuple(arg) and arg and _is_name(arg[0]) and arg[0] == "list":
                if depth >= MAX_DIMS:
                    refuse(f"step {k} nests lists over {MAX_DIMS} deep")
                count += len(arg) - 1
                pending += [(item, depth + 1) for item in arg[1:]]
            elif not _is_scalar_argument(arg, 4 + num_inputs + k):
                refuse(
                    f"step {k} is not a tensor operation: it has a malformed argument"
                )
        if count > MAX_ARGUMENTS:
            refuse(f"its mask_mod has over {MAX_ARGUMENTS} arguments")
    return count


def _elements(tensor: Tensor) -> int:
    """An empty tensor can have a long dimension, which a reduction then fills."""
    return math.prod(max(size, 1) for size in tensor.shape)


class _Value:
    """What is known of a register: an example on the meta device, or None."""

    def __init__(self, example: Any, axes: frozenset[int] = frozenset()) -> None:
        self.example = example
        self.axes = axes  # the positions on which it depends
        self.is_own = False  # no other register shares its memory
        self.is_item = (
            False  # a number from a tensor, for which the example only stands
        )


def _may_trap(step: Any, divisor: Any, result: Any) -> bool:
    """On the CPU, dividing the least integer by -1 kills the process."""
    if _name_of(step[0]) != "div" or ("str", "trunc") not in arguments_of(step):
        return False
    is_safe = type(divisor) is int and divisor != -1 and abs(divisor) < 2**31
    return not (is_safe or result.is_floating_point())


def _dry_run(step: Any, values: list[_Value]) -> _Value:
    operation, name = step[0], _name_of(step[0])
    read = [
        values[a[1]]
        for a in arguments_of(step)
        if _is_tuple(a, 2) and a[0] == "register"
    ]
    value = _Value(None, frozenset().union(*[x.axes for x in read]))
    value.is_own = name in (
        *_ELEMENTWISE,
        *_FACTORIES,
        *_REDUCTIONS,
        "index",
        "clone",
        "_to_copy",
    )
    value.is_item = name == _ITEM
    if _is_in_place(operation):
        first = step[1][0]
        if first[0] != "register" or not values[first[1]].is_own:
            raise ValueError("it overwrites an index or a captured tensor")
    if any(x.is_item for x in read) and name not in _ELEMENTWISE:
        raise ValueError("it takes a size from a tensor's values")
    if any(x.example is None for x in read):
        return value

    examples, meta = [x.example for x in values], torch.device("meta")
    args = [decode(arg, examples, meta) for arg in step[1]]
    kwargs = {key: decode(arg, examples, meta) for key, arg in step[2]}
    if kwargs.get("device", meta) != meta or kwargs.get("pin_memory"):
        raise ValueError("it chooses its own memory")
    if operation in SCALAR_OPERATIONS:
        numbers = args[1:] if operation == "getitem" else args
        if not all(isinstance(x, (int, float)) for x in numbers):
            raise ValueError("it takes only numbers")
    elif operation == CONSTANT or name in _FACTORIES:
        if operation == CONSTANT and read:
            raise ValueError("a constant takes no register")
        kwargs["device"] = meta
    elif not any(isinstance(x.example, Tensor) for x in read):
        raise ValueError("it reads no tensor")
    if name in _SPLITS and max(args[0].shape) > MAX_PER_PAIR:
        raise ValueError("it splits too long a tensor")
    value.example = 1 if name == _ITEM else apply(operation, args, kwargs)
    if type(value.example) is int and not _is_int64(value.example):
        raise ValueError("its result is too large")
    is_known = len(args) > 1 and not any(x.is_item for x in read)
    if _may_trap(step, args[1] if is_known else None, value.example):
        raise ValueError("it truncates a division by an integer that may be -1")
    return value


def check_program(program: Program, inputs: Sequence[Any], num_stored: int) -> None:
    """An input has a shape and a dtype, or is an integer, or None while it is not known.

    ``num_stored`` counts the elements that back the largest input. Results may grow with it.
    """
    num_stored += _check_form(program, len(inputs))
    values = [
        _Value(torch.empty((), dtype=torch.int64, device="meta"), frozenset([k]))
        for k in range(4)
    ]
    for x in inputs:
        if hasattr(x, "shape"):
            x = torch.empty(x.shape, dtype=x.dtype, device="meta")
        values.append(_Value(x))
    room = {True: MAX_PER_PAIR, False: MAX_SHARED + MAX_SHARED_PER_STORED * num_stored}
    limits = dict(room)
    for k, step in enumerate(program[1]):
        try:
            value = _dry_run(step, values)
        except Exception as error:
            cause = str(error).partition("\n")[0]
            refuse(
                f"step {k}, {step[0]}, is not a tensor operation that it can run: {cause:.200}"
            )
        values.append(value)
        is_per_pair = value.axes >= {_QUERY, _KEY}
        is_several = isinstance(value.example, (list, tuple))
        for result in value.example if is_several else [value.example]:
            if isinstance(result, Tensor):
                room[is_per_pair] -= _elements(result)
                if result.dim() > MAX_DIMS:
                    refuse(f"step {k}, {step[0]}, has over {MAX_DIMS} dimensions")
        if room[is_per_pair] < 0:
            refuse(
                f"by step {k}, {step[0]}, its mask_mod allocates over {limits[is_per_pair]} "
                f"elements{' for each pair of tokens' * is_per_pair}"
            )
    is_register = _is_tuple(program[2], 2) and program[2][0] == "register"
    result = values[program[2][1]].example if is_register else False
    if result is not None and not (isinstance(result, Tensor) and result.numel() == 1):
        refuse("its mask_mod does not return one value")


def check_format(version: Any, known: int) -> None:
    if type(version) is not int or not 0 < version < 2**31:
        refuse("it has no format number")
    if version != known:
        raise ValueError(
            f"This BlockMask was saved in format {version}, but this PyTorch reads format "
            f"{known}. Upgrade PyTorch."
        )
