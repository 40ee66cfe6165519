"""Adds adapters to a model, and merges them into its weights."""

import re
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import layer as lora
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.utils.hooks import RemovableHandle

from trainer.blocks._common.layers import transformers_models
from trainer.blocks._common.tensors import refuse_lazy
from trainer.blocks.lora import RECORD, Lora, pretrained, tokens
from trainer.blocks.lora.layers import ADAPTER, OWN_CLASSES, InFullPrecision, merged_weight
from trainer.blocks.lora.selection import LINEAR, Selection, select
from trainer.chain import Refused, base_weights


@dataclass
class Conversion:
    """What ``add_adapters`` did to a module."""

    settings: dict[str, Any]
    """The block's settings."""
    frozen: set[str]
    """The parameters that were frozen before."""
    upcast: dict[str, torch.dtype] = field(default_factory=dict)
    """The 16-bit parameters that are trained in fp32, each with its original type."""
    hooks: list[RemovableHandle] = field(default_factory=list)


def conversion_of(root: nn.Module) -> Conversion | None:
    """Returns the record of the adapters in ``root``, or None if it has none."""
    return getattr(root, RECORD, None)


def adapter_layers(root: nn.Module) -> dict[str, Any]:
    """Returns the layers that have an adapter, by name."""
    return {name: layer for name, layer in root.named_modules() if isinstance(layer, lora.LoraLayer)}


def add_adapters(root: nn.Module, settings: Lora) -> None:
    """Freezes ``root``, the LightningModule, and adds the adapters that ``settings`` ask for.

    Raises:
        Refused: If the model has adapters already, or the settings do not fit it.
    """
    refuse_lazy(settings.name, root.named_parameters())
    if existing := adapter_layers(root):
        raise Refused(
            f"strategy.{settings.name}: {next(iter(existing))} has an adapter already. Pass the model "
            f"without it, merge it first with peft's merge_and_unload, or remove {settings.name}."
        )
    selection = select(root, settings)
    origins = pretrained.origins(root, selection.trained)
    frozen = {name for name, param in root.named_parameters() if not param.requires_grad}
    record = Conversion(settings.model_dump(), frozen)
    _inject(root, selection.adapted, settings)
    for param in selection.trained:
        param.requires_grad_(True)
    for _, model in transformers_models(root):
        tokens.train_added_tokens(model)
    if settings.quantize:
        _quantize(root, selection)
    _upcast_trained(root, record)
    setattr(root, RECORD, record)
    _refer_to_base(root, origins)


def _refer_to_base(root: nn.Module, origins: Mapping[str, pretrained.Origin]) -> None:
    """Tells the engine which of the converted module's weights a checkpoint need not hold."""
    named = {
        name: origin
        for name, _ in root.named_parameters(remove_duplicate=False)
        if (origin := origins.get(_original_name(name)))
    }
    if named:
        digests = {name: origin.digest for name, origin in named.items()}
        sources = {name: origin.source for name, origin in named.items() if origin.source}
        base_weights.BaseWeights(digests, sources, base_weights.initial_file(root)).attach(root)


def _original_name(name: str) -> str:
    """Returns the name that a frozen parameter had before the conversion."""
    return re.sub(
        r"\.(packed|parametrizations\.weight\.original)$", ".weight", name.replace(".base_layer", "")
    )


def _inject(root: nn.Module, layers: Mapping[str, nn.Module], settings: Lora) -> None:
    config = LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha,
        lora_dropout=settings.dropout,
        # A list would also match every name that ends with one of these.
        target_modules="|".join(map(re.escape, layers)),
    )
    slots = _slots(root)
    # peft moves its adapters with Module.to, which fails on the fake tensors of a plan, but skips meta ones.
    is_plan = any(isinstance(param, FakeTensor) for param in root.parameters())
    with warnings.catch_warnings(), unset_fake_temporarily():
        warnings.filterwarnings("ignore", "fan_in_fan_out")
        inject_adapter_in_model(config, root, ADAPTER, low_cpu_mem_usage=is_plan)
    # peft replaces a layer that has several names under the first one only.
    _replace(slots, {layer: root.get_submodule(name) for name, layer in layers.items()})
    for layer in adapter_layers(root).values():
        layer.__class__ = OWN_CLASSES.get(type(layer), type(layer))
        _initialize(layer)
    for module in root.modules():
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
        if isinstance(module, nn.TransformerEncoderLayer):
            # In evaluation, torch's fused layer would read the frozen weights and skip the adapters.
            module.activation_relu_or_gelu = 0


def _slots(root: nn.Module) -> list[tuple[nn.Module, str, nn.Module]]:
    """Returns every place that holds a submodule: the parent, the attribute's name, and the submodule."""
    paths = ((path.rpartition("."), child) for path, child in root.named_modules(remove_duplicate=False))
    return [(root.get_submodule(parent), name, child) for (parent, _, name), child in paths if name]


def _replace(slots: list[tuple[nn.Module, str, nn.Module]], new: Mapping[nn.Module, nn.Module]) -> None:
    for parent, name, child in slots:
        if child in new:
            setattr(parent, name, new[child])


def _initialize(layer: Any) -> None:
    """Makes an adapter anew in fp32, since peft has rounded it to the type of its base."""
    parts = nn.ModuleList(getattr(layer, name) for name in layer.adapter_layer_names)
    like = next(parts.parameters())
    device, dtype = like.device, torch.promote_types(like.dtype, torch.float32)
    for part in parts.modules():
        for name, param in list(part.named_parameters(recurse=False)):
            setattr(part, name, nn.Parameter(torch.empty(param.shape, dtype=dtype, device="cpu")))
    layer.reset_lora_parameters(ADAPTER, True)
    if device.type not in ("cpu", "meta"):
        parts.to(device)


def _quantize(root: nn.Module, selection: Selection) -> None:
    """Stores the frozen linear layers in 4 bits, apart from heads, tied weights and unusual classes."""
    from trainer.blocks.lora.nf4 import Nf4Linear

    uses = Counter(param for module in root.modules() for param in module.parameters(recurse=False))
    kept = set(selection.heads)
    for module in root.modules():
        if isinstance(module, nn.MultiheadAttention):
            kept.update(module.modules())
    forwards = [kind.forward for kind in LINEAR]
    layers: list[Any] = [m for m in root.modules() if type(m).forward in forwards and m not in kept]
    layers = [layer for layer in layers if uses[layer.weight] == 1 and not layer.weight.requires_grad]
    # Each weight can then be freed as soon as it is quantized.
    del uses
    _replace(_slots(root), {layer: Nf4Linear(layer) for layer in layers})


def _upcast_trained(root: nn.Module, record: Conversion) -> None:
    """Keeps what is trained in fp32, because 16 bits would round small updates away."""
    narrow = {p: p.dtype for p in root.parameters() if p.requires_grad and p.element_size() == 2}
    record.upcast = {name: narrow[param] for name, param in root.named_parameters() if param in narrow}
    for module in root.modules():
        dtype = next((narrow[param] for param in module.parameters(recurse=False) if param in narrow), None)
        if dtype is None:
            continue
        casts = InFullPrecision(dtype)
        record.hooks += [
            module.register_forward_pre_hook(casts.before),
            module.register_forward_hook(casts.after),
        ]
        # A layer computes in one type, so a frozen weight follows its trained bias.
        for param in module.parameters(recurse=False):
            if param.dtype == dtype:
                param.data = param.data.float()


@torch.no_grad()
def merge_adapters(root: nn.Module) -> None:
    """Turns ``root`` back into the model's own layers, names and types, with the updates in the weights."""
    record = conversion_of(root)
    if record is None:
        return
    for hook in record.hooks:
        hook.remove()
    for name, dtype in record.upcast.items():
        for param in root.get_submodule(name.rpartition(".")[0]).parameters(recurse=False):
            param.data = param.data.to(dtype) if param.dtype == torch.float32 else param.data
    if record.settings["quantize"]:
        from trainer.blocks.lora.nf4 import Nf4Linear

        _replace(_slots(root), {m: m.restored() for m in root.modules() if isinstance(m, Nf4Linear)})
    tokens.merge_rows(root)
    _replace(_slots(root), {layer: _merged(layer) for layer in adapter_layers(root).values()})
    for _, model in transformers_models(root):
        untie_if_apart(model)
    for name, param in root.named_parameters():
        param.requires_grad_(name not in record.frozen)
    base_weights.detach(root)
    delattr(root, RECORD)
    delattr(root, "peft_config")


def _merged(layer: Any) -> nn.Module:
    base = layer.base_layer
    name = "in_proj_weight" if isinstance(base, nn.MultiheadAttention) else "weight"
    # A new parameter, so that a weight that is tied to this one stays as it is.
    setattr(base, name, nn.Parameter(merged_weight(layer, getattr(base, name)), requires_grad=False))
    return base


def untie_if_apart(model: Any) -> None:
    """After an adapter on a tied embedding or head, the config must not tie them again at loading.

    One setting governs all of a model's ties, so it stays if any still holds, such as that of an encoder's
    embeddings to the decoder's. transformers then keeps the saved weights apart because they differ.
    """
    params = dict(model.named_parameters(remove_duplicate=False))
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    if ties and all(params.get(target) is not params.get(source) for target, source in ties.items()):
        for config in (model.config, model.config.get_text_config()):
            if getattr(config, "tie_word_embeddings", False):
                config.tie_word_embeddings = False
