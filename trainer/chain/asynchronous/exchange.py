"""The runtime of a block under ``Pace.FREE``, and the chain that runs it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from trainer import compat
from trainer.chain.asynchronous.dispatcher import Ask, Turn
from trainer.chain.block import Block, Phase
from trainer.chain.chain import Chain
from trainer.chain.errors import Problems
from trainer.chain.resolve import Plan
from trainer.chain.runtime import Runtime
from trainer.chain.site import Site


class AsyncExchange(Runtime):
    """Trains asynchronously: each step is made by one worker, and no worker waits for another.

    Only ``begin_async``, ``synchronize`` and ``end_async`` may use collectives.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        compat.adopt_renamed_hooks(cls, compat.ASYNC_HOOKS)

    def begin_async(self, step: int, updates: int, followers: Sequence[tuple[Block, Runtime]]) -> None:
        """Runs on all ranks before the first batch, after any saved state is loaded.

        Args:
            step: The run's next step.
            updates: How many updates the optimizer has made.
            followers: The other after-update blocks. The chain does not call their update hooks: this block
                runs them where the weights are updated.
        """

    def next_step(self, ask: Ask) -> Turn:
        """Returns the step that this worker makes next. A ``Dispatcher`` can decide that."""
        raise NotImplementedError(f"{type(self).__name__} must define next_step under Pace.FREE.")

    def pull_weights(self) -> bool:
        """Runs before each batch that this worker trains on. Returns whether it wrote to the weights."""
        return False

    def synchronize(self, saving: bool) -> None:
        """Runs on all ranks between steps, to put the run's weights in the module.

        It also puts the followers' state in their runtimes and, if ``saving``, the optimizer's state in the
        optimizer of rank 0.
        """

    def end_async(self) -> None:
        """Runs on all ranks after the last ``synchronize`` of a fit that has not failed."""


compat.add_released_names(AsyncExchange, compat.ASYNC_HOOKS)


class AsyncChain(Chain):
    """A chain whose gradient synchronization is an ``AsyncExchange``."""

    def __init__(self, plan: Plan, site: Site, problems: Problems) -> None:
        super().__init__(plan, site, problems)
        self.worker: AsyncExchange = compat.extended(self.exchange, AsyncExchange)
        self._followers = [
            (block, self.runtimes[block.name])
            for block in plan.holders(Phase.AFTER_UPDATE)
            if self.runtimes.get(block.name, self.worker) is not self.worker
        ]

    def _any_rank(self, flag: Tensor) -> bool:
        # A worker decides alone whether its step overflowed.
        return bool(flag)

    def _call(self, runtime: Runtime, hook: Callable[..., Any], *args: Any) -> Any:
        if any(runtime is follower for _, follower in self._followers):
            return None
        return super()._call(runtime, hook, *args)

    @torch.no_grad()
    def begin_async(self, step: int) -> None:
        """Starts the worker at the run's next ``step``. All ranks call it."""
        self.worker.begin_async(step, self.updates[0], self._followers)

    def next_step(self, ask: Ask) -> Turn:
        """Returns the step that this rank makes next."""
        return self._call(self.worker, self.worker.next_step, ask)

    @torch.no_grad()
    def pull_weights(self) -> None:
        """Brings this rank's weights up to date before a batch."""
        if self._call(self.worker, self.worker.pull_weights):
            self.weights_changed()

    def synchronize(self, saving: bool) -> None:
        """Puts the run's weights in the module, and with ``saving`` all its state. All ranks call it."""
        # Tensors that are made here are still used after a validation, so they cannot be inference tensors.
        with torch.inference_mode(False), torch.no_grad():
            self.worker.synchronize(saving)
            self.weights_changed()

    @contextmanager
    def evaluating(self, live: bool = False) -> Iterator[None]:
        self.synchronize(saving=False)
        with super().evaluating(live):
            yield
