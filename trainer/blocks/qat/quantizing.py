"""Chooses the layers to quantize, and gives them torchao's integer tensors in the export."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchao.quantization import (
    Int8DynamicActivationIntxWeightConfig,
    IntxUnpackedToInt8Tensor,
    IntxWeightOnlyConfig,
    MappingType,
    PerAxis,
    PerGroup,
)

from trainer.blocks._common.layers import is_transposed, transformers_models
from trainer.blocks._common.rewriting import Target, find_targets
from trainer.blocks.qat import Qat
from trainer.blocks.qat.files import flatten_model
from trainer.chain import deferred

WEIGHT_MAPPING = MappingType.SYMMETRIC_NO_CLIPPING_ERR
"""torchao's default puts each block's extreme value halfway between two integers. Rounding errors, which
differ between devices and layouts, would then decide which of them it gets."""


def targets_of(root: nn.Module, settings: Qat) -> tuple[list[Target], dict[str, list[str]]]:
    """Returns the weights to quantize, and the names of those that cannot be, by reason."""
    return find_targets(root, settings.exclude, settings.key("exclude"), partial(_misfit, settings))


def _misfit(settings: Qat, target: Target) -> str | None:
    owner = target.owner
    # Under QLoRA, a linear layer stands in for GPT-2's Conv1D until the export.
    is_conv1d = is_transposed(owner) or getattr(owner, "transposed", False)
    in_attention = isinstance(target.layer, nn.MultiheadAttention)
    if is_conv1d or in_attention or not isinstance(owner, nn.Linear | nn.Conv2d):
        return "torchao runs only nn.Linear and nn.Conv2d layers in integers"
    # Falcon's layers, for example, transpose the weight. QLoRA's layer is plain again in the export.
    if type(owner).forward not in (nn.Linear.forward, nn.Conv2d.forward) and not hasattr(owner, "packed"):
        return "their class has a forward of its own, which torchao's integer weights may not support"
    if isinstance(owner, nn.Linear) and target.inputs % (settings.group_size or 1):
        return f"the number of inputs is not a multiple of {settings.key('group_size')}={settings.group_size}"
    return None


def weight_block(weight: Tensor, group_size: int | None) -> tuple[int, ...]:
    """Returns the shape of the values that share a scale. A convolution has one for each filter."""
    return (1, group_size) if group_size and weight.ndim == 2 else (1, *weight.shape[1:])


def quantize(root: nn.Module, settings: Qat) -> None:
    """Replaces the weights with integer tensors, and records that in the config of a Hugging Face model."""
    dtype = getattr(torch, f"int{settings.weight_bits}")
    targets, _ = targets_of(root, settings)
    for target in targets:
        weight = deferred.read(target.weight.detach())
        rounds_input = settings.activation_bits and weight.ndim == 2
        quantized = IntxUnpackedToInt8Tensor.from_hp(
            weight.contiguous(),
            weight_block(weight, settings.group_size),
            dtype,
            mapping_type=WEIGHT_MAPPING,
            activation_quantization="int8_asym_per_token" if rounds_input else None,
        )
        target.owner.weight = nn.Parameter(quantized, requires_grad=False)
    layers = {target.owner for target in targets}
    for _, model in transformers_models(root):
        if not layers.isdisjoint(model.modules()):
            _declare(model, layers, dtype, settings)


def _declare(model: Any, quantized: set[nn.Module], dtype: torch.dtype, settings: Qat) -> None:
    """Makes ``save_pretrained`` write integer tensors, and a config with which transformers reads them."""
    from transformers import TorchAoConfig
    from transformers.quantizers import AutoHfQuantizer

    granularity = PerGroup(settings.group_size) if settings.group_size else PerAxis(0)
    scheme = Int8DynamicActivationIntxWeightConfig if settings.activation_bits else IntxWeightOnlyConfig
    kept = [name for name, m in model.named_modules() if isinstance(m, nn.Linear) and m not in quantized]
    model.config.quantization_config = TorchAoConfig(scheme(dtype, granularity, WEIGHT_MAPPING), kept)
    model.hf_quantizer = AutoHfQuantizer.from_config(model.config.quantization_config)
    model.hf_quantizer.get_state_dict_and_metadata = flatten_model
