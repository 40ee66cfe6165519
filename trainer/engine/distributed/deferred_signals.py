"""Runs Lightning's handlers for SLURM's requeue signal and SIGTERM between updates, on all ranks together.

Those handlers save a checkpoint and use collectives. Run where the signal arrives, they would meet another
collective on the other ranks, and the run would hang.
"""

import signal
from collections.abc import Callable, Sequence
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.utilities.exceptions import SIGTERMException

from trainer.engine.lightning.internals import signal_environment
from trainer.engine.lightning.packages import class_like


class DeferredSignals:
    """Create it before Lightning installs its handlers. Lightning restores the earlier ones after the fit."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self.trainer = trainer
        environment = signal_environment(trainer)
        numbers = [getattr(environment, "requeue_signal", None)]
        if trainer.world_size > 1:
            numbers.append(signal.SIGTERM)
        self._earlier = {number: signal.getsignal(number) for number in numbers if number is not None}
        self._handlers: dict[int, Any] = {}
        self._received: set[int] = set()

    def install(self) -> None:
        """Takes over the signals for which Lightning has installed a handler since."""
        for number, earlier in self._earlier.items():
            if number not in self._handlers and signal.getsignal(number) != earlier:
                self._handlers[number] = signal.signal(number, lambda number, _: self._received.add(number))

    def deliver(self, agree: Callable[[Sequence[float]], list[float] | None]) -> None:
        """Runs the handler of each signal that any rank has received. All ranks must call this.

        Args:
            agree: Gives the largest of each value over the ranks, or None if they cannot be asked now.
        """
        if not self._handlers:
            return
        anywhere = agree([number in self._received for number in self._earlier])
        if anywhere is None:
            return
        for number, received in zip(self._earlier, anywhere, strict=True):
            if received and number in self._handlers:
                self._handlers[number](number, None)
                self._received.discard(number)
        if self.trainer.received_sigterm:
            raise class_like(SIGTERMException, self.trainer)
