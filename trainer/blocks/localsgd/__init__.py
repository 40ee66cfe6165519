"""Local SGD, with a fixed or an adaptive averaging period."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Self

from pydantic import Field, model_validator

from trainer.chain import Block, Needs, Order, Pace, Phase, Runtime, Site, Trait
from trainer.chain.block import Integer
from trainer.chain.costs import Costs

_DEFAULT_MAX_K_STEPS = 16


class LocalSgd(Block):
    """Local SGD: each rank trains its own replica, and the ranks average weights every k updates.

    Optimizer state stays on each rank. Evaluation and checkpoints use the average of the replicas.

    References: Stich 2019, Local SGD Converges Fast and Communicates Little, arXiv:1805.09767. The adaptive
    period is AdaComm, from Wang and Joshi 2019, arXiv:1810.08313.
    """

    name = "localsgd"
    claims = (Phase.EXCHANGE, Phase.AFTER_UPDATE)
    pace = Pace.APART
    # LBFGS would take the jump to the average for a step of its own, and learn a false curvature.
    needs = Needs(one_evaluation=True)
    # It averages before other after-update blocks, such as ema, read the weights.
    order = Order.WRAP

    k_steps: Integer = Field(default=4, ge=1)
    """The number of updates between averagings. With ``adaptive``, its initial value."""
    begin_step: Integer = Field(default=1, ge=0)
    """The ranks average after every update up to this one."""
    adaptive: bool = False
    """Choose k anew at each averaging, from the loss and the learning rate."""
    max_k_steps: Integer | None = Field(default=None, ge=1)
    """The upper limit of an adaptive k. By default 16, or ``k_steps`` if that is more."""

    @model_validator(mode="after")
    def _check_max_k_steps(self) -> Self:
        if self.max_k_steps is not None and not self.adaptive:
            raise ValueError("max_k_steps would have no effect. Set adaptive=true, or remove it")
        if self.cap < self.k_steps:
            raise ValueError(f"max_k_steps={self.cap} is below k_steps={self.k_steps}. Raise it")
        return self

    @property
    def cap(self) -> int:
        """The upper limit of an adaptive k."""
        return self.max_k_steps or max(_DEFAULT_MAX_K_STEPS, self.k_steps)

    def adapted(self, loss_ratio: float, lr_ratio: float) -> int:
        """Returns k = ⌈k₀·√((F/F₀)·(lr₀/lr))⌉, limited to between 1 and ``cap``. F is the loss."""
        return max(1, math.ceil(min(self.cap, self.k_steps * math.sqrt(loss_ratio / lr_ratio))))

    def traits(self) -> Collection[str]:
        return {Trait.SYNCHRONIZES_SHARDS}

    def requirements(self) -> Needs:
        # Under manual optimization, no loss is known to belong to an update.
        return replace(self.needs, automatic=self.adaptive)

    @property
    def summary(self) -> str:
        """What the block does with these settings, for plans and logs."""
        adapting = f" at first, then every 1 to {self.cap}" if self.adaptive else ""
        return f"averages the weights every {self.k_steps} updates{adapting}"

    def forecast(self, costs: Costs) -> str:
        costs.sent_between_replicas /= self.k_steps
        return self.summary

    def start(self, site: Site) -> Runtime:
        from trainer.blocks.localsgd.runtime import LocalSgdRuntime

        return LocalSgdRuntime(self, site)
