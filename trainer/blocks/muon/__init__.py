"""Muon: momentum that is orthogonalized by a Newton-Schulz iteration.

``selection`` chooses the matrices, ``optimizer`` makes the step, ``newton_schulz`` holds the iteration, and
``team`` spreads it over the ranks.
"""

from typing import Literal

from pydantic import Field

from trainer.chain import Block, Needs, Phase, Runtime, Site
from trainer.chain.block import Integer, Patterns, Real
from trainer.chain.costs import Costs


class Muon(Block):
    """Muon: hidden matrices and convolutions step along their orthogonalized momentum.

    It replaces AdamW or Adam, and keeps that optimizer's learning rate, weight decay, parameter groups and
    schedulers. Embeddings, output heads and vectors keep its update too.

    References: Jordan et al. 2024, Muon: An optimizer for hidden layers in neural networks. For the scale,
    Liu et al. 2025, Muon is Scalable for LLM Training, arXiv:2502.16982.
    """

    claims = (Phase.UPDATE,)
    needs = Needs(rules=("adamw", "adam"), without_options=("amsgrad", "maximize", "differentiable"))
    rule = "muon"
    fixed_on_resume = ("exclude",)

    momentum: Real = Field(default=0.95, ge=0, lt=1)
    """The weight of the old momentum in each update."""
    nesterov: bool = True
    """Use Nesterov momentum."""
    ns_steps: Integer = Field(default=5, ge=1)
    """The number of Newton-Schulz iterations."""
    lr_scale: Real = Field(default=2, gt=0)
    """A matrix steps by the learning rate · lr_scale · 0.2·√max(rows, columns)."""
    exclude: Patterns = ()
    """Patterns of further tensors that keep the optimizer's own update."""
    dtype: Literal["auto", "bf16", "fp32"] = "auto"
    """The type of the iteration. ``auto`` is bf16 where the hardware computes in it."""

    def forecast(self, costs: Costs) -> str | None:
        if costs.module is None:
            return None
        from trainer.blocks.muon.runtime import forecast

        return forecast(self, costs, costs.module)

    def start(self, site: Site) -> Runtime:
        from trainer.blocks.muon.runtime import MuonRuntime

        return MuonRuntime(self, site)
