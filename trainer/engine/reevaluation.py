"""Repeats an update's forward and backward passes, for blocks that define ``Runtime.reevaluate``."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from trainer.chain import Refused, randomness
from trainer.chain.accumulation import loss_of
from trainer.chain.chain import Chain
from trainer.engine.distributed.process_strategy import ProcessStrategy
from trainer.engine.dry_run import without_logging
from trainer.engine.lightning import results


@dataclass
class _Batch:
    run: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    random_state: randomness.GlobalState
    loss_factor: float = 1.0


class BatchReplay:
    """Keeps the batches of the current accumulation window, with the random state that each one met."""

    def __init__(self, strategy: ProcessStrategy, chain: Chain) -> None:
        assert strategy.lightning_module is not None
        self.strategy, self.chain, self.module = strategy, chain, strategy.lightning_module
        self._batches: list[_Batch] = []

    def record(self, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Notes a batch before its training step, which may change it in place."""
        if args and isinstance(args[0], Iterator):
            raise Refused(
                "A block evaluates the loss again, so training_step cannot take dataloader_iter. Make it "
                "take a batch."
            )
        trainer = self.module.trainer
        # An optimizer such as LBFGS runs the window's last batch several times.
        del self._batches[trainer.fit_loop.batch_idx % trainer.accumulate_grad_batches :]
        state = randomness.GlobalState(self.strategy.root_device)
        self._batches.append(_Batch(run, _copied((args, kwargs)), state))

    def note_factor(self, loss_factor: float) -> None:
        self._batches[-1].loss_factor = loss_factor

    def run(self) -> Tensor | None:
        """Runs the forward and backward pass of every kept batch. Returns this rank's loss, if it has one."""
        chain, trainer = self.chain, self.module.trainer
        if len(self._batches) != trainer.fit_loop.batch_idx % trainer.accumulate_grad_batches + 1:
            raise Refused(
                "A block evaluates the loss again, but this update lacks some of its batches: the loader "
                "gave None, or the checkpoint was taken between accumulated batches. Resume from one that "
                "follows an update."
            )
        *earlier, last = self._batches
        with self._without_side_effects():
            # The first pass multiplied the gradients of the earlier batches by this, once it was known.
            losses = [self._repeat(batch, chain.window.correction, is_last=False) for batch in earlier]
            losses.append(self._repeat(last, 1.0, is_last=True))
        known = [loss for loss in losses if loss is not None]
        return torch.stack(known).sum() if known else None

    def _repeat(self, batch: _Batch, correction: float, is_last: bool) -> Tensor | None:
        chain, trainer = self.chain, self.module.trainer
        args, kwargs = _copied(batch.arguments)
        batch.random_state.restore()
        with nullcontext() if is_last else self.strategy.block_backward_sync():
            chain.precision.begin_compute()
            output = chain.around_step(partial(batch.run, *args, **kwargs))
            loss = loss_of(output)
            if is_last:
                chain.before_backward()
            if loss is not None:
                loss = loss / trainer.accumulate_grad_batches * (batch.loss_factor * correction)
                self.strategy.stock.backward(loss, trainer.optimizers[0])
            chain.precision.end_compute()
            if is_last:
                chain.after_backward()
        return None if loss is None else loss.detach()

    @contextmanager
    def _without_side_effects(self) -> Iterator[None]:
        """Batch norm statistics, metrics and logs count each batch once."""
        module, trainer = self.module, self.module.trainer
        buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
        metrics = results.metric_states(trainer)
        random_state = randomness.GlobalState(self.strategy.root_device)
        with without_logging(module):
            yield
        random_state.restore()
        results.load_metric_states(trainer, metrics)
        for name, buffer in module.named_buffers():
            if name in buffers and buffer.shape == buffers[name].shape:
                buffer.detach().copy_(buffers[name])


def _copied(arguments: Any) -> Any:
    return apply_to_collection(arguments, Tensor, lambda tensor: tensor.clone(), allow_frozen=True)
