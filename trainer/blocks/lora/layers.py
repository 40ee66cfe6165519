"""peft's adapter layers, with forward passes that suit mixed precision and the other blocks."""

from typing import Any

import torch
from peft.tuners.lora import layer as lora
from torch import Tensor, nn
from torch.func import functional_call

ADAPTER = "default"
"""The name under which peft keeps the adapter in each layer."""


class _WithBaseAttributes(nn.Module):
    """Shows the base layer's settings, which some models read, as MobileNet does a convolution's stride."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "base_layer" or name.startswith("_") or name not in vars(self.base_layer):
                raise
            return getattr(self.base_layer, name)


class LoraConv1d(lora.Conv1d, _WithBaseAttributes):
    pass


class LoraConv2d(lora.Conv2d, _WithBaseAttributes):
    pass


class LoraConv3d(lora.Conv3d, _WithBaseAttributes):
    pass


class LoraEmbedding(lora.Embedding, _WithBaseAttributes):
    pass


class LoraLinear(lora.Linear, _WithBaseAttributes):
    """A linear layer with an adapter.

    peft casts the input to the adapter's fp32. Under autocast that copy is cast straight back, and another
    is then kept for backward beside the input, so here the cast is made only without autocast.
    """

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.disable_adapters or self.merged:
            return super().forward(x, *args, **kwargs)
        result = self.base_layer(x, *args, **kwargs)
        down, up = self.lora_A[ADAPTER], self.lora_B[ADAPTER]
        if not torch.is_autocast_enabled(x.device.type):
            x = x.to(down.weight.dtype)
        # Scaling between the two products touches far fewer values than scaling their result.
        update = up(down(self.lora_dropout[ADAPTER](x)) * self.scaling[ADAPTER])
        return (result + update).to(result.dtype)


class LoraAttention(lora.MultiheadAttention):
    """``nn.MultiheadAttention`` with adapters on its input and output projections.

    peft merges and unmerges in every forward pass. That replaces the parameters which DDP and other blocks
    hold, and lets rounding errors build up in the frozen weights.
    """

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.disable_adapters or self.merged:
            return self.base_layer(*args, **kwargs)
        weights = {
            "in_proj_weight": merged_weight(self, self.in_proj_weight),
            "out_proj.base_layer.weight": merged_weight(self.base_layer.out_proj, self.out_proj.weight),
        }
        return functional_call(self.base_layer, weights, args, kwargs, tie_weights=False)


OWN_CLASSES = {
    lora.Conv1d: LoraConv1d,
    lora.Conv2d: LoraConv2d,
    lora.Conv3d: LoraConv3d,
    lora.Embedding: LoraEmbedding,
    lora.Linear: LoraLinear,
    lora.MultiheadAttention: LoraAttention,
}
"""The class that takes the place of each of peft's."""


def merged_weight(layer: Any, weight: Tensor) -> Tensor:
    """Returns ``weight`` plus the update of the adapter ``layer``, rounded once to the weight's type."""
    return (weight + layer.get_delta_weight(ADAPTER)).to(weight.dtype)


class InFullPrecision:
    """The forward hooks of a layer that is trained in fp32 inside a 16-bit model. Autocast needs none.

    Args:
        dtype: The type of the surrounding model.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def before(self, _: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(_cast(arg, self.dtype, torch.float32) for arg in args)

    def after(self, _: Any, args: tuple[Any, ...], output: Any) -> Any:
        return _cast(output, torch.float32, self.dtype)


def _cast(value: Any, source: torch.dtype, target: torch.dtype) -> Any:
    if (
        isinstance(value, Tensor)
        and value.dtype == source
        and not torch.is_autocast_enabled(value.device.type)
    ):
        return value.to(target)
    return value
