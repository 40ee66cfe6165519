"""One optimizer step under Lightning: weighing batches, running the chain, and skipping overflows."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from pytorch_lightning.strategies import DDPStrategy
from torch import Tensor
from torch.optim import Optimizer

from trainer.chain import Pace, Refused, Runtime, Step
from trainer.engine.distributed.buffers import BufferSync, ignored_by_ddp
from trainer.engine.lightning import internals
from trainer.engine.precision import ChainPrecision
from trainer.engine.resume.callback_state import in_batch_norm_epoch

if TYPE_CHECKING:
    from trainer.engine.strategy import ChainStrategy


class _Overflow(Exception):
    """Leaves ``optimizer.step`` from inside its closure, before it has changed anything."""


class Stepper:
    def __init__(self, strategy: "ChainStrategy", in_ddp: bool, sync_buffers: bool) -> None:
        self.strategy, self.chain, self.ranks = strategy, strategy.chain, strategy.ranks
        self.module: Any = self.chain.site.module
        self.rehearsing = [r for r in self.chain.runtimes.values() if type(r).dry_run is not Runtime.rehearse]
        self.loss_factor = 1.0
        self.told_short_window = False
        self.rates: dict[str, float] = {}
        ignored = ignored_by_ddp(self.module)
        params = {name: p for name, p in self.module.named_parameters() if in_ddp and name not in ignored}
        self.ddp_bytes = sum(param.nbytes for param in params.values() if param.requires_grad)
        # DDP never looks at these again, even if they are thawed later.
        self.frozen = [param for param in params.values() if not param.requires_grad]
        self.made_backward = False
        self.reported: tuple[float, float, int] | None = None
        alone = self.ranks.size == 1 or self.chain.pace is not Pace.TOGETHER
        self.sync_buffers = (
            None if in_ddp or alone or not sync_buffers else BufferSync(self.module, self.ranks)
        )

    def weigh(self, output: Any) -> None:
        """Sets the factor on this batch's loss, from its weight and its place in the window."""
        trainer, window = self.module.trainer, self.chain.window
        if not self.module.automatic_optimization:
            return
        k = trainer.accumulate_grad_batches
        place = trainer.fit_loop.batch_idx % k
        if place == 0:
            window.reset()
        own = _weight_of(output)
        if self.strategy.is_stock and own is None and not window.count:
            self.loss_factor = 1.0
            if place < k - 1 and not internals.is_accumulating(trainer):
                self._say_short_window(place + 1, k)
            return
        continuation = self.strategy.resume_state
        weight = 0.0 if output is None else window.add(own, continuation.loop.share if continuation else 1.0)
        if internals.is_accumulating(trainer):
            self.loss_factor = window.early_factor(weight)
        else:
            # That epoch makes no backward pass, so the gradients are an earlier window's.
            params = () if k > 1 and in_batch_norm_epoch(trainer) else self.module.parameters()
            self.loss_factor = window.close(weight, k, params)

    @contextmanager
    def backward(self, loss: Tensor) -> Iterator[Tensor]:
        """Surrounds a backward pass, and gives the loss to make it from."""
        chain, computed = self.chain, []
        loss = loss if self.loss_factor == 1 else loss * self.loss_factor
        if self.strategy.is_stock or internals.is_accumulating(self.module.trainer):
            yield loss
            return
        self.made_backward = True
        chain.exchange.before_backward()
        if self.ranks.size > 1 and loss.requires_grad:
            internals.once_gradients_are_computed(loss, lambda: computed.append(chain.exchange_timer.now()))
        yield loss
        if computed:
            # From then on, backward only waited for what DDP had started.
            chain.exchange_timer.add_since(computed[-1])
        chain.after_backward()

    def traffic(self) -> dict[str, float]:
        before, self.reported = self.reported, self._totals()
        if before is None or self.ranks.size == 1 or self.reported[2] <= before[2]:
            return {}
        sent, seconds, steps = (now - then for now, then in zip(self.reported, before, strict=True))
        return {"bytes_sent_per_step": round(sent / steps, 3), "exchange_seconds_per_step": seconds / steps}

    def _totals(self) -> tuple[float, float, int]:
        return self.ranks.bytes_sent, self.chain.exchange_timer.seconds, self.module.trainer.global_step

    def _say_short_window(self, count: int, k: int) -> None:
        if not self.told_short_window:
            self.told_short_window = True
            self.chain.site.say(
                f"The epoch's last update has {count} of {k} batches, and Lightning still divides by {k}. "
                f"To divide by the real count, use GradientMerge(k_steps={k})."
            )

    def step(self, optimizer: Optimizer, closure: Callable[[], Any], **kwargs: Any) -> Any:
        strategy, chain = self.strategy, self.chain
        self.reported = self.reported or self._totals()
        self.ranks.count_all_reduce(self.ddp_bytes)
        known = optimizer in chain.optimizers
        if not known and not strategy.is_stock:
            raise Refused(
                f"{type(optimizer).__name__} took the place of the optimizer during the run, so the blocks "
                "and the checkpoints would lose track of it. Return every optimizer from "
                "configure_optimizers."
            )
        if strategy.is_stock:
            if known:
                chain.updates[chain.optimizers.index(optimizer)] += 1
            return DDPStrategy.optimizer_step(strategy, optimizer, closure, **kwargs)
        steps: list[Step] = []

        def show_gradients() -> None:
            if isinstance(strategy.precision_plugin, ChainPrecision):
                strategy.precision_plugin.unscaled = True
            internals.show_gradients(self.module.trainer, optimizer)

        def evaluate() -> Any:
            self.made_backward = False
            loss = closure()
            if self.module.automatic_optimization and not self.made_backward:
                chain.exchange.before_backward()
                chain.after_backward()
            if thawed := [param for param in self.frozen if param.requires_grad]:
                self.ranks.average_gradients_(thawed)
            steps.append(chain.begin_step(optimizer, loss if isinstance(loss, Tensor) else None))
            self.note_rates()
            if not chain.prepare_update(steps[-1], show_gradients):
                raise _Overflow
            return loss

        try:
            result = optimizer.step(closure=evaluate, **kwargs)
        except _Overflow:
            result, strategy.last_step_skipped = None, True
        else:
            if not steps:
                raise Refused(
                    f"{type(optimizer).__name__}.step never called its closure, so no block could act."
                )
            strategy.last_step_skipped = False
        if isinstance(strategy.precision_plugin, ChainPrecision):
            strategy.precision_plugin.unscaled = False
        if self.sync_buffers is not None:
            self.sync_buffers()
        if not strategy.last_step_skipped:
            chain.finish_update(steps[-1])
        return result

    def note_rates(self) -> None:
        for number, optimizer in enumerate(self.chain.optimizers):
            if optimizer.param_groups and optimizer.param_groups[0].get("lr") is not None:
                self.rates[f"lr_{number}" if number else "lr"] = float(optimizer.param_groups[0]["lr"])


def _weight_of(output: Any) -> float | None:
    if not isinstance(output, Mapping) or output.get("weight") is None:
        return None
    try:
        weight = float(output["weight"])
    except (TypeError, ValueError, RuntimeError):
        weight = -1.0
    if not 0 <= weight < float("inf"):
        raise Refused(
            f"training_step returned weight={output['weight']!r}, but a batch's weight is one number, zero "
            "or more, such as its token count. Fix it, or use another key."
        )
    return weight
