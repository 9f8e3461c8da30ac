"""Lets the stages of a traced pipeline take a BlockMask, which export has cut into its leaves."""

import inspect
import operator
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import fx, Tensor
from torch.distributed.pipelining._block_mask_chunks import is_mask, take_rows
from torch.nn.attention.flex_attention import BlockMask


def as_microbatch(value: Any) -> Any:
    """Gives an example mask the form that a schedule's microbatches will have."""
    return take_rows(value, 0, None) if is_mask(value) else value


def _leaves_of(mask: BlockMask | None, name: str, traced_spec: str) -> list[Tensor]:
    if not is_mask(mask):
        raise TypeError(
            f"This stage reads the BlockMask {name}. Pass {name}= on every rank."
        )
    leaves, spec = pytree.tree_flatten(as_microbatch(mask))
    if spec != pytree.treespec_loads(traced_spec):
        raise ValueError(
            f"{name} has another mask_mod or block size than the mask that the pipeline was "
            "traced with. Only the tensors that it captures may change; trace it again."
        )
    return leaves


def _add_keyword(graph: fx.Graph, name: str) -> fx.Node:
    first_operation = next(node for node in graph.nodes if node.op != "placeholder")
    with graph.inserting_before(first_operation):
        return graph.placeholder(name, default_value=None)


def _replace_leaves(
    split: fx.GraphModule, name: str, leaves: list[fx.Node], spec: pytree.TreeSpec
) -> None:
    with split.graph.inserting_before(leaves[0]):
        mask = split.graph.placeholder(name)
    for call in [node for node in split.graph.nodes if node.op == "call_module"]:
        stage = split.get_submodule(call.target)
        parameters = stage.graph.find_nodes(op="placeholder")
        replaced = [(p, arg) for p, arg in zip(parameters, call.args) if arg in leaves]
        keyword = _add_keyword(stage.graph, name)
        if replaced:
            with stage.graph.inserting_before(keyword.next):
                arguments = (keyword, name, pytree.treespec_dumps(spec))
                values = stage.graph.call_function(_leaves_of, arguments)
                for parameter, leaf in replaced:
                    value = stage.graph.call_function(
                        operator.getitem, (values, leaves.index(leaf))
                    )
                    value.meta.update(parameter.meta)
                    parameter.replace_all_uses_with(value)
            for parameter, _ in replaced:
                stage.graph.erase_node(parameter)
        stage.recompile()
        call.args = tuple(arg for arg in call.args if arg not in leaves)
        call.kwargs = {**call.kwargs, name: mask}
    for leaf in leaves:
        split.graph.erase_node(leaf)


def take_masks_whole(
    split: fx.GraphModule,
    model: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> bool:
    """Makes each mask among the model's arguments a keyword of every stage, if there are any."""
    placeholders = iter(split.graph.find_nodes(op="placeholder"))
    names = [*list(inspect.signature(model.forward).parameters)[: len(args)], *kwargs]
    values = [*args, *kwargs.values()]
    if not any(map(is_mask, values)):
        return False
    for name, value in zip(names, values, strict=True):
        leaves, spec = pytree.tree_flatten(value)
        nodes = [next(placeholders) for _ in leaves]
        if is_mask(value):
            _replace_leaves(split, name, nodes, spec)
    return True
