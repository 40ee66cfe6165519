"""A started chain: calls its blocks' hooks in the fixed order of a step."""

import difflib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.chain.accumulation import AccumulationWindow
from trainer.chain.asynchronous.dispatcher import Ask, Turn
from trainer.chain.block import Block, Pace, Phase, Split
from trainer.chain.distributed.group import Ranks
from trainer.chain.distributed.timer import DeviceTimer
from trainer.chain.errors import Problems, Refused
from trainer.chain.optimizer_modes import OptimizerModes
from trainer.chain.optimizers import add_l1
from trainer.chain.resolve import Plan
from trainer.chain.runtime import Runtime, Site, Step

HOOKS = {
    Phase.PRECISION: (
        "forward_context",
        "begin_compute",
        "end_compute",
        "loss_scale",
        "unscale",
        "after_overflow_check",
    ),
    Phase.ACCUMULATE: ("window",),
    Phase.EXCHANGE: (
        *("compressed", "exchange", "before_backward", "after_backward", "averaged_model"),
        *("begin_async", "next_step", "pull_weights", "gather", "end_async"),
    ),
    Phase.GRADIENT: ("transform",),
    Phase.UPDATE: ("replace_optimizer",),
    Phase.AFTER_UPDATE: ("after_update",),
}
"""The hooks of ``Runtime`` that run only for the holders of a phase."""


class Chain:
    def __init__(self, plan: Plan, site: Site, problems: Problems) -> None:
        """Starts every block. What they refuse is added to ``problems``."""
        self.plan, self.site = plan, site
        self.runtimes: dict[str, Runtime] = {}
        for block in plan.blocks:
            with problems.collect():
                if block.name not in self.runtimes:
                    self.runtimes[block.name] = _start(block, site)
                    _check_claims(block, self.runtimes[block.name])
        self._holders = {
            phase: [self.runtimes[block.name] for block in plan.holders(phase) if block.name in self.runtimes]
            for phase in Phase
        }
        self.precision = self.holder(Phase.PRECISION)
        self.batches_per_update, average = self.holder(Phase.ACCUMULATE).window()
        self.exchange, self.pace = self.holder(Phase.EXCHANGE), plan.pace
        self.exchange_name = next((block.name for block in plan.holders(Phase.EXCHANGE)), "")
        self.exchange_timer = DeviceTimer(site.device)
        """The time that steps have spent in the exchange, apart from what backward has hidden."""
        mixed = any(block.splits() == Split.WEIGHTS for block in plan.blocks)
        self.lets_ranks_skip = self.exchanges and not mixed
        """Whether a rank may go without a backward pass while the others make one."""
        partners = site.ranks if self.pace is Pace.TOGETHER else Ranks()
        self.window = AccumulationWindow(partners, average, mixed, self.lets_ranks_skip)
        self._followers = [
            (block, self.runtimes[block.name])
            for block in plan.holders(Phase.AFTER_UPDATE)
            if self.pace is Pace.FREE and self.runtimes.get(block.name, self.exchange) is not self.exchange
        ]
        self.optimizers: list[Optimizer] = []
        self.updates: list[int] = []
        """Real updates so far, for each optimizer."""
        self.modes = OptimizerModes(site)
        self._names = {weight: name for name, weight in site.weights.items()}

    def holder(self, phase: Phase) -> Runtime:
        """The holder of a one-holder phase, or a runtime that does nothing."""
        return next(iter(self._holders[phase]), Runtime())

    @property
    def exchanges(self) -> bool:
        """Whether a block takes the place of DDP."""
        return bool(self._holders[Phase.EXCHANGE])

    def attach(self, optimizers: Sequence[Optimizer], problems: Problems) -> None:
        self.optimizers, self.updates = list(optimizers), [0] * len(optimizers)
        for runtime in self.runtimes.values():
            with problems.collect():
                runtime.attach(optimizers)

    def around_step(self, run: Callable[[], Any]) -> Any:
        for runtime in self.runtimes.values():
            if type(runtime).around_step is not Runtime.around_step:
                run = partial(runtime.around_step, run)
        return run()

    def after_batches(self) -> None:
        for runtime in self.runtimes.values():
            runtime.after_batches()

    def begin_step(self, optimizer: Optimizer, loss: Tensor | None = None) -> Step:
        params = {
            self._names.get(param) or f"unnamed.{row}.{column}": param
            for row, group in enumerate(optimizer.param_groups)
            for column, param in enumerate(group["params"])
            if param.requires_grad or param.grad is not None
        }
        return Step(optimizer, self.updates[self.optimizers.index(optimizer)], params, loss=loss)

    def prepare_update(self, step: Step, inspect_gradients: Callable[[], None]) -> bool:
        """Everything between backward and the optimizer's arithmetic. False if the step overflowed."""
        with torch.no_grad():
            overflow = self.precision.unscale(step)
        inspect_gradients()
        with torch.no_grad():
            # The ranks agree before the exchange, so that it never has anything to take back.
            if overflow is not None:
                overflowed = bool(
                    overflow if self.pace is Pace.FREE else self.site.ranks.all_reduce_(overflow)
                )
                self.precision.after_overflow_check(step, overflowed)
                if overflowed:
                    return False
            exchange = self.exchange
            compressed = {name: step.params[name] for name in exchange.compressed(step)}
            if compressed:
                self._transform(replace(step, params=compressed, local=True))
            self._run(exchange, exchange.exchange, step)
            self._transform(
                replace(step, params={n: p for n, p in step.params.items() if n not in compressed})
            )
            for runtime in reversed(self.runtimes.values()):
                self._run(runtime, runtime.before_update, step)
        return True

    def _run(self, runtime: Runtime, hook: Callable[..., Any], *args: Any) -> Any:
        if runtime is self.exchange and self.exchanges:
            with self.exchange_timer.running():
                return hook(*args)
        return None if any(runtime is follower for _, follower in self._followers) else hook(*args)

    @torch.no_grad()
    def after_backward(self) -> None:
        self._run(self.exchange, self.exchange.after_backward)

    @torch.no_grad()
    def begin_async(self, step: int) -> None:
        self.exchange.begin_async(step, self.updates[0], self._followers)

    def next_step(self, ask: Ask) -> Turn:
        return self._run(self.exchange, self.exchange.next_step, ask)

    @torch.no_grad()
    def pull_weights(self) -> None:
        if self._run(self.exchange, self.exchange.pull_weights):
            self.weights_changed()

    def gather(self, saving: bool) -> None:
        if self.pace is Pace.FREE:
            # What is made here outlasts a validation.
            with torch.inference_mode(False), torch.no_grad():
                self.exchange.gather(saving)
                self.weights_changed()

    def averaged_model(self) -> AbstractContextManager[Any]:
        return self.exchange.averaged_model()

    def _transform(self, step: Step) -> None:
        for runtime in self._holders[Phase.GRADIENT]:
            runtime.transform(step)
        add_l1(step.optimizer, step.params.values())

    @torch.no_grad()
    def finish_update(self, step: Step) -> None:
        for runtime in self._holders[Phase.AFTER_UPDATE]:
            self._run(runtime, runtime.after_update, step)
        self.weights_changed()
        self.updates[self.optimizers.index(step.optimizer)] += 1

    @torch.no_grad()
    def weights_changed(self) -> None:
        for runtime in self.runtimes.values():
            runtime.weights_changed()

    @contextmanager
    def evaluating(self, live: bool = False) -> Iterator[None]:
        """Inside, the module holds the weights to evaluate. With ``live``, no block puts in an average."""
        self.gather(saving=False)
        runtimes = list(self.runtimes.values())
        if live:
            # These two say how the weights are held, and not which weights they are.
            runtimes = [runtime for runtime in runtimes if runtime in (self.precision, self.exchange)]
        with ExitStack() as stack:
            stack.callback(self.weights_changed)
            stack.enter_context(self.in_eval_mode())
            for runtime in runtimes:
                stack.enter_context(runtime.evaluating())
            # Last, so that it is the ranks' moving averages, say, that are brought together.
            stack.enter_context(self.averaged_model())
            self.weights_changed()
            yield

    @contextmanager
    def in_eval_mode(self, training_weights: dict[str, Tensor] | None = None) -> Iterator[None]:
        """Inside, optimizers that have an eval mode are in it."""
        if not self.modes.optimizers:
            yield
            return
        with ExitStack() as stack:
            stack.callback(self.weights_changed)
            stack.enter_context(self.modes.evaluating(training_weights))
            self.weights_changed()
            yield

    def metrics(self) -> dict[str, float | Tensor]:
        return {
            name: value for runtime in self.runtimes.values() for name, value in runtime.metrics().items()
        }

    def describe(self) -> list[str]:
        """One line for each block."""
        width = max(map(len, self.runtimes), default=0)
        return [f"{name:<{width}}  {runtime.describe()}".rstrip() for name, runtime in self.runtimes.items()]

    def close(self) -> None:
        for runtime in reversed(self.runtimes.values()):
            runtime.close()


def _start(block: Block, site: Site) -> Runtime:
    runtime = block.start(site)
    if not isinstance(runtime, Runtime):
        raise Refused(f"{type(block).__name__}.start must return a Runtime, but it returned {runtime!r}.")
    return runtime


def _check_claims(block: Block, runtime: Runtime) -> None:
    """Refuses a hook that would never be called."""
    cls = type(runtime)
    helpers = [name for name in set(dir(cls)) - set(dir(Runtime)) if not name.startswith("_")]
    for phase, hooks in HOOKS.items():
        defined = [hook for hook in hooks if getattr(cls, hook) is not getattr(Runtime, hook)]
        if defined and phase not in block.phases():
            raise Refused(
                f"{block.name} defines {defined[0]}(), which runs only for holders of the {phase.value} "
                f"phase. Add Phase.{phase.name} to {type(block).__name__}.claims."
            )
        for hook in hooks if phase in block.phases() and not defined else ():
            for near in difflib.get_close_matches(hook, helpers, n=1, cutoff=0.7):
                raise Refused(f"{block.name} defines {near}(), which is never called. Did you mean {hook}()?")
