"""Low-rank adaptation, through peft.

``selection`` chooses the layers, ``converting`` adds and merges the adapters, and ``layers``, ``nf4`` and
``tokens`` hold the modules that it puts in the model. ``pretrained`` finds the weights that checkpoints
need not hold. ``adapter`` and ``saved_adapter`` write and read peft's adapter folder.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from trainer.blocks._common.extras import require
from trainer.chain import Block, Phase, Runtime, Site, Trait
from trainer.chain.block import Integer, Patterns, Real
from trainer.chain.costs import Costs

if TYPE_CHECKING:
    from torch import nn

RECORD = "_lora_conversion"
"""The attribute that a LightningModule has while it holds adapters."""


class Lora(Block):
    """LoRA: freezes the model, and trains a low-rank update of its linear layers.

    A layer computes W·x + (alpha / rank)·B·A·x, where B starts at zero. The export merges B·A into W.

    References: Hu et al. 2021, LoRA, arXiv:2106.09685. Dettmers et al. 2023, QLoRA, arXiv:2305.14314.
    """

    claims = (Phase.MODULE,)
    order = 5
    fixed_on_resume = ("rank", "alpha", "targets", "train", "quantize")

    rank: Integer = Field(default=16, ge=1)
    """The rank of each update."""
    alpha: Real = Field(default=32, gt=0)
    """Each update is multiplied by alpha / rank."""
    dropout: Real = Field(default=0, ge=0, lt=1)
    """The dropout probability for an adapter's input."""
    targets: Patterns = ()
    """Patterns of the modules that get adapters. Empty means every linear layer but the output head."""
    train: Patterns = ()
    """Patterns of modules and parameters that are trained in full. A classifier's head always is."""
    quantize: Literal["nf4"] | None = None
    """``nf4`` stores the frozen linear layers in 4 bits, which is QLoRA."""

    def traits(self) -> Collection[str]:
        return {Trait.FREEZES_MODEL}

    def forecast(self, costs: Costs) -> str:
        # The plan converts the model first, so the costs already count adapters and frozen weights.
        trained = sum(numel for numel, _ in costs.trainable)
        base = ", on a base in nf4" if self.quantize else ""
        summary = f"trains {trained:,} values, with adapters of rank {self.rank}{base}"
        return summary if costs.module is None else summary + describe_base(costs.module)

    def convert(self, module: nn.Module) -> None:
        # The qlora extra includes the lora extra, so naming it first saves a second install.
        if self.quantize:
            require("bitsandbytes", "qlora", self.key("quantize"))
        require("peft", "lora", f"strategy.{self.name}")
        from trainer.blocks.lora.converting import add_adapters

        add_adapters(module, self)

    def start(self, site: Site) -> Runtime:
        from trainer.blocks.lora.runtime import Adapting

        return Adapting(self, site)

    def export(self, module: nn.Module) -> None:
        from trainer.blocks.lora.converting import merge_adapters

        merge_adapters(module)


def describe_base(module: nn.Module) -> str:
    """Returns a clause on what checkpoints do with the frozen weights of a converted module."""
    from trainer.chain.base_weights import base_of

    base = base_of(module)
    if base is None or not base.pretrained:
        return "; checkpoints hold the frozen weights, which are not those of a pretrained model's files"
    return f"; checkpoints refer to {base.name}, and need it unchanged"
