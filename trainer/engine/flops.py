"""A language model's FLOPs for each token, and a device's peak, whose ratio is model FLOPs utilization."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from lightning_fabric.utilities.throughput import get_available_flops
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

# Dense bf16 FLOPs per second from NVIDIA's data sheets, for devices that Lightning does not recognize.
_MORE_PEAKS = {"NVIDIA H200": 989.5e12, "NVIDIA H200 NVL": 835.5e12, "NVIDIA B200": 2250e12}


def peak_flops(device: torch.device) -> float | None:
    """Returns the dense 16-bit FLOPs per second of ``device``, or None if they are not known."""
    if device.type != "cuda":
        return None
    if known := _MORE_PEAKS.get(torch.cuda.get_device_name(device)):
        return known
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return get_available_flops(device, torch.bfloat16) or get_available_flops(device, torch.float16)


class ModelFlops:
    """Counts the FLOPs of a forward and a backward pass, as in appendix B of PaLM (arXiv 2204.02311).

    The count belongs to the model: recomputed activations add nothing, and skipped work subtracts nothing.

    Args:
        module: The whole model, with any adapters, before it is split among ranks. It may have no memory.
    """

    def __init__(self, module: nn.Module) -> None:
        configs: list[Any] = [getattr(part, "config", None) for part in module.modules()]
        config = next((each.get_text_config() for each in configs if hasattr(each, "get_text_config")), None)
        active_experts = getattr(config, "num_experts_per_tok", None)
        names = {weight: name for name, weight in module.named_parameters()}
        self._matrices: list[tuple[str, float, bool]] = []
        for layer in module.modules():
            # An embedding is a look-up. If the output head shares its weight, the head counts it.
            if isinstance(layer, nn.Embedding):
                continue
            for weight in layer.parameters(recurse=False):
                if not is_lazy(weight) and weight.ndim >= 2:
                    size = _multiplied_values(layer, weight, active_experts)
                    self._matrices.append((names[weight], size, weight.requires_grad))
        self.per_pair = 12 * _attention_width(module, config)
        """The FLOPs of attention for each pair of positions in one sequence."""

    def per_token(self, weights: Mapping[str, Tensor]) -> float:
        """Returns the FLOPs of the matrix products for one token.

        Each value costs two in the forward pass, two for the input's gradient, and two for its own if it is
        trained. ``weights`` are this rank's, by name, and show what has been frozen since the count.
        """
        return sum(
            size * (6 if (weights[name].requires_grad if name in weights else trained) else 4)
            for name, size, trained in self._matrices
        )


def _multiplied_values(layer: nn.Module, weight: Tensor, active_experts: int | None) -> float:
    if isinstance(layer, nn.Linear):
        # A quantized weight packs several values into one element.
        return layer.in_features * layer.out_features
    if active_experts and "Experts" in type(layer).__name__:
        return weight.numel() * active_experts / weight.shape[0]
    return weight.numel()


def _attention_width(module: nn.Module, config: object) -> int:
    """The sum over the layers of the heads' total width."""
    if heads := getattr(config, "num_attention_heads", None):
        head_width = getattr(config, "head_dim", None) or getattr(config, "hidden_size", 0) // heads
        return getattr(config, "num_hidden_layers", 0) * heads * head_width
    # The built-in GPT, like timm's transformers, has one projection for queries, keys and values.
    fused = sum(getattr(getattr(layer, "qkv", None), "out_features", 0) // 3 for layer in module.modules())
    return fused + sum(each.embed_dim for each in module.modules() if isinstance(each, nn.MultiheadAttention))
