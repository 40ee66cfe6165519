"""Adapts the chain's precision block to Lightning's precision plugin."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.plugins.precision import Precision
from pytorch_lightning.utilities import GradClipAlgorithmType
from torch import Tensor
from torch.optim import Optimizer

from trainer.chain import Runtime


class ChainPrecision(Precision):
    """Calls the hooks of ``runtime``. ``name`` is what ``trainer.precision`` reports."""

    def __init__(self, runtime: Runtime, name: Any) -> None:
        self.runtime, self.precision = runtime, name
        self.unscaled = False
        """Whether the gradients have been divided by the loss scale."""

    @contextmanager
    def forward_context(self) -> Iterator[None]:
        with self.runtime.forward_context():
            yield

    def pre_backward(self, tensor: Tensor, module: pl.LightningModule) -> Tensor:  # type: ignore[override]
        self.unscaled = False
        scale = self.runtime.loss_scale()
        return super().pre_backward(tensor if scale == 1 else tensor.float() * scale, module)

    def backward(self, *args: Any, **kwargs: Any) -> None:
        self.runtime.begin_compute()
        super().backward(*args, **kwargs)
        self.runtime.end_compute()

    def post_backward(self, tensor: Tensor, module: pl.LightningModule) -> Tensor:  # type: ignore[override]
        loss = super().post_backward(tensor, module)
        # The on_after_backward hooks have just run, and may have replaced gradients.
        self.runtime.end_compute()
        return loss

    def clip_gradients(
        self,
        optimizer: Optimizer,
        clip_val: int | float = 0.0,
        gradient_clip_algorithm: GradClipAlgorithmType = GradClipAlgorithmType.NORM,
    ) -> None:
        # Manual optimization clips before the step, when the gradients still carry the loss scale.
        scale = 1.0 if self.unscaled else self.runtime.loss_scale()
        super().clip_gradients(optimizer, clip_val * scale, gradient_clip_algorithm)
