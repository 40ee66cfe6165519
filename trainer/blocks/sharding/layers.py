"""Chooses the layers that are all-gathered as units, and finds the weights that cannot be sharded."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from trainer.blocks._common.repeated_layers import repeated_layers
from trainer.blocks._common.wrapping import callable_layers, has_own_forward
from trainer.blocks.sharding import torch_internals
from trainer.chain.patterns import select_modules


class Dtypes(NamedTuple):
    """The dtype that a weight is stored in, and the one that the model computes with."""

    stored: torch.dtype
    computed: torch.dtype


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
            ordinary = (
                type(param) is nn.Parameter and param.is_floating_point() and param.layout == torch.strided
            )
            if not ordinary or not param.dim() or not param.numel() or torch_internals.has_hooks(param):
                found.add(param)
        for value in vars(module).values():
            # A recurrent layer keeps its own list up to date.
            if isinstance(value, list | tuple | dict) and not isinstance(module, nn.RNNBase):
                items = value.values() if isinstance(value, dict) else value
                if value is not torch_internals.parameter_table(module):
                    found.update(item for item in items if isinstance(item, nn.Parameter))
    return found


def main_dtypes(dtypes_of: Mapping[nn.Parameter, Dtypes]) -> Dtypes | None:
    """Returns the dtypes that most of the values have, because an all-gather carries only one dtype."""
    sizes: Counter[Dtypes] = Counter()
    for param, dtypes in dtypes_of.items():
        sizes[dtypes] += param.numel()
    return sizes.most_common(1)[0][0] if sizes else None
