"""Local SGD (Stich 2019, arXiv:1805.09767), and AdaComm (Wang and Joshi 2019, arXiv:1810.08313)."""

import math
from dataclasses import replace
from typing import Self

from pydantic import Field, model_validator

from trainer.chain import Block, Needs, Pace, Phase, Runtime, Site
from trainer.chain.block import Integer
from trainer.chain.costs import Costs

_USUAL_CAP = 16


class LocalSgd(Block):
    """Each rank steps on its own gradients, and the ranks average their weights every k updates."""

    name = "localsgd"
    claims = (Phase.EXCHANGE, Phase.AFTER_UPDATE)
    pace = Pace.APART
    # LBFGS would take the jump to the average for a step of its own, and learn a false curvature.
    needs = Needs(one_evaluation=True)
    order = 10

    k_steps: Integer = Field(default=4, ge=1)
    """Updates between averagings. Under ``adaptive``, the first such number."""
    begin_step: Integer = Field(default=1, ge=0)
    """The ranks average after every update up to this one."""
    adaptive: bool = False
    """Choose k anew at each averaging, from the loss and the rate."""
    max_k_steps: Integer | None = Field(default=None, ge=1)
    """The cap on an adaptive k. By default 16, or ``k_steps`` if that is more."""

    @model_validator(mode="after")
    def _cap_has_a_meaning(self) -> Self:
        if self.max_k_steps is not None and not self.adaptive:
            raise ValueError("max_k_steps would have no effect. Set adaptive=true, or remove it")
        if self.cap < self.k_steps:
            raise ValueError(f"max_k_steps={self.cap} is below k_steps={self.k_steps}. Raise it")
        return self

    @property
    def cap(self) -> int:
        return self.max_k_steps or max(_USUAL_CAP, self.k_steps)

    def adapted(self, loss_ratio: float, rate_ratio: float) -> int:
        """k = ⌈k₀·√((F/F₀)·(lr₀/lr))⌉, between 1 and the cap."""
        return max(1, math.ceil(min(self.cap, self.k_steps * math.sqrt(loss_ratio / rate_ratio))))

    def requirements(self) -> Needs:
        # Under manual optimization, no loss is known to belong to an update.
        return replace(self.needs, automatic=self.adaptive)

    @property
    def summary(self) -> str:
        adapting = f" at first, then every 1 to {self.cap}" if self.adaptive else ""
        return f"averages the weights every {self.k_steps} updates{adapting}"

    def forecast(self, costs: Costs) -> str:
        costs.sent_per_step /= self.k_steps
        return self.summary

    def start(self, site: Site) -> Runtime:
        from trainer.blocks.localsgd.runtime import Averaging

        return Averaging(self, site)
