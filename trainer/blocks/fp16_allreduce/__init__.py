"""Gradient synchronization in 16 bits."""

from collections.abc import Collection
from typing import Literal

from trainer.chain import Block, Phase, Runtime, Site, Trait
from trainer.chain.costs import Costs


class Fp16Allreduce(Block):
    """16-bit gradient all-reduce: averages gradients as DDP does, in half the bytes.

    Communication overlaps with the backward pass. Values are sent in 16 bits and summed in fp32.
    """

    claims = (Phase.EXCHANGE,)

    dtype: Literal["fp16", "bf16"] = "fp16"
    """The type that is sent. fp16 keeps 11 bits of each value and bf16 keeps 8. Neither overflows, because
    each tensor is scaled first."""

    def traits(self) -> Collection[str]:
        return {Trait.SYNCHRONIZES_SHARDS}

    @property
    def summary(self) -> str:
        """What the block does with these settings, for plans and logs."""
        return f"sends gradients as {self.dtype}"

    def forecast(self, costs: Costs) -> str:
        half_bytes = 2 * sum(values for values, _ in costs.trainable) / costs.shards
        costs.sent_between_replicas = costs.all_reduce(half_bytes)
        # They take the place of DDP's buffers, which a sharded run does not have.
        others = costs.buffers if costs.shards > 1 else 0
        costs.buffers = others + half_bytes * (3 if costs.replicas == 2 else 2)
        return self.summary

    def start(self, site: Site) -> Runtime:
        from trainer.blocks.fp16_allreduce.runtime import HalfPrecisionAllReduce

        return HalfPrecisionAllReduce(self, site)
