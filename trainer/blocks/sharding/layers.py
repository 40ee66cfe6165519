"""Chooses the layers that are all-gathered as units, and finds the weights that cannot be sharded."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from trainer.blocks._common.repeated_layers import repeated_layers
from trainer.blocks._common.wrapping import callable_layers, has_own_forward
from trainer.blocks.sharding import torch_internals
from trainer.chain import deferred
from trainer.chain.patterns import select_modules


def choose_layers(root: nn.Module, patterns: Sequence[str], key: str) -> dict[str, nn.Module]:
    """Returns the modules that each form a unit, by name. No two of them share a weight.

    Args:
        root: The LightningModule.
        patterns: The modules that the user has chosen. If empty, the model's repeated layers are used.
        key: The config key of ``patterns``, for messages.
    """
    chosen = set((select_modules(root, patterns, key) if patterns else repeated_layers(root)).values())
    modules = {name: module for name, module in root.named_modules() if name}
    # Another block's wrapper may run a module again, and must find the same weights in place throughout.
    chosen.update(m for m in modules.values() if has_own_forward(m) and not chosen.isdisjoint(m.modules()))
    layers = callable_layers({name: module for name, module in modules.items() if module in chosen})
    layers = {name: layer for name, layer in layers.items() if not isinstance(layer, torch.jit.ScriptModule)}
    layers = {name: layer for name, layer in layers.items() if holds_weights(layer)}
    # A layer with a weight that is tied to one outside it goes to the root unit.
    while True:
        users = Counter(param for layer in layers.values() for param in layer.parameters())
        users.update(
            {param for module in outside(root, layers.values()) for param in module.parameters(False)}
        )
        untied = {
            name: layer for name, layer in layers.items() if {users[p] for p in layer.parameters()} == {1}
        }
        if len(untied) == len(layers):
            return layers
        layers = untied


def holds_weights(module: nn.Module) -> bool:
    """Whether this rank has any of the module's weights. Those of another pipeline stage are meta tensors."""
    return any(not param.is_meta for param in module.parameters())


def outside(root: nn.Module, layers: Iterable[nn.Module]) -> list[nn.Module]:
    """Returns the modules that can be reached without passing through a layer."""
    found, seen = [root], {root, *layers}
    for module in found:
        for child in module.children():
            if child not in seen:
                seen.add(child)
                found.append(child)
    return found


def unsplittable(root: nn.Module) -> set[Tensor]:
    """Returns the weights that ``fully_shard`` cannot shard, or cannot replace unnoticed.

    A replaced weight would lose its hooks and its subclass, and a Python list would keep the old tensor.
    """
    found: set[Tensor] = set()
    for module in root.modules():
        for param in module.parameters(recurse=False):
            is_subclass = type(param) not in (nn.Parameter, DTensor) and not deferred.is_deferred(param)
            # Quantized weights are packed into bytes.
            has_usual_dtype = param.is_floating_point() or param.dtype == torch.uint8
            ordinary = not is_subclass and has_usual_dtype and param.layout == torch.strided
            if not ordinary or not param.dim() or not param.numel() or torch_internals.has_hooks(param):
                found.add(param)
        for value in vars(module).values():
            # A recurrent layer keeps its own list up to date.
            if isinstance(value, list | tuple | dict) and not isinstance(module, nn.RNNBase):
                items = value.values() if isinstance(value, dict) else value
                if value is not torch_internals.parameter_table(module):
                    found.update(item for item in items if isinstance(item, nn.Parameter))
    return found


def gathered_together(
    params: Sequence[nn.Parameter], narrow: Mapping[Tensor, torch.dtype]
) -> tuple[list[nn.Parameter], torch.dtype | None]:
    """Chooses as many of a unit's values as ``fully_shard`` can take in one group.

    It either casts all weights to one dtype for the all-gather, or none. Trainable ones must also be stored
    in one dtype, while frozen ones may have any.

    Args:
        params: The unit's weights.
        narrow: The dtype that the model computes with, for the weights that are stored in a wider one.

    Returns:
        The chosen weights, and the dtype that they are cast to, if any.
    """
    computed = {param: narrow.get(param, param.dtype) for param in params}
    casts = dict.fromkeys(dtype for param, dtype in computed.items() if dtype != param.dtype)
    trained = dict.fromkeys(param.dtype for param in params if param.requires_grad) or [None]
    choices = [
        (
            [
                param
                for param in params
                if computed[param] == (cast or param.dtype)
                and (param.dtype == dtype or not param.requires_grad)
            ],
            cast,
        )
        for cast in (None, *casts)
        for dtype in trained
    ]
    return max(choices, key=lambda choice: sum(param.numel() for param in choice[0]))
