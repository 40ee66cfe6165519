"""Quantization-aware training, through torchao.

``runtime`` fake-quantizes in training and evaluation, ``quantizing`` holds the selection and the export, and
``files`` writes and reads quantized tensors.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from pydantic import Field

from trainer.blocks._common.extras import require
from trainer.chain import Block, Phase, Runtime, Site
from trainer.chain.block import Integer, Patterns
from trainer.chain.costs import Costs

if TYPE_CHECKING:
    from torch import nn


class Qat(Block):
    """Quantization-aware training: layers compute with rounded weights and inputs, as the export will.

    Gradients pass straight through the rounding. Evaluation always rounds, so it measures the export.

    Reference: Jacob et al. 2018, Quantization and Training of Neural Networks for Efficient
    Integer-Arithmetic-Only Inference, arXiv:1712.05877.
    """

    claims = (Phase.MODULE,)
    # The export quantizes last, after adapters are merged and weights are pruned.
    order = 1

    weight_bits: Integer = Field(default=8, ge=2, le=8)
    """The bits of a weight. Weights are quantized symmetrically."""
    activation_bits: Literal[8] | None = 8
    """The bits of a linear layer's input, with a range for each token. ``null`` quantizes only weights."""
    group_size: Integer | None = Field(default=None, ge=2)
    """How many consecutive inputs of a linear layer share a scale. By default each output has one."""
    begin_step: Integer = Field(default=0, ge=0)
    """The number of updates before training quantizes."""
    exclude: Patterns = ()
    """Patterns of layers and weights that stay in floating point."""

    def summary(self, count: int) -> str:
        """What the block does to ``count`` layers, for plans and logs."""
        groups = f" in groups of {self.group_size}" if self.group_size else ""
        inputs = f" and {self.activation_bits}-bit inputs" if self.activation_bits else ""
        start = f", from update {self.begin_step}" if self.begin_step else ""
        return f"{self.weight_bits}-bit weights{groups}{inputs} in {count} layers{start}"

    def _require_torchao(self) -> None:
        require("torchao", "qat", f"strategy.{self.name}")

    def forecast(self, costs: Costs) -> str | None:
        if costs.module is None:
            return None
        self._require_torchao()
        from trainer.blocks.qat.quantizing import targets_of

        targets, _ = targets_of(costs.module, self)
        # Backward keeps each layer's rounded weight.
        costs.block_state += sum(target.weight.nbytes for target in targets)
        return self.summary(len(targets))

    def start(self, site: Site) -> Runtime:
        self._require_torchao()
        from trainer.blocks.qat.runtime import QatRuntime

        return QatRuntime(self, site)

    def export(self, module: nn.Module) -> None:
        self._require_torchao()
        from trainer.blocks.qat.quantizing import quantize

        quantize(module, self)
