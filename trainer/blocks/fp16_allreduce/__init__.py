"""Gradients in 16 bits on the wire."""

from typing import Literal

from trainer.chain import Block, Phase, Runtime, Site
from trainer.chain.costs import Costs


class Fp16Allreduce(Block):
    """Averages gradients as DDP does, during backward, in half the bytes."""

    claims = (Phase.EXCHANGE,)

    dtype: Literal["fp16", "bf16"] = "fp16"
    """fp16 keeps 11 bits of each value and bf16 keeps 8. Neither overflows: each tensor is scaled."""

    @property
    def summary(self) -> str:
        return f"sends gradients as {self.dtype}"

    def forecast(self, costs: Costs) -> str:
        wire = 2 * sum(values for values, _ in costs.trainable)
        costs.sent_per_step = costs.all_reduce(wire)
        costs.buffers = wire * (3 if costs.world_size == 2 else 2)
        return self.summary

    def start(self, site: Site) -> Runtime:
        from trainer.blocks.fp16_allreduce.runtime import HalvedExchange

        return HalvedExchange(self, site)
