"""Activation recomputation (Chen et al. 2016, arXiv:1604.06174)."""

from typing import Any

from pydantic import field_validator

from trainer.chain import Block, Phase, Runtime, Site
from trainer.chain.block import Patterns


class Recompute(Block):
    """Keeps only the inputs of chosen modules, and runs them again in backward."""

    claims = (Phase.MODULE,)
    order = 10

    checkpoints: Patterns = ()
    """The modules to run again. Empty finds the model's repeated layers."""
    budget: None = None
    offload: None = None

    @field_validator("budget", "offload", mode="before")
    @classmethod
    def _reserved(cls, value: Any) -> None:
        if value is not None:
            raise ValueError(
                "this version does not offer it; choose layers with strategy.recompute.checkpoints"
            )

    def start(self, site: Site) -> Runtime:
        from trainer.blocks.recompute.runtime import Recomputing

        return Recomputing(self, site)
