"""One document mask, written in every way that a function can hold a tensor."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import (
    and_masks,
    BlockMask,
    create_block_mask,
    or_masks,
)


MaskMod = Callable[..., Tensor]


def _same_document(ids: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return ids[b, i] == ids[b, j]


def _user_code(source: str, **namespace: Any) -> Any:
    """Runs source as if it were a user's script, whose globals and classes are searched."""
    namespace.update(torch=torch)
    exec(source, namespace)
    return namespace


_CLASSES = types.SimpleNamespace(
    **_user_code(
        """
class Packing:
    def __init__(self, ids):
        self.ids, self.unrelated = ids, object()

    def allows(self, b, h, i, j):
        return self.ids[b, i] == self.ids[b, j]

    def __call__(self, b, h, i, j):
        return self.allows(b, h, i, j)

class Slotted:
    __slots__ = ("ids",)

    def __init__(self, ids):
        self.ids = ids

    @property
    def documents(self):
        return self.ids

class Model(torch.nn.Module):
    def __init__(self, ids):
        super().__init__()
        self.project = torch.nn.Linear(2, 2)
        self.register_buffer("ids", ids)

    def forward(self, x):
        return self.project(x)
""",
        __name__="__main__",
    )
)


def by_closure(ids: Tensor) -> MaskMod:
    return lambda b, h, i, j: ids[b, i] == ids[b, j]


def by_default_argument(ids: Tensor) -> MaskMod:
    return lambda b, h, i, j, ids=ids: ids[b, i] == ids[b, j]


def by_keyword_default(ids: Tensor) -> MaskMod:
    return lambda b, h, i, j, *, ids=ids: ids[b, i] == ids[b, j]


def by_partial(ids: Tensor) -> MaskMod:
    return functools.partial(_same_document, ids)


def by_bound_method(ids: Tensor) -> MaskMod:
    return _CLASSES.Packing(ids).allows


def by_callable_object(ids: Tensor) -> MaskMod:
    return _CLASSES.Packing(ids)


def by_containers(ids: Tensor) -> MaskMod:
    batch = {"packing": [_CLASSES.Slotted(ids)]}
    return lambda b, h, i, j: _same_document(batch["packing"][0].documents, b, h, i, j)


def by_module_buffer(ids: Tensor) -> MaskMod:
    model = _CLASSES.Model(ids)
    return lambda b, h, i, j: model.ids[b, i] == model.ids[b, j]


def by_nested_masks(ids: Tensor) -> MaskMod:
    def part(side: MaskMod, hold: Callable[[Tensor], MaskMod]) -> MaskMod:
        return and_masks(side, hold(ids))

    return or_masks(
        part(lambda b, h, i, j: i >= j, by_partial),
        part(lambda b, h, i, j: i < j, by_default_argument),
    )


def by_global(ids: Tensor) -> MaskMod:
    source = "mask_mod = lambda b, h, i, j: ids[b, i] == ids[b, j]"
    return _user_code(source, ids=ids)["mask_mod"]


WAYS_TO_CAPTURE = [
    by_closure,
    by_default_argument,
    by_keyword_default,
    by_partial,
    by_bound_method,
    by_callable_object,
    by_containers,
    by_module_buffer,
    by_nested_masks,
    by_global,
]


def document_mask(
    ids: Tensor, hold: Callable[[Tensor], MaskMod] = by_closure
) -> BlockMask:
    batch, length = ids.shape
    return create_block_mask(hold(ids), batch, None, length, length, ids.device)
