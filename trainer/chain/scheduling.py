"""The interface of a block that makes a training batch's forward and backward passes itself."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

from trainer.chain.runtime import Runtime

if TYPE_CHECKING:
    from torch import Tensor

    from trainer.chain.distributed.group import Ranks


class Passes(Protocol):
    """What the engine offers a ``Scheduler`` for one training batch."""

    partners: Ranks
    """The data-parallel ranks that must make as many passes as this one."""
    weight_of: Callable[[Any], float | None]
    """Returns the weight in what ``training_step`` returned, or None if it has none that counts."""

    def forward(self, micro_batch: Any, runs_again: bool = False) -> Any:
        """Runs ``training_step`` inside every block's ``around_step``, and returns its output.

        If this rank ``runs_again`` on the same micro-batch, the module's counters and metrics are put back.
        """

    def dry_forward(self, micro_batch: Any) -> Any:
        """Runs it without gradients, compilation or logging, and leaves the module as it was."""

    def leaving_no_trace(self) -> AbstractContextManager[None]:
        """Inside, ``forward`` is as ``dry_forward``, but a call sees what earlier ones have changed."""

    def count(self, output: Any, share: float, factor: float) -> Tensor | None:
        """Adds the output and the logs of the latest ``forward`` to those of the batch.

        Args:
            output: What it returned.
            share: The micro-batch's part of the batch's rows.
            factor: That of its loss in the batch's loss, unless the output has a ``weight``.

        Returns:
            The weighted and scaled loss to start the backward pass from, or None if there is no loss.
        """


class Scheduler(Runtime):
    """A runtime that cuts each training batch into micro-batches, and orders their passes.

    The last stage calls ``Passes.count``. The engine then gives every stage the batch's output and logs,
    and calls ``before_backward`` and ``after_backward`` once all passes of an update are done.
    """

    def run_batch(self, batch: Any, passes: Passes) -> None:
        """Makes the forward and backward passes of ``batch``, and so adds to the weights' gradients."""
        raise NotImplementedError
