"""Chooses the layers that get adapters, and the parameters that are trained in full."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trainer.blocks._common.layers import CONVOLUTIONS, output_heads, transformers_models
from trainer.blocks.lora import Lora
from trainer.chain import Refused
from trainer.chain.errors import Problems
from trainer.chain.patterns import select_modules, select_tensors

# GPT-2's Conv1D is a linear layer whose weight is transposed.
LINEAR = (nn.Linear, Conv1D)


@dataclass(frozen=True)
class Selection:
    """What ``lora`` does to each part of a model."""

    adapted: dict[str, nn.Module]
    """The layers that get adapters, by name."""
    trained: set[Tensor]
    """The parameters that are trained in full."""
    heads: set[nn.Module]
    """The output heads."""


def select(root: nn.Module, settings: Lora) -> Selection:
    """Applies the block's patterns and defaults to ``root``, the LightningModule.

    Raises:
        Refused: If a pattern matches nothing that can have an adapter, or no layer is left.
    """
    problems = Problems()
    heads = output_heads(root)
    trained = {param for param in _classifier_weights(root, heads) if param.requires_grad}
    with problems.collect():
        trained.update(map(root.get_parameter, select_tensors(root, settings.train, settings.key("train"))))
    named: set[nn.Module] = set()
    for pattern in settings.targets:
        with problems.collect():
            named |= _named_by(pattern, root, heads, settings.key("targets"))
    problems.refuse()

    def untrained(layers: set[nn.Module]) -> set[nn.Module]:
        return {layer for layer in layers if next(layer.parameters()) not in trained}

    chosen = untrained(named)
    if not settings.targets:
        chosen = untrained(set(_linear_layers(root)) - heads) or untrained(set(_convolutions(root)))
        # A part that the user has frozen, such as a teacher, stays as it is, unless all of it is frozen.
        chosen = {layer for layer in chosen if next(layer.parameters()).requires_grad} or chosen
    if not chosen:
        raise Refused(
            f"{settings.key('targets')}: no layer is left for an adapter, apart from the output head and "
            f"what is trained in full. Name layers there, shorten {settings.key('train')}, or remove "
            f"{settings.name}."
        )
    adapted = {name: layer for name, layer in root.named_modules() if layer in chosen}
    return Selection(adapted, {param for param in trained if param.is_floating_point()}, heads)


def _named_by(pattern: str, root: nn.Module, heads: set[nn.Module], key: str) -> set[nn.Module]:
    """Returns the layers that ``pattern`` names, and the linear layers inside the other modules it names."""
    attentions: dict[nn.Module, nn.Module] = {
        m.out_proj: m for m in root.modules() if isinstance(m, nn.MultiheadAttention)
    }
    layers: set[nn.Module] = set()
    matches = select_modules(root, [pattern], key)
    for module in matches.values():
        module = attentions.get(module, module)
        if isinstance(module, (*LINEAR, nn.Embedding)):
            layers.add(module)
        else:
            layers |= set(_linear_layers(module)) - heads or set(_convolutions(module))
    if not layers:
        name, module = next(iter(matches.items()))
        raise Refused(
            f"{key}: '{pattern}' matches {name}, a {type(module).__name__}, which cannot have an adapter. "
            "Name linear layers, embeddings or convolutions without groups, or train it in full with "
            f"{key.removesuffix('targets')}train."
        )
    return layers


def _linear_layers(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the linear layers. torch's attention counts as one, because it never calls its projections."""
    if isinstance(module, nn.MultiheadAttention):
        # peft has no adapter for separate projections of keys and values.
        if module.in_proj_weight is not None:
            yield module
    elif isinstance(module, LINEAR):
        yield module
    else:
        for child in module.children():
            yield from _linear_layers(child)


def _convolutions(module: nn.Module) -> Iterator[nn.Module]:
    # peft cannot merge an adapter into a grouped convolution.
    return (layer for layer in module.modules() if isinstance(layer, CONVOLUTIONS) and layer.groups == 1)


def _classifier_weights(root: nn.Module, heads: set[nn.Module]) -> Iterator[Tensor]:
    """Yields the weights that belong to the task, which no pretrained model can be expected to supply."""
    models = [model for _, model in transformers_models(root)]
    if models:
        # What surrounds the body is new: the task's own layers, and any head but a language model's.
        pretrained = [m if m.get_output_embeddings() is not None else m.base_model for m in models]
        inside = {param for model in pretrained for param in model.parameters()}
        yield from (param for param in root.parameters() if param not in inside)
        return
    for name, module in root.named_modules():
        if callable(getattr(module, "get_classifier", None)):
            # timm's convention. A distilled model has two heads.
            found = module.get_classifier()
            yield from nn.ModuleList(found if isinstance(found, tuple) else [found]).parameters()
        elif getattr(module, "made_for", None) == "classification":
            yield from (param for head in heads for param in head.parameters())
        elif name.rpartition(".")[2] == "classifier" and heads & set(module.modules()):
            yield from module.parameters()
