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
from trainer.chain.kernels import coefficients
from trainer.chain.lazy import torch
from trainer.chain.patterns import select_tensors
from trainer.chain.runtime import State

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer

_DTYPE = attrgetter("dtype")


class Ema(Block):
    """EMA: an exponential moving average of the weights, used for validation, test and prediction.

    After each update, s ← d·s + (1−d)·w, in fp32. With ``zero_debias``, s starts at zero and evaluation sees
    s / (1 − ∏d). That quotient is what is stored: it follows a ← a + (w − a)·(1−d) / (1 − ∏d).

    A frozen weight is its own average, so none is kept for it until it thaws.

    Buffers are averaged too, except those that derive from the weights, such as spectral norm's vectors.
    Evaluation fits those to the averaged weights, or uses their current values.

    Reference: Polyak and Juditsky 1992, Acceleration of Stochastic Approximation by Averaging.
    """

    claims = (Phase.AFTER_UPDATE,)
    order = Order.LAST
    fixed_on_resume = ("zero_debias", "begin_step")

    decay: Real = Field(default=0.999, ge=0, lt=1)
    """d: the weight of the old average in each update."""
    thres_steps: bool = False
    """Use min(decay, (1+n)/(10+n)) after n averaged updates, which forgets early weights faster."""
    zero_debias: bool = True
    """Start the average at zero and correct its bias, as Adam does. If false, start it at the weights."""
    begin_step: Integer = Field(default=0, ge=0)
    """The number of updates before the average starts. Until then, evaluation uses the current weights."""
    exclude: Patterns = ()
    """Patterns of parameters and buffers that are not averaged."""

    def traits(self) -> Collection[str]:
        return {Trait.AVERAGES_WEIGHTS}

    def excludes(self) -> Mapping[str, str]:
        return {Trait.AVERAGES_WEIGHTS: "both put their own average of the weights in place for evaluation"}

    def forecast(self, costs: Costs) -> None:
        costs.block_state += costs.weights - costs.frozen
        costs.saved_block_state += costs.weights - costs.frozen

    def start(self, site: Site) -> Runtime:
        return _MovingAverage(self, site)


class _TensorLists(NamedTuple):
    """One optimizer's tensors. They are cached, as listing small ones takes as long as averaging them."""

    averages: list[Tensor]
    dtypes: list[torch.dtype]
    weights: list[Tensor]
    distributed: bool
    buffers: list[str]
    frozen: list[str]
    fused: list[str]
    """The weights that a compiled kernel averages, which are not among ``weights``."""


def _lerp(average: Tensor, weight: Tensor, share: Tensor) -> None:
    """As a fused kernel, this makes no fp32 copy of a 16-bit weight."""
    average.lerp_(weight.to(average.dtype), share)


class _MovingAverage(Runtime):
    """Keeps the averages, and swaps them into the module for evaluation."""

    def __init__(self, settings: Ema, site: Site) -> None:
        from trainer.blocks._common.derived import Derived

        self.settings = settings
        self.site = site
        excluded = select_tensors(site.module, settings.exclude, settings.key("exclude"), buffers=True)
        self.excluded = excluded
        held = {name: weight for name, weight in site.weights.items() if not weight.is_meta}
        self.weights = {n: w for n, w in held.items() if n not in excluded and is_inexact(w)}
        self.statistics = Statistics(settings.name, site.module)
        self.derived = Derived(site, self.statistics)
        self.buffers = [name for name in self.statistics.locations if name not in excluded]
        self.not_averaged = {name for name in self.buffers if not self._current(name).isfinite().all()}
        """Buffers without a mean: masks and bounds that hold infinities, and those that changed shape."""
        if not self.weights and not self.buffers:
            raise Refused(
                f"{settings.key('exclude')} leaves nothing to average. Exclude less, or remove ema."
            )
        self.averages: dict[str, Tensor] = {}
        self.optimizers: list[Optimizer] = []
        # One entry for each optimizer: the tensors that follow its updates, how many it made, and ∏d.
        self.names_by_optimizer: list[list[str]] = []
        self.counts: list[int] = []
        self.products: list[float] = []
        self.lists: dict[int, _TensorLists] = {}

    def attach(self, optimizers: Sequence[Optimizer]) -> None:
        self.optimizers = list(optimizers)
        self.lists = {}
        owners = {p: i for i, o in enumerate(optimizers) for group in o.param_groups for p in group["params"]}
        self.names_by_optimizer = [[] for _ in optimizers]
        if optimizers:
            # Buffers, and weights that no optimizer holds, follow the first optimizer.
            for name in [*self.weights, *self.buffers]:
                self.names_by_optimizer[owners.get(self.weights.get(name), 0)].append(name)
        self.counts = [0] * len(optimizers)
        self.products = [1.0 if self.settings.zero_debias else 0.0] * len(optimizers)

    def _current(self, name: str) -> Any:
        return self.weights[name] if name in self.weights else self.statistics.get(name)

    def _drop_reshaped(self) -> None:
        """Stops averaging the buffers that were removed or have changed shape."""
        for name in self.buffers:
            current = self._current(name)
            if current is None or current.shape != self.averages.get(name, current).shape:
                self.not_averaged.add(name)
                self.averages.pop(name, None)

    def before_update(self, step: Step) -> None:
        self._drop_reshaped()
        if step.index < self.settings.begin_step:
            return
        index = self.optimizers.index(step.optimizer)
        # Once the lists are cached, all other weights have their averages.
        lists = self.lists.get(index)
        for name in [*lists.frozen, *lists.buffers] if lists else self.names_by_optimizer[index]:
            if name in self.averages or name in self.not_averaged:
                continue
            current = self._current(name)
            if name in self.weights:
                if not (current.requires_grad or name in step.params):
                    continue
                self.lists.pop(index, None)
            dtype = torch.promote_types(current.dtype, torch.float32)
            self.averages[name] = current.to(self.site.device, dtype, copy=True)

    def _pairs(self, index: int) -> tuple[list[Tensor], list[Tensor]]:
        """Returns this rank's shards of an optimizer's averages, and the current values in their dtypes."""
        if index not in self.lists:
            own = [name for name in self.names_by_optimizer[index] if name in self.weights]
            averaged = [name for name in own if name in self.averages]
            takes = self.site.kernels.takes
            names = [name for name in averaged if not takes(self.weights[name])]
            averages = [self.averages[name] for name in names]
            weights = [self.weights[name] for name in names]
            self.lists[index] = _TensorLists(
                [local(average) for average in averages],
                list(map(_DTYPE, averages)),
                weights,
                any(map(is_distributed, weights)),
                [name for name in self.names_by_optimizer[index] if name not in self.weights],
                [name for name in own if name not in self.averages],
                [name for name in averaged if takes(self.weights[name])],
            )
        averages, dtypes, current, distributed, buffers, *_ = self.lists[index]
        if distributed:
            current = list(map(local, current))
        if list(map(_DTYPE, current)) != dtypes:
            current = [weight.to(dtype) for weight, dtype in zip(current, dtypes, strict=True)]
        # Buffers may be replaced, so they are looked up. A parameter server averages them on the host.
        buffer_averages = {name: local(self.averages[name]) for name in buffers if name in self.averages}
        buffer_values = [local(self._current(name)).to(average) for name, average in buffer_averages.items()]
        return [*averages, *buffer_averages.values()], current + buffer_values

    def after_update(self, step: Step) -> None:
        if step.index < self.settings.begin_step:
            return
        index = self.optimizers.index(step.optimizer)
        averages, current = self._pairs(index)
        lists = self.lists[index]
        if not (averages or lists.frozen or lists.fused):
            return
        decay, count = self.settings.decay, self.counts[index]
        if self.settings.thres_steps:
            decay = min(decay, (1 + count) / (10 + count))
        self.counts[index] += 1
        self.products[index] *= decay
        share = (1 - decay) / (1 - self.products[index])
        if averages:
            torch._foreach_lerp_(averages, current, share)
        for name in lists.fused:
            average = local(self.averages[name])
            self.site.kernels.run(_lerp, [average, local(self.weights[name])], coefficients(average, share))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self._drop_reshaped()
        if not self.averages:
            yield
            return
        buffers = (self.statistics.get(name) for name in self.statistics.locations if name in self.excluded)
        survey = self.derived.survey(left_alone=list(buffers))
        current = {name: self._current(name) for name in self.averages}
        with torch.no_grad():
            # Masks are neither swapped nor restored, so pruning by a callback during evaluation is kept.
            originals = {
                name: tensor.clone() for name, tensor in current.items() if tensor not in survey.masks
            }
        with survey.restoring():
            try:
                names = [name for name, tensor in current.items() if tensor not in survey.not_averaged]
                self._write({name: self.averages[name] for name in names})
                survey.refit()
                yield
            finally:
                self._drop_reshaped()
                self._write({name: value for name, value in originals.items() if name in self.averages})

    def _write(self, values: dict[str, Tensor]) -> None:
        """Copies ``values`` into the module's tensors of those names."""
        if values:
            targets = [local(self._current(name)) for name in values]
            with torch.no_grad():
                torch._foreach_copy_(targets, [local(value) for value in values.values()])

    def describe(self) -> str:
        trained = sum(weight.requires_grad or name in self.averages for name, weight in self.weights.items())
        count = trained + len(self.buffers) - len(self.not_averaged)
        return f"averages {count} tensors with decay {self.settings.decay:g}"

    def state_dict(self) -> State:
        return {
            "averages": dict(self.averages),
            "counts": list(self.counts),
            "products": list(self.products),
            "unfit": sorted(self.not_averaged),
        }

    def _is_redundant(self, name: str, average: Tensor) -> bool:
        """Whether ``average`` merely repeats a frozen weight, as in the checkpoints of version 0.1.0."""
        weight = self.weights[name]
        # Ranks could disagree about their shards.
        if weight.requires_grad or is_distributed(weight):
            return False
        return average.equal(weight.to(average))

    def load_state_dict(self, state: State) -> None:
        self.not_averaged = set(state["unfit"]).intersection(self.buffers)
        self.lists = {}
        self.averages = {
            name: average.to(self.site.device, copy=True)
            for name, average in state["averages"].items()
            if name in self.buffers or (name in self.weights and not self._is_redundant(name, average))
        }
        if len(state["counts"]) == len(self.counts):
            self.counts = list(state["counts"])
            self.products = list(state["products"])
