"""The ranges that quantization observers keep. Their scale and their integer zero point belong together."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from trainer.blocks._common.derived.values import Reader


def is_observer(module: nn.Module) -> bool:
    """The observers and fake quantizers of torch and torchao share this method, but no base class."""
    return hasattr(type(module), "calculate_qparams")


@dataclass(frozen=True)
class WeightRange:
    """A moving average of a weight's range. A plain minimum and maximum already cover any mean of weights."""

    source: Callable[[], Tensor]
    quantizer: Any

    @property
    def tensors(self) -> list[Tensor]:
        return list(self.quantizer.buffers())

    def is_intact(self, read: Reader) -> bool:
        """Always true: a mean of ranges is a valid range."""
        return True

    def fit(self, weight: Tensor) -> None:
        """Sets the range to that of ``weight``, unless the observer is switched off."""
        if not self.quantizer.observer_enabled.any():
            return
        observer = self.quantizer.activation_post_process
        constant = observer.averaging_constant
        observer.averaging_constant = 1.0
        try:
            self.quantizer(weight)
        finally:
            observer.averaging_constant = constant


def weight_ranges(root: nn.Module, read: Reader) -> Iterator[WeightRange]:
    """Yields the moving ranges of the weights that are fake-quantized."""
    for module in root.modules():
        quantizer = getattr(module, "weight_fake_quant", None)
        moving = hasattr(getattr(quantizer, "activation_post_process", None), "averaging_constant")
        weight = dict(module.named_parameters(recurse=False)).get("weight")
        # A layer that is fused with batch norm observes a rescaled weight, and keeps the range from training.
        if moving and weight is not None and not hasattr(module, "bn"):
            yield WeightRange(partial(read, weight), quantizer)
