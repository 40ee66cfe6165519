"""Pipeline parallelism for an unchanged ``training_step``.

Every stage runs the user's step on the same micro-batch, and so computes masks, positions and targets for
itself. ``layers`` makes it skip the layers before its own, receive their result, and leave the step after its
last layer. ``survey`` and ``balance`` choose the cuts, ``placement`` frees the other stages' weights,
``schedule`` and ``links`` run the passes, and ``check`` compares the split model with the whole one.
"""

from collections.abc import Mapping
from typing import Literal

from pydantic import Field

from trainer.chain import Block, Needs, Order, Phase, Runtime, Site, Split, Trait
from trainer.chain.block import Integer, Patterns
from trainer.chain.costs import Costs
from trainer.chain.distributed.stages import PIPELINE

# With this many micro-batches for each stage, the bubble is below a fifth of a step.
_MICRO_BATCHES_PER_STAGE = 4
_INTERLEAVED_PARTS = 2


class Pipeline(Block):
    """Pipeline parallelism: each rank holds consecutive layers, and micro-batches flow through the ranks.

    Weights outside the repeated layers, such as the embedding and the head, stay on every stage.

    Reference: Huang et al. 2019, GPipe, arXiv:1811.06965; Narayanan et al. 2021, Efficient Large-Scale
    Language Model Training on GPU Clusters Using Megatron-LM, arXiv:2104.04473.
    """

    claims = (Phase.MODULE, Phase.EXCHANGE)
    needs = Needs(automatic=True, one_evaluation=True)
    # After tensor parallelism, and before the sharding of what is left on a stage.
    order = Order.SPLIT - 1

    stages: Integer = Field(default=2, ge=1)
    """The number of ranks that share the layers of one replica."""
    micro_batches: Integer | None = Field(default=None, ge=1)
    """How many parts a batch is cut into, if it has that many rows. By default four for each stage."""
    schedule: Literal["1f1b", "gpipe", "interleaved"] = "1f1b"
    """``1f1b`` keeps the activations of at most ``stages`` micro-batches, and ``gpipe`` those of all.
    ``interleaved`` gives each rank two runs of layers, which halves the bubble and doubles the messages."""
    layers: Patterns = ()
    """Patterns of the modules to divide among the stages. By default the repeated layers."""

    @property
    def parts(self) -> int:
        """The number of runs of consecutive layers. Run ``i`` is on stage ``i % stages``."""
        return self.stages * (_INTERLEAVED_PARTS if self.schedule == "interleaved" else 1)

    def micro_batch_count(self, rows: int, fewest_rows: int = 1) -> int:
        """Returns how many micro-batches of at least ``fewest_rows`` a batch of ``rows`` is cut into."""
        return max(1, min(self.micro_batches or _MICRO_BATCHES_PER_STAGE * self.stages, rows // fewest_rows))

    def bubble(self, micro_batches: int) -> float:
        """Returns the share of a batch's time in which a stage waits, if all stages cost the same."""
        return (self.stages - 1) / (micro_batches * self.parts / self.stages + self.stages - 1)

    def splits(self) -> Split:
        return Split.WEIGHTS if self.stages > 1 else Split.NOTHING

    def mesh_axes(self) -> Mapping[str, int]:
        return {PIPELINE: self.stages}

    def exchange_axis(self) -> str:
        return PIPELINE

    def excludes(self) -> Mapping[str, str]:
        return {
            Trait.DISPATCH_MODE: "with these settings {other} plans the memory of one forward and backward "
            "pass of the whole model, and a stage overlaps the passes of several micro-batches"
        }

    def forecast(self, costs: Costs) -> str | None:
        if self.stages == 1 or costs.module is None:
            return None
        from trainer.blocks.pipeline.forecast import forecast

        return forecast(self, costs)

    def start(self, site: Site) -> Runtime:
        if self.stages == 1:
            return _OneStage()
        from trainer.blocks.pipeline.runtime import Stage

        return Stage(self, site)


class _OneStage(Runtime):
    """With a single stage there is nothing to split."""

    def describe(self) -> str:
        return "one stage, which holds the whole model and takes whole batches"
