"""Gradient synchronization in 16 bits."""

from typing import Literal

from trainer.chain import Block, Phase, Runtime, Site
from trainer.chain.costs import Costs


class Fp16Allreduce(Block):
    """16-bit gradient all-reduce: averages gradients as DDP does, in half the bytes.

    Communication overlaps with the backward pass. Values are sent in 16 bits and summed in fp32.
    """

    claims = (Phase.EXCHANGE,)

    dtype: Literal["fp16", "bf16"] = "fp16"
    """The type that is sent. fp16 keeps 11 bits of each value and bf16 keeps 8. Neither overflows, because
    each tensor is scaled first."""

    @property
    def summary(self) -> str:
        """What the block does with these settings, for plans and logs."""
        return f"sends gradients as {self.dtype}"

    def forecast(self, costs: Costs) -> str:
        half_bytes = 2 * sum(values for values, _ in costs.trainable)
        costs.sent_per_step = costs.all_reduce(half_bytes)
        costs.buffers = half_bytes * (3 if costs.world_size == 2 else 2)
        return self.summary

    def start(self, site: Site) -> Runtime:
        from trainer.blocks.fp16_allreduce.runtime import HalfPrecisionAllReduce

        return HalfPrecisionAllReduce(self, site)
