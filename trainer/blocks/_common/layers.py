"""Recognizes linear layers, adapters and output heads, without importing transformers or peft."""

from collections.abc import Iterator
from typing import Any

from torch import nn

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def _derives_from(module: nn.Module, class_name: str) -> bool:
    return any(cls.__name__ == class_name for cls in type(module).__mro__)


def is_transposed(layer: nn.Module) -> bool:
    """Whether ``layer`` is GPT-2's ``Conv1D``: a linear layer whose weight has a row for each input."""
    return _derives_from(layer, "Conv1D")


def is_linear(layer: nn.Module) -> bool:
    """Whether ``layer`` is an ``nn.Linear`` or GPT-2's ``Conv1D``."""
    return isinstance(layer, nn.Linear) or is_transposed(layer)


def base_layer(layer: Any) -> Any:
    """Returns the layer inside one of peft's adapter layers, and any other layer as it is."""
    return layer.base_layer if _derives_from(layer, "LoraLayer") else layer


def named_layers(root: nn.Module) -> dict[str, nn.Module]:
    """Returns the modules in ``root`` by name, without the parts of adapters and of torch's attention."""
    layers: dict[str, nn.Module] = {}
    parts: set[nn.Module] = set()
    for name, module in root.named_modules():
        if module not in parts:
            layers[name] = module
            if base_layer(module) is not module or isinstance(module, nn.MultiheadAttention):
                parts.update(module.modules())
    return layers


def transformers_models(module: nn.Module, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the outermost Hugging Face models in ``module``, each with its name."""
    if _derives_from(module, "PreTrainedModel"):
        yield name, module
    else:
        for child_name, child in module.named_children():
            yield from transformers_models(child, f"{name}.{child_name}" if name else child_name)


def vocabulary_heads(root: nn.Module) -> set[nn.Module]:
    """Returns the linear layers that a model declares as its output embeddings, or ties to an embedding."""
    layers: list[Any] = list(named_layers(root).values())
    tables = [layer for layer in root.modules() if isinstance(layer, nn.Embedding)]
    embeddings = {param for table in tables for param in table.parameters()}
    declared = {layer.get_output_embeddings() for layer in layers if hasattr(layer, "get_output_embeddings")}
    return {
        layer
        for layer in layers
        if is_linear(base_layer(layer))
        and (layer in declared or not embeddings.isdisjoint(layer.parameters()))
    }


def output_heads(root: nn.Module) -> set[nn.Module]:
    """Returns the ``vocabulary_heads``, or else the last linear layer unless it is part of a model's body."""
    linear = [layer for layer in named_layers(root).values() if is_linear(base_layer(layer))]
    bodies = {layer for _, model in transformers_models(root) for layer in model.base_model.modules()}
    return vocabulary_heads(root) or set(linear[-1:]) - bodies
