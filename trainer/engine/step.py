"""One optimizer step under Lightning: weighing batches, running the chain, and skipping overflows."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from trainer.chain import Refused, Step
from trainer.chain.accumulation import weight_of
from trainer.chain.chain import Chain
from trainer.chain.distributed import dtensor
from trainer.chain.optimizers import dense_values
from trainer.chain.runtime import overrides
from trainer.chain.scheduling import Scheduler
from trainer.engine.distributed.buffers import BufferSync, ignored_by_ddp
from trainer.engine.distributed.process_strategy import ProcessStrategy
from trainer.engine.dry_run import quiet_forward
from trainer.engine.lightning import internals
from trainer.engine.micro_batches.passes import MicroBatches, check_hooks
from trainer.engine.precision import ChainPrecision
from trainer.engine.reevaluation import BatchReplay
from trainer.engine.resume.callback_state import in_batch_norm_epoch


class _Overflow(Exception):
    """Leaves ``optimizer.step`` from inside its closure, before it has changed anything."""


class _Totals(NamedTuple):
    bytes_sent: float
    exchange_seconds: float
    steps: int


class Stepper:
    """Runs the training steps of one fit through the chain.

    Args:
        strategy: Its model is wrapped in DDP already, if DDP is used.
        chain: The running blocks.
        batch_share: Gives the size of this rank's current batch, relative to the mean over the ranks.
        batch_weights: As for ``ChainStrategy``.
    """

    def __init__(
        self,
        strategy: ProcessStrategy,
        chain: Chain,
        batch_share: Callable[[], float],
        batch_weights: bool | None = True,
    ) -> None:
        assert strategy.lightning_module is not None
        self.strategy, self.chain, self.batch_share = strategy, chain, batch_share
        self.module: pl.LightningModule = strategy.lightning_module
        self.batch_weights = batch_weights
        self.loss_factor = 1.0
        self.made_backward = False
        self._dry_running = [each for each in chain.runtimes.values() if overrides(each, "dry_run")]
        self._replay = BatchReplay(strategy, chain) if chain.reevaluating else None
        self._reported: _Totals | None = None
        self._held_gradients: dict[Tensor, Tensor] = {}
        if chain.scheduler is not None:
            check_hooks(self.module, chain)

        in_ddp, ignored = isinstance(strategy.model, DistributedDataParallel), ignored_by_ddp(self.module)
        params = [
            param
            for name, param in self.module.named_parameters()
            if name not in ignored and not param.is_meta
        ]
        self._ddp_bytes = sum(param.nbytes for param in params if in_ddp and param.requires_grad)
        # DDP cannot wrap DTensors, and never looks at frozen parameters again, even if they are unfrozen.
        self._outside_ddp = [param for param in params if not (in_ddp and param.requires_grad)]
        self._sync_buffers = None
        ddp_syncs_buffers = in_ddp and chain.ddp_ranks.size == chain.partners.size
        if strategy.broadcasts_buffers and chain.partners.size > 1 and not ddp_syncs_buffers:
            self._sync_buffers = BufferSync(self.module, chain.partners)

    def training_step(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls ``run``, Lightning's training step, inside the blocks' hooks."""
        chain, trainer = self.chain, self.module.trainer
        chain.site.generators.move_to("train", trainer.fit_loop.total_batch_idx)
        chain.precision.begin_compute()
        if args:
            for runtime in self._dry_running:
                context = self.strategy.precision_plugin.train_step_context
                runtime.dry_run(quiet_forward(self.module, context, *args[1:]), args[0])
        if chain.scheduler is not None:
            return self._scheduled_step(chain.scheduler, run, args)
        if self._replay is not None:
            self._replay.record(run, args, kwargs)
        output = chain.around_step(partial(run, *args, **kwargs))
        if self.module.automatic_optimization:
            if trainer.fit_loop.batch_idx % trainer.accumulate_grad_batches == 0:
                chain.window.reset()
            self.loss_factor = self._loss_factor_for(output)
            self._announce_weight(output)
        if self._replay is not None:
            self._replay.note_factor(self.loss_factor)
        if output is None:
            chain.precision.end_compute()
        return output

    def _scheduled_step(self, scheduler: Scheduler, run: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """Lets a block make the batch's passes. Lightning's backward pass then starts from a bare leaf."""
        chain, trainer, window = self.chain, self.module.trainer, self.chain.window
        k = trainer.accumulate_grad_batches
        if trainer.fit_loop.batch_idx % k == 0:
            window.reset()
            self.module.zero_grad()
        passes = MicroBatches(
            self.module, chain, lambda batch: run(batch, *args[1:]), self.batch_share(), self._weight_of
        )
        scheduler.run_batch(args[0], passes)
        chain.precision.end_compute()
        output = passes.finish()
        weight = 0.0 if output is None else window.add(self._weight_of(output), self.batch_share())
        if not internals.is_accumulating(trainer):
            window.close(weight, k, ())
            if window.correction != 1 and (grads := dense_values(self.module.parameters())):
                torch._foreach_mul_(grads, window.correction)
        if output is not None:
            # Lightning zeroes the gradients between training_step and its backward pass.
            self._held_gradients = {p: p.grad for p in self.module.parameters() if p.grad is not None}
            self.module.zero_grad()
        return output

    def _weight_of(self, output: Any) -> float | None:
        return None if self.batch_weights is False else weight_of(output, strict=bool(self.batch_weights))

    def _announce_weight(self, output: Any) -> None:
        """Warns once if a run that asked for nothing is changed by an output that is called ``weight``."""
        if self.batch_weights is not None or self._weight_of(output) is None:
            return
        window = self.chain.window
        corrected = not window.count and not math.isclose(window.correction, 1)
        if corrected or not math.isclose(self.loss_factor, 1):
            self.batch_weights = True
            self.chain.site.say(
                "training_step returns an output called weight, so batches and ranks are averaged by it, and "
                "training differs from stock Lightning's. Pass batch_weights=False to ChainStrategy to "
                "ignore it, or True to keep it without this warning."
            )

    def _loss_factor_for(self, output: Any) -> float:
        """The factor on this batch's loss, from its weight and its place in the accumulation window."""
        trainer, window = self.module.trainer, self.chain.window
        weight = 0.0 if output is None else window.add(self._weight_of(output), self.batch_share())
        if internals.is_accumulating(trainer):
            return window.early_factor(weight)
        k = trainer.accumulate_grad_batches
        # That epoch makes no backward pass, so the gradients are an earlier window's.
        params = () if k > 1 and in_batch_norm_epoch(trainer) else self.module.parameters()
        return window.close(weight, k, params)

    @contextmanager
    def backward(self, loss: Tensor) -> Iterator[Tensor]:
        """Surrounds a backward pass, and gives the loss to start it from."""
        chain = self.chain
        loss = self._weighted(loss)
        for param, grad in self._held_gradients.items():
            param.grad = grad
        self._held_gradients = {}
        if internals.is_accumulating(self.module.trainer):
            yield loss
            return
        self.made_backward = True
        chain.before_backward()
        computed = []
        if chain.site.ranks.size > 1 and loss.requires_grad:
            internals.once_gradients_are_computed(loss, lambda: computed.append(chain.exchange_timer.now()))
        yield loss
        if computed:
            # From then on, backward only waited for the all-reduces that DDP had started.
            chain.exchange_timer.add_since(computed[-1])
        chain.after_backward()

    def _weighted(self, loss: Tensor) -> Tensor:
        return loss if self.loss_factor == 1 else loss * self.loss_factor

    def step(self, optimizer: Optimizer, closure: Callable[[], Any], **kwargs: Any) -> Any:
        """Steps ``optimizer``. ``closure`` makes the forward and backward pass of the last batch."""
        chain = self.chain
        if optimizer not in chain.optimizers:
            raise Refused(
                f"{type(optimizer).__name__} took the place of the optimizer during the run, so the blocks "
                "and the checkpoints would lose track of it. Return every optimizer from "
                "configure_optimizers."
            )
        self._reported = self._reported or self._totals()
        chain.ddp_ranks.count_all_reduce(self._ddp_bytes)
        steps: list[Step] = []

        def evaluate() -> Any:
            self.made_backward = False
            loss = closure()
            if self.module.automatic_optimization and not self.made_backward:
                chain.before_backward()
                chain.after_backward()
            self._average_outside_ddp()
            steps.append(chain.begin_step(optimizer, loss if isinstance(loss, Tensor) else None))
            chain.note_learning_rates()
            if not chain.prepare_update(
                steps[-1], partial(self._call_gradient_hooks, optimizer), self._evaluate_again
            ):
                raise _Overflow
            return loss

        result, skipped = None, False
        try:
            result = optimizer.step(closure=evaluate, **kwargs)
        except _Overflow:
            skipped = True
        if not steps:
            raise Refused(f"{type(optimizer).__name__}.step never called its closure, so no block could act.")
        self._mark_unscaled(False)
        if self._sync_buffers is not None:
            self._sync_buffers()
        chain.finish_update(steps[-1], skipped)
        return result

    def _evaluate_again(self) -> Tensor | None:
        assert self._replay is not None
        self.chain.ddp_ranks.count_all_reduce(self._ddp_bytes)
        loss = self._replay.run()
        self._average_outside_ddp()
        return loss

    def _average_outside_ddp(self) -> None:
        chain = self.chain
        if chain.site.mesh.splits_model:
            dtensor.match_gradient_placements(chain.site.weights.values())
        if chain.ddp_ranks.size > 1 and (params := [p for p in self._outside_ddp if p.requires_grad]):
            chain.ddp_ranks.average_gradients_(params)

    def _call_gradient_hooks(self, optimizer: Optimizer) -> None:
        self._mark_unscaled(True)
        internals.call_before_optimizer_step_hooks(self.module.trainer, optimizer)

    def _mark_unscaled(self, unscaled: bool) -> None:
        if isinstance(plugin := self.strategy.precision_plugin, ChainPrecision):
            plugin.unscaled = unscaled

    def metrics(self) -> dict[str, Any]:
        """The learning rate of the latest step, and what each block logs."""
        return {**self.chain.learning_rates, **self.chain.metrics()}

    def traffic(self) -> dict[str, float]:
        """The bytes and seconds of communication for each step since the last call."""
        before, self._reported = self._reported, self._totals()
        if before is None or self.chain.site.world.size == 1 or self._reported.steps <= before.steps:
            return {}
        sent, seconds, steps = (now - then for now, then in zip(self._reported, before, strict=True))
        return {"bytes_sent_per_step": round(sent / steps, 3), "exchange_seconds_per_step": seconds / steps}

    def _totals(self) -> _Totals:
        return _Totals(
            self.chain.site.world.bytes_sent, self.chain.exchange_timer.seconds, self.module.global_step
        )


class StockStepper(Stepper):
    """Steps as plain Lightning does, for a run with no blocks. Only a batch's ``weight`` is honoured."""

    _warned_of_short_window = False

    def _loss_factor_for(self, output: Any) -> float:
        if self._weight_of(output) is not None or self.chain.window.count:
            return super()._loss_factor_for(output)
        trainer = self.module.trainer
        k = trainer.accumulate_grad_batches
        count = trainer.fit_loop.batch_idx % k + 1
        if count < k and not internals.is_accumulating(trainer) and not self._warned_of_short_window:
            self._warned_of_short_window = True
            self.chain.site.say(
                f"The epoch's last update has {count} of {k} batches, and Lightning still divides by {k}. "
                f"To divide by the real count, use GradientMerge(k_steps={k})."
            )
        return 1.0

    @contextmanager
    def backward(self, loss: Tensor) -> Iterator[Tensor]:
        yield self._weighted(loss)

    def step(self, optimizer: Optimizer, closure: Callable[[], Any], **kwargs: Any) -> Any:
        chain = self.chain
        chain.ddp_ranks.count_all_reduce(self._ddp_bytes)
        if optimizer in chain.optimizers:
            chain.updates[chain.optimizers.index(optimizer)] += 1
        return self.strategy.stock.optimizer_step(optimizer, closure, **kwargs)

    def metrics(self) -> dict[str, Any]:
        return {}

    def traffic(self) -> dict[str, float]:
        return {}
