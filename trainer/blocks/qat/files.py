"""Quantized tensors in safetensors files, in torchao's layout. torchao is imported only if there are any."""

import json
from collections.abc import Mapping

from torch import Tensor, nn

from trainer.blocks._common.extras import require
from trainer.chain import deferred


def holds_quantized(tensors: Mapping[str, Tensor]) -> bool:
    """Whether any of ``tensors`` is one of torchao's."""
    return any(type(tensor).__module__.startswith("torchao.") for tensor in tensors.values())


def flatten(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Returns plain tensors, and the metadata from which torchao puts the quantized ones together again."""
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

    plain, metadata = flatten_tensor_state_dict(dict(tensors))
    # torchao cannot read a list that names a tensor of the model itself, such as BART's final_logits_bias.
    return plain, metadata | {"tensor_names": json.dumps([name for name in tensors if "." in name])}


def flatten_model(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Returns ``flatten`` of the model's state."""
    return flatten(model.state_dict())


def dequantized(tensors: dict[str, Tensor], metadata: Mapping[str, str], key: str) -> dict[str, Tensor]:
    """Returns a file's tensors with any quantized weights in floating point. ``key`` names the file."""
    suffix = "._weight_qdata"
    layers = [name.removesuffix(suffix) for name in tensors if name.endswith(suffix)]
    if not layers or "tensor_names" not in metadata:
        return tensors
    require("torchao", "qat", key)
    from torchao.prototype.safetensors.safetensors_support import unflatten_tensor_state_dict

    prefixes = tuple(f"{layer}._weight_" for layer in layers)
    parts = {name: deferred.read(tensor) for name, tensor in tensors.items() if name.startswith(prefixes)}
    names = json.dumps([f"{layer}.weight" for layer in layers])
    weights, _ = unflatten_tensor_state_dict(parts, {**metadata, "tensor_names": names})
    plain = {name: tensor for name, tensor in tensors.items() if name not in parts}
    return plain | {name: weight.dequantize() for name, weight in weights.items()}
