"""A started chain: calls its blocks' hooks in the fixed order of a step."""

import difflib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.chain import deferred
from trainer.chain.accumulation import AccumulationWindow
from trainer.chain.block import Block, Pace, Phase, Split, Trait
from trainer.chain.distributed import dtensor, stages
from trainer.chain.distributed.mesh import DATA_AXES
from trainer.chain.distributed.timer import DeviceTimer
from trainer.chain.errors import Problems, Refused
from trainer.chain.optimizer_modes import OptimizerModes
from trainer.chain.optimizers import add_l1
from trainer.chain.resolve import Plan
from trainer.chain.runtime import Runtime, overrides
from trainer.chain.scheduling import Scheduler
from trainer.chain.site import Site, Step

HOOKS = {
    Phase.PRECISION: (
        *("forward_context", "precision_name", "begin_compute", "end_compute"),
        *("loss_scale", "unscale", "after_overflow_check"),
    ),
    Phase.ACCUMULATE: ("accumulation",),
    Phase.EXCHANGE: ("compressed", "exchange", "before_backward", "after_backward", "averaged_model"),
    Phase.GRADIENT: ("reevaluate", "transform"),
    Phase.UPDATE: ("replace_optimizer",),
    Phase.AFTER_UPDATE: ("after_update",),
}
"""The hooks of ``Runtime`` that run only for the blocks that claim a phase."""

Closure = Callable[[], Tensor | None]


class Chain:
    """The running blocks of one fit or evaluation.

    Args:
        plan: The blocks, in order.
        site: Where they run. Its ``weights`` must be a dict, which is updated as blocks start.
        problems: Receives whatever the blocks refuse as they start.
    """

    def __init__(self, plan: Plan, site: Site, problems: Problems) -> None:
        self.plan, self.site, self.pace = plan, site, plan.pace
        apart = () if self.pace is Pace.TOGETHER else plan.exchange_axes(plan.data_exchanges[-1])
        site.layout.apart.update(apart)
        self.runtimes: dict[str, Runtime] = {}
        splitting = [block for block in plan.blocks if block.splits() == Split.WEIGHTS]
        for block in plan.blocks:
            with problems.collect():
                if block.name not in self.runtimes:
                    self._start(block)
            # Now each rank has only its own part. After a refusal it may still have all of the model.
            if splitting and block is splitting[-1] and not problems:
                deferred.load(site.module.parameters(), site.device)
        self._holders = {
            phase: [self.runtimes[block.name] for block in plan.holders(phase) if block.name in self.runtimes]
            for phase in Phase
        }
        self.precision = self.holder(Phase.PRECISION)
        self.batches_per_update, average = self.holder(Phase.ACCUMULATE).accumulation()
        self.reevaluating = [each for each in self._holders[Phase.GRADIENT] if overrides(each, "reevaluate")]
        self.scheduler = next((each for each in self.runtimes.values() if isinstance(each, Scheduler)), None)
        """The runtime that makes each training batch's passes itself, if there is one."""

        self.exchanges = self._holders[Phase.EXCHANGE]
        """The runtimes that synchronize gradients, from the innermost mesh axis outwards."""
        outermost = plan.data_exchanges[-1].name if plan.data_exchanges else ""
        self.exchange_name, self.exchange = outermost, self.runtimes.get(outermost, Runtime())
        """The outermost of them along the data-parallel axes, which sets the pace."""
        taken = {axis for block in plan.data_exchanges for axis in plan.exchange_axes(block)}
        self.ddp_ranks = site.mesh[tuple(axis for axis in DATA_AXES if axis not in taken)]
        """The data-parallel ranks whose gradients no block synchronizes, so that the engine must."""
        self.replaces_ddp = bool(taken) and self.ddp_ranks.size == 1
        self.exchange_timer = DeviceTimer(site.device)
        """The time spent on gradient synchronization, apart from what overlapped with backward passes."""

        reduces_in_backward = any(block.splits() == Split.WEIGHTS for block in plan.blocks)
        self.lets_ranks_skip = self.replaces_ddp and not reduces_in_backward
        """Whether a rank may go without a backward pass while the others make one."""
        if self.scheduler is not None and site.ranks.size == 1:
            self.lets_ranks_skip = True
        self.partners = site.mesh[tuple(axis for axis in DATA_AXES if axis not in apart)]
        """The data-parallel ranks that make each update together with this one."""
        self.window = AccumulationWindow(self.partners, average, reduces_in_backward, self.lets_ranks_skip)

        self.optimizers: list[Optimizer] = []
        self.modes = OptimizerModes(site)
        self.updates: list[int] = []
        """For each optimizer, the number of updates so far that were not skipped."""
        self.last_step_skipped = False
        self.learning_rates: dict[str, float] = {}
        """Those of the latest step, by the names under which they are logged."""
        self._names = {weight: name for name, weight in site.weights.items()}

    def _start(self, block: Block) -> None:
        site = self.site
        ranks = site.ranks
        if Trait.SYNCHRONIZES_SHARDS in block.traits():
            ranks = site.mesh[self.plan.exchange_axes(block)]
        runtime = block.start(replace(site, ranks=ranks, block_name=block.name))
        if not isinstance(runtime, Runtime):
            raise Refused(f"{type(block).__name__}.start must return a Runtime, but it returned {runtime!r}.")
        self.runtimes[block.name] = runtime
        _check_claims(block, runtime)
        parameters = dict(site.module.named_parameters())
        if added := parameters.keys() - site.weights.keys():
            site.say(
                f"{block.name} adds the parameter {min(added)} in start(), which comes after a checkpoint is "
                f"loaded, so this run cannot be resumed. Add it in {type(block).__name__}.convert()."
            )
        assert isinstance(site.weights, dict)
        site.weights.clear()
        site.weights.update(parameters)

    def holder(self, phase: Phase) -> Runtime:
        """The runtime that holds a phase with one holder, or else one that does nothing."""
        return next(iter(self._holders[phase]), Runtime())

    def attach(self, optimizers: Sequence[Optimizer], problems: Problems) -> None:
        self.optimizers, self.updates = list(optimizers), [0] * len(optimizers)
        for runtime in self.runtimes.values():
            with problems.collect():
                runtime.attach(optimizers)

    def close(self) -> None:
        for runtime in reversed(self.runtimes.values()):
            runtime.close()

    # Forward and backward

    def around_step(self, run: Callable[[], Any]) -> Any:
        for runtime in self.runtimes.values():
            if overrides(runtime, "around_step"):
                run = partial(runtime.around_step, run)
        return run()

    def after_batches(self) -> None:
        for runtime in self.runtimes.values():
            runtime.after_batches()

    def before_backward(self) -> None:
        for runtime in self.exchanges:
            runtime.before_backward()

    @torch.no_grad()
    def after_backward(self) -> None:
        for runtime in self.exchanges:
            self._call(runtime, runtime.after_backward)

    # The update

    def begin_step(self, optimizer: Optimizer, loss: Tensor | None = None) -> Step:
        params = {
            self._names.get(param) or f"unnamed.{row}.{column}": param
            for row, group in enumerate(optimizer.param_groups)
            for column, param in enumerate(group["params"])
            if (param.requires_grad or param.grad is not None) and not param.is_meta
        }
        return Step(
            optimizer, self.updates[self.optimizers.index(optimizer)], params, loss=loss, site=self.site
        )

    def prepare_update(
        self, step: Step, inspect_gradients: Callable[[], None], evaluate_again: Closure | None = None
    ) -> bool:
        """Does everything between the backward pass and the optimizer's arithmetic.

        Args:
            step: The update under way.
            inspect_gradients: Runs the user's hooks that see unscaled gradients.
            evaluate_again: Repeats the update's forward and backward passes.

        Returns:
            False if the step overflowed, and so must be skipped.
        """
        with torch.no_grad():
            overflow = self.precision.unscale(step)
            if self.reevaluating and evaluate_again is not None:
                overflow = self._reevaluate(step, overflow, evaluate_again)
        inspect_gradients()
        with torch.no_grad():
            # The ranks agree before any block communicates, so that no block has anything to undo.
            if overflow is not None:
                overflowed = self._any_rank(overflow)
                self.precision.after_overflow_check(step, overflowed)
                if overflowed:
                    return False
            remaining = dict(step.params)
            for runtime in self.exchanges:
                compressed = {name: remaining.pop(name) for name in runtime.compressed(step)}
                if overrides(runtime, "compressed") and self._on_any_stage(bool(compressed)):
                    self._transform(replace(step, params=compressed, local=True))
                self._call(runtime, runtime.exchange, step)
            self._transform(replace(step, params=remaining))
            for runtime in reversed(self.runtimes.values()):
                self._call(runtime, runtime.before_update, step)
        return True

    def _reevaluate(self, step: Step, overflow: Tensor | None, evaluate_again: Closure) -> Tensor | None:
        """Returns the overflow flag of all passes. A later overflow waits until the weights are put back."""
        if overflow is not None and self._any_rank(overflow.clone()):
            return overflow

        def closure() -> Tensor | None:
            self.weights_changed()
            for param in step.params.values():
                param.grad = None
            with torch.enable_grad():
                loss = evaluate_again()
            with torch.no_grad():
                later = self.precision.unscale(step)
            if overflow is not None and later is not None:
                overflow.add_(later)
            return loss

        for runtime in self.reevaluating:
            runtime.reevaluate(step, closure)
            self.weights_changed()
        return overflow

    def _on_any_stage(self, flag: bool) -> bool:
        if not self.site.layout.staged:
            return flag
        return bool(stages.ranks_of(self.site.mesh).all_reduce_numbers([flag], "max")[0])

    def _any_rank(self, flag: Tensor) -> bool:
        return bool(self.site.world.all_reduce_(flag))

    def _call(self, runtime: Runtime, hook: Callable[..., Any], *args: Any) -> Any:
        if runtime not in self.exchanges:
            return hook(*args)
        with self.exchange_timer.running():
            return hook(*args)

    def _transform(self, step: Step) -> None:
        for runtime in self._holders[Phase.GRADIENT]:
            runtime.transform(step)
        add_l1(step.optimizer, step.params.values())

    @torch.no_grad()
    def finish_update(self, step: Step, skipped: bool = False) -> None:
        """Does everything after the optimizer's arithmetic."""
        self.last_step_skipped = skipped
        if not skipped:
            for runtime in self._holders[Phase.AFTER_UPDATE]:
                self._call(runtime, runtime.after_update, step)
            self.weights_changed()
            self.updates[self.optimizers.index(step.optimizer)] += 1
        for runtime in self.runtimes.values():
            runtime.end_step(step, skipped)

    def note_learning_rates(self) -> None:
        for number, optimizer in enumerate(self.optimizers):
            if optimizer.param_groups and (lr := optimizer.param_groups[0].get("lr")) is not None:
                self.learning_rates[f"lr_{number}" if number else "lr"] = float(lr)

    # The weights

    @torch.no_grad()
    def weights_changed(self) -> None:
        for runtime in self.runtimes.values():
            runtime.weights_changed()

    @torch.no_grad()
    def load_weights(self, state: Mapping[str, Any]) -> None:
        """Loads a state dict into the module while the blocks are running."""
        self.site.module.load_state_dict(state, strict=False)
        for name, weight in self.site.weights.items():
            if name in state:
                weight.copy_(state[name])
        self.weights_changed()

    @property
    def has_dtensors(self) -> bool:
        return any(map(dtensor.is_distributed, self.site.weights.values()))

    @contextmanager
    def evaluating(self, live: bool = False) -> Iterator[None]:
        """Inside, the module holds the weights to evaluate. With ``live``, no block puts in an average."""
        runtimes = list(self.runtimes.values())
        if live:
            # These decide how the weights are held, and not which weights they are.
            runtimes = [each for each in runtimes if each is self.precision or each in self.exchanges]
        with ExitStack() as stack:
            stack.callback(self.weights_changed)
            stack.enter_context(self.in_eval_mode())
            for runtime in runtimes:
                stack.enter_context(runtime.evaluating())
            # Last, so that it is the ranks' moving averages that are averaged, if there are any.
            stack.enter_context(self.exchange.averaged_model())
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

    # Reporting

    def metrics(self) -> dict[str, float | Tensor]:
        """The values that the blocks log, by name."""
        return {
            name: value for runtime in self.runtimes.values() for name, value in runtime.metrics().items()
        }

    def describe(self) -> list[str]:
        """One line for each block."""
        width = max(map(len, self.runtimes), default=0)
        return [f"{name:<{width}}  {runtime.describe()}".rstrip() for name, runtime in self.runtimes.items()]


def _check_claims(block: Block, runtime: Runtime) -> None:
    """Refuses a hook that would never be called."""
    helpers = [name for name in set(dir(type(runtime))) - set(dir(Runtime)) if not name.startswith("_")]
    for phase, hooks in HOOKS.items():
        defined = [hook for hook in hooks if overrides(runtime, hook)]
        if defined and phase not in block.phases():
            raise Refused(
                f"{block.name} defines {defined[0]}(), which runs only for holders of the {phase.value} "
                f"phase. Add Phase.{phase.name} to {type(block).__name__}.claims."
            )
        if phase in block.phases() and not defined:
            for hook in hooks:
                if near := difflib.get_close_matches(hook, helpers, n=1, cutoff=0.7):
                    raise Refused(
                        f"{block.name} defines {near[0]}(), which is never called. Did you mean {hook}()?"
                    )
