"""When the ranks average, and what."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.blocks._common.averaging import differing
from trainer.blocks._common.derived import Derived
from trainer.blocks._common.sparse import make_usable
from trainer.blocks._common.tensors import Statistics, is_inexact, refuse_lazy
from trainer.blocks.localsgd import LocalSgd
from trainer.chain import Runtime, Site, Step
from trainer.chain.runtime import State


@dataclass
class _Rhythm:
    """One optimizer's averagings. It is the same on all ranks."""

    period: int
    last: int = 0
    count: int = 0
    first_loss: float | None = None
    top_rate: float = 0.0
    """Stands for the first rate, which a warm-up makes next to nothing."""


class Averaging(Runtime):
    def __init__(self, settings: LocalSgd, site: Site) -> None:
        refuse_lazy(settings.name, site.weights.items())
        self.settings, self.site = settings, site
        self.statistics = Statistics(settings.name, site.module)
        self.derived = Derived(site, self.statistics)
        self.optimizers: list[Optimizer] = []
        self.rhythms: list[_Rhythm] = []
        self.told_of_loss = False

    def attach(self, optimizers: Sequence[Optimizer]) -> None:
        self.optimizers = list(optimizers)
        self.rhythms = [_Rhythm(self.settings.k_steps) for _ in optimizers]

    def exchange(self, step: Step) -> None:
        make_usable(step.optimizer)

    def after_update(self, step: Step) -> None:
        settings, done = self.settings, step.index + 1
        rhythm = self.rhythms[self.optimizers.index(step.optimizer)]
        period = rhythm.period if settings.adaptive else settings.k_steps
        due = done <= settings.begin_step or done - rhythm.last >= period
        if settings.adaptive:
            self._adapt(rhythm, step, due and done > settings.begin_step)
        if due:
            rhythm.last, rhythm.count = done, rhythm.count + 1
            self.derived.average_(differing(self._following(step.optimizer), self.site.ranks))

    def _adapt(self, rhythm: _Rhythm, step: Step, due: bool) -> None:
        rate = max(float(group.get("lr") or 0) for group in step.optimizer.param_groups)
        rhythm.top_rate = max(rhythm.top_rate, rate)
        if rhythm.first_loss is not None and not due:
            return
        total, count = self.site.ranks.all_reduce_numbers(
            [0, 0] if step.loss is None else [float(step.loss), 1]
        )
        if not count:
            return
        loss = total / count
        if rhythm.first_loss is None:
            rhythm.first_loss = loss
        if not (0 < rhythm.first_loss < math.inf and 0 <= loss < math.inf):
            if not self.told_of_loss:
                self.told_of_loss = True
                self.site.say(
                    f"{self.settings.key('adaptive')} needs a positive loss, and had {rhythm.first_loss:g} "
                    f"at first and {loss:g} now. Meanwhile k stays at {rhythm.period}."
                )
        elif due and rate > 0:
            rhythm.period = self.settings.adapted(loss / rhythm.first_loss, rate / rhythm.top_rate)

    def _following(self, optimizer: Optimizer | None) -> list[Tensor]:
        """The optimizer's tensors, or all. The first optimizer has those of none too, and the buffers."""
        owners = {p: o for o in self.optimizers for group in o.param_groups for p in group["params"]}
        tensors = [t for t in (*self.site.weights.values(), *self.statistics.tensors()) if is_inexact(t)]
        return [t for t in tensors if optimizer is None or owners.get(t, self.optimizers[0]) is optimizer]

    @contextmanager
    def averaged_model(self) -> Iterator[None]:
        survey = self.derived.survey()
        with torch.no_grad():
            tensors = differing(self._following(None), self.site.ranks)
            own = [tensor.clone() for tensor in tensors]
        with survey.restoring():
            self.derived.average_(tensors)
            survey.refit()
            try:
                yield
            finally:
                with torch.no_grad():
                    for tensor, value in zip(tensors, own, strict=True):
                        if tensor.shape == value.shape:
                            tensor.copy_(value)

    def describe(self) -> str:
        return self.settings.summary

    def metrics(self) -> Mapping[str, float | Tensor]:
        period = self.rhythms[0].period if self.settings.adaptive else self.settings.k_steps
        return {"localsgd_k_steps": period, "localsgd_averagings": self.rhythms[0].count}

    def state_dict(self) -> State:
        return {"rhythms": [asdict(rhythm) for rhythm in self.rhythms]}

    def load_state_dict(self, state: State) -> None:
        if len(state["rhythms"]) == len(self.rhythms):
            self.rhythms = [_Rhythm(**saved) for saved in state["rhythms"]]
            for rhythm in self.rhythms:
                adapted = rhythm.first_loss is not None
                rhythm.period = min(rhythm.period, self.settings.cap) if adapted else self.settings.k_steps
