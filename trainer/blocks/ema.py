"""An exponential moving average of the weights, for evaluation."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import Field

from trainer.blocks._common.tensors import Statistics, is_inexact
from trainer.chain import Block, Order, Phase, Refused, Runtime, Site, Step, Trait
from trainer.chain.block import Integer, Patterns, Real
from trainer.chain.costs import Costs
from trainer.chain.distributed.dtensor import is_distributed, local
from trainer.chain.lazy import torch
from trainer.chain.patterns import select_tensors
from trainer.chain.runtime import State

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer

_DTYPE = attrgetter("dtype")


class Ema(Block):
    """An fp32 average of the weights that validation, test and prediction use.

    s ← d·s + (1−d)·w after each update. With ``zero_debias``, s starts at zero and evaluation sees
    s / (1 − ∏d). That quotient is what is stored: it follows a ← a + (w − a)·(1−d) / (1 − ∏d).

    Buffers are averaged too, but for those that derive from the weights, such as spectral norm's vectors.
    Evaluation fits those to the averaged weights, or takes them live.
    """

    claims = (Phase.AFTER_UPDATE,)
    order = Order.LAST
    fixed_on_resume = ("zero_debias", "begin_step")

    decay: Real = Field(default=0.999, ge=0, lt=1)
    thres_steps: bool = False
    """Use min(decay, (1+n)/(10+n)) after n averaged updates, which forgets early weights faster."""
    zero_debias: bool = True
    """Start from zero and correct for it; otherwise start from the weights."""
    begin_step: Integer = Field(default=0, ge=0)
    """Updates to leave out. Until the average starts, evaluation sees the live weights."""
    exclude: Patterns = ()
    """Parameters and buffers that evaluation takes live."""

    def traits(self) -> Collection[str]:
        return {Trait.AVERAGES_WEIGHTS}

    def excludes(self) -> Mapping[str, str]:
        return {Trait.AVERAGES_WEIGHTS: "both put their own average of the weights in place for evaluation"}

    def forecast(self, costs: Costs) -> None:
        costs.block_state += costs.weights
        costs.saved_block_state += costs.weights

    def start(self, site: Site) -> Runtime:
        return _Averaging(self, site)


class _Lists(NamedTuple):
    """What one optimizer's updates move, gathered once: on small tensors that takes as long as the update."""

    averages: list[Tensor]
    dtypes: list[torch.dtype]
    weights: list[Tensor]
    distributed: bool
    buffers: list[str]


class _Averaging(Runtime):
    def __init__(self, settings: Ema, site: Site) -> None:
        from trainer.blocks._common.derived import Derived

        self.settings, self.site = settings, site
        self.excluded = excluded = select_tensors(
            site.module, settings.exclude, settings.key("exclude"), buffers=True
        )
        self.weights = {n: w for n, w in site.weights.items() if n not in excluded and is_inexact(w)}
        self.statistics = Statistics(settings.name, site.module)
        self.derived = Derived(site, self.statistics)
        self.buffers = [name for name in self.statistics.places if name not in excluded]
        # Buffers that have no mean: masks and bounds that held infinities, and those that changed shape.
        self.unfit = {name for name in self.buffers if not self._live(name).isfinite().all()}
        if not self.weights and not self.buffers:
            raise Refused(
                f"{settings.key('exclude')} leaves nothing to average. Exclude less, or remove ema."
            )
        self.averages: dict[str, Tensor] = {}
        self.optimizers: list[Optimizer] = []
        # One entry for each optimizer: the tensors that follow its updates, how many it made, and ∏d.
        self.followers: list[list[str]] = []
        self.counts: list[int] = []
        self.products: list[float] = []
        self.lists: dict[int, _Lists] = {}

    def attach(self, optimizers: Sequence[Optimizer]) -> None:
        self.optimizers, self.lists = list(optimizers), {}
        owners = {p: i for i, o in enumerate(optimizers) for group in o.param_groups for p in group["params"]}
        self.followers = [[] for _ in optimizers]
        if optimizers:
            for name in [*self.weights, *self.buffers]:
                self.followers[owners.get(self.weights.get(name), 0)].append(name)
        self.counts = [0] * len(optimizers)
        self.products = [1.0 if self.settings.zero_debias else 0.0] * len(optimizers)

    def _live(self, name: str) -> Any:
        return self.weights[name] if name in self.weights else self.statistics.get(name)

    def _drop_reshaped(self) -> None:
        for name in self.buffers:
            live = self._live(name)
            if live is None or live.shape != self.averages.get(name, live).shape:
                self.unfit.add(name)
                self.averages.pop(name, None)

    def before_update(self, step: Step) -> None:
        self._drop_reshaped()
        if step.index < self.settings.begin_step:
            return
        track = self.optimizers.index(step.optimizer)
        for name in self.lists[track].buffers if track in self.lists else self.followers[track]:
            if name not in self.averages and name not in self.unfit:
                live = self._live(name)
                dtype = torch.promote_types(live.dtype, torch.float32)
                self.averages[name] = live.to(self.site.device, dtype, copy=True)

    def _pairs(self, track: int) -> tuple[list[Tensor], list[Tensor]]:
        """This rank's parts of an optimizer's averages, and of what they follow in the same types."""
        if track not in self.lists:
            names = [name for name in self.followers[track] if name in self.weights]
            averages, weights = [self.averages[n] for n in names], [self.weights[n] for n in names]
            self.lists[track] = _Lists(
                [local(average) for average in averages],
                list(map(_DTYPE, averages)),
                weights,
                any(map(is_distributed, weights)),
                [name for name in self.followers[track] if name not in self.weights],
            )
        averages, dtypes, live, distributed, buffers = self.lists[track]
        live = list(map(local, live)) if distributed else live
        if list(map(_DTYPE, live)) != dtypes:
            live = [weight.to(dtype) for weight, dtype in zip(live, dtypes, strict=True)]
        # Buffers may be replaced, so they are looked up. A parameter server averages them on the host.
        held = {name: local(self.averages[name]) for name in buffers if name in self.averages}
        return [*averages, *held.values()], live + [local(self._live(n)).to(a) for n, a in held.items()]

    def after_update(self, step: Step) -> None:
        if step.index < self.settings.begin_step:
            return
        track = self.optimizers.index(step.optimizer)
        averages, live = self._pairs(track)
        if not averages:
            return
        decay, count = self.settings.decay, self.counts[track]
        if self.settings.thres_steps:
            decay = min(decay, (1 + count) / (10 + count))
        self.counts[track] += 1
        self.products[track] *= decay
        torch._foreach_lerp_(averages, live, (1 - decay) / (1 - self.products[track]))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self._drop_reshaped()
        if not self.averages:
            yield
            return
        buffers = (self.statistics.get(name) for name in self.statistics.places if name in self.excluded)
        survey = self.derived.survey(left_alone=list(buffers))
        live = {name: self._live(name) for name in self.averages}
        with torch.no_grad():
            # A mask is never written, so one that a callback prunes further meanwhile stays as it is then.
            kept = {name: tensor.clone() for name, tensor in live.items() if tensor not in survey.masks}
        with survey.restoring():
            try:
                self._write({name: self.averages[name] for name in live if live[name] not in survey.meanless})
                survey.refit()
                yield
            finally:
                self._drop_reshaped()
                self._write({name: value for name, value in kept.items() if name in self.averages})

    def _write(self, values: dict[str, Tensor]) -> None:
        if values:
            with torch.no_grad():
                torch._foreach_copy_(
                    [local(self._live(n)) for n in values], list(map(local, values.values()))
                )

    def describe(self) -> str:
        count = len(self.weights) + len(self.buffers) - len(self.unfit)
        return f"averages {count} tensors with decay {self.settings.decay:g}"

    def state_dict(self) -> State:
        return {
            "averages": dict(self.averages),
            "counts": list(self.counts),
            "products": list(self.products),
            "unfit": sorted(self.unfit),
        }

    def load_state_dict(self, state: State) -> None:
        self.unfit, self.lists = set(state["unfit"]).intersection(self.buffers), {}
        self.averages = {
            name: average.to(self.site.device, copy=True)
            for name, average in state["averages"].items()
            if name in self.weights or name in self.buffers
        }
        if len(state["counts"]) == len(self.counts):
            self.counts, self.products = list(state["counts"]), list(state["products"])
