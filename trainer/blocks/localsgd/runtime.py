"""Local SGD's runtime: decides when the ranks average their weights, and averages them."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from trainer.blocks._common.averaging import averaged, differing
from trainer.blocks._common.derived import Derived
from trainer.blocks._common.sparse import make_usable
from trainer.blocks._common.tensors import Statistics, is_inexact, refuse_lazy
from trainer.blocks.localsgd import LocalSgd
from trainer.chain import Runtime, Site, Step
from trainer.chain.runtime import State


@dataclass
class _Schedule:
    """When one optimizer's weights are averaged. It is the same on all ranks, and saved field by field."""

    period: int
    """The adaptive k."""
    last: int = 0
    """The number of updates at the last averaging."""
    count: int = 0
    """The number of averagings so far."""
    first_loss: float | None = None
    top_rate: float = 0.0
    """The highest learning rate so far. It serves as the initial one, which a warm-up makes almost zero."""


class LocalSgdRuntime(Runtime):
    """Leaves each rank its own gradients, and averages the weights and buffers every k updates."""

    def __init__(self, settings: LocalSgd, site: Site) -> None:
        refuse_lazy(settings.name, site.weights.items())
        self.settings = settings
        self.site = site
        self.statistics = Statistics(settings.name, site.module)
        self.derived = Derived(site, self.statistics)
        self.optimizers: list[Optimizer] = []
        self.schedules: list[_Schedule] = []
        self.warned_of_loss = False

    def attach(self, optimizers: Sequence[Optimizer]) -> None:
        self.optimizers = list(optimizers)
        self.schedules = [_Schedule(self.settings.k_steps) for _ in optimizers]

    def exchange(self, step: Step) -> None:
        make_usable(step.optimizer)

    def after_update(self, step: Step) -> None:
        settings = self.settings
        done = step.index + 1
        schedule = self.schedules[self.optimizers.index(step.optimizer)]
        period = schedule.period if settings.adaptive else settings.k_steps
        due = done <= settings.begin_step or done - schedule.last >= period
        if settings.adaptive:
            self._adapt(schedule, step, due and done > settings.begin_step)
        if due:
            schedule.last = done
            schedule.count += 1
            self.derived.average_(differing(self._tensors_of(step.optimizer), self.site.ranks))

    def _adapt(self, schedule: _Schedule, step: Step, due: bool) -> None:
        """Records the initial loss and, if an averaging is ``due``, chooses the next period."""
        lr = max(float(group.get("lr") or 0) for group in step.optimizer.param_groups)
        schedule.top_rate = max(schedule.top_rate, lr)
        if schedule.first_loss is not None and not due:
            return
        # All ranks that hold parts of one replica must choose the same period.
        total, count = self.site.world.all_reduce_numbers(
            [0, 0] if step.loss is None else [float(step.loss), 1]
        )
        if not count:
            return
        loss = total / count
        if schedule.first_loss is None:
            schedule.first_loss = loss
        if not (0 < schedule.first_loss < math.inf and 0 <= loss < math.inf):
            if not self.warned_of_loss:
                self.warned_of_loss = True
                self.site.say(
                    f"{self.settings.key('adaptive')} needs a positive loss, and had {schedule.first_loss:g} "
                    f"at first and {loss:g} now. Meanwhile k stays at {schedule.period}."
                )
        elif due and lr > 0:
            schedule.period = self.settings.adapted(loss / schedule.first_loss, lr / schedule.top_rate)

    def _tensors_of(self, optimizer: Optimizer | None) -> list[Tensor]:
        """Returns the tensors to average after an update by ``optimizer``, or all of them for None.

        Buffers, and weights that no optimizer holds, go with the first optimizer.
        """
        owners = {p: o for o in self.optimizers for group in o.param_groups for p in group["params"]}
        held = (t for t in (*self.site.weights.values(), *self.statistics.tensors()) if not t.is_meta)
        tensors = [t for t in held if is_inexact(t)]
        return [t for t in tensors if optimizer is None or owners.get(t, self.optimizers[0]) is optimizer]

    def averaged_model(self) -> AbstractContextManager[Any]:
        return averaged(self._tensors_of(None), self.derived, self.site.ranks)

    def describe(self) -> str:
        return self.settings.summary

    def metrics(self) -> Mapping[str, float | Tensor]:
        period = self.schedules[0].period if self.settings.adaptive else self.settings.k_steps
        return {"localsgd_k_steps": period, "localsgd_averagings": self.schedules[0].count}

    def state_dict(self) -> State:
        return {"rhythms": [asdict(schedule) for schedule in self.schedules]}

    def load_state_dict(self, state: State) -> None:
        if len(state["rhythms"]) == len(self.schedules):
            self.schedules = [_Schedule(**saved) for saved in state["rhythms"]]
            for schedule in self.schedules:
                adapted = schedule.first_loss is not None
                schedule.period = (
                    min(schedule.period, self.settings.cap) if adapted else self.settings.k_steps
                )
