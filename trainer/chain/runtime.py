"""The hooks through which a started block acts, and what those hooks are given."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor, device, dtype, nn
    from torch.optim import Optimizer

    from trainer.chain.asynchronous.dispatcher import Ask, Turn
    from trainer.chain.block import Block
    from trainer.chain.distributed.group import Ranks

State = dict[str, Any]


@dataclass(frozen=True)
class Layout:
    """What blocks tell each other and the engine of how the model is held. They fill it in as they start."""

    narrow: dict[str, dtype] = field(default_factory=dict)
    """The weights of which the model may compute with a 16-bit copy, with its type."""
    owners: dict[str, int] = field(default_factory=dict)
    """The weights that one rank updates for all, and alone keeps the optimizer's state of, with that rank."""
    eager: set[nn.Module] = field(default_factory=set)
    """The modules with hooks that a compiler must not trace."""


@dataclass(frozen=True)
class Site:
    """Where a block runs."""

    module: nn.Module
    device: device
    ranks: Ranks
    weights: Mapping[str, Tensor]
    """The tensors that optimizers update, by parameter name. Tied weights appear once."""
    layout: Layout = field(default_factory=Layout)

    def say(self, message: str) -> None:
        """Tells the user something, once for all ranks."""
        if self.ranks.rank == 0:
            logging.getLogger("trainer").warning(message)


@dataclass(frozen=True)
class Step:
    """One update by one optimizer."""

    optimizer: Optimizer
    index: int
    """How many updates this optimizer has made. Steps that overflowed do not count."""
    params: Mapping[str, Tensor]
    """The trainable tensors that this call is about, by name. Some may have no gradient."""
    local: bool = False
    """Whether the gradients are this rank's own, on their way to a compressing exchange."""
    loss: Tensor | None = None
    """This rank's loss on the update's last batch, over the batches per update. None if there was none."""

    @property
    def grads(self) -> list[Tensor]:
        return [param.grad for param in self.params.values() if param.grad is not None]


class Runtime:
    """A block's state during one fit or evaluation. Override the hooks of the phases that it claims.

    Hooks that take a ``Step`` run without autograd, on every rank.
    """

    # Precision phase

    def forward_context(self) -> AbstractContextManager[Any]:
        """Surrounds each training and evaluation step."""
        return nullcontext()

    def begin_compute(self) -> None:
        """Runs before a training step, before its backward pass, and before DDP is built. Until
        ``end_compute`` the module may hold copies in place of ``Site.weights``. Calls do not nest."""

    def end_compute(self) -> None:
        """Runs when those are over, and again after the hooks that follow a backward pass."""

    def loss_scale(self) -> float:
        """The factor on the loss in backward."""
        return 1.0

    def unscale(self, step: Step) -> Tensor | None:
        """Brings the gradients to their true size. Returns a scalar that is non-zero on overflow."""
        return None

    def after_overflow_check(self, step: Step, overflowed: bool) -> None:
        """Learns what the ranks agreed: a step that overflowed ends here."""

    # Accumulate phase

    def window(self) -> tuple[int, bool]:
        """The batches per update, and whether they are averaged (or else summed)."""
        return 1, True

    # Exchange phase

    def compressed(self, step: Step) -> Sequence[str]:
        """The tensors whose averaged gradient will never exist, because the block steps them itself."""
        return ()

    def exchange(self, step: Step) -> None:
        """Takes the place of DDP: turns this rank's gradients into what the optimizer should see."""

    def before_backward(self) -> None:
        """Runs before each backward pass in which DDP would exchange, so that a block can overlap it too."""

    def after_backward(self) -> None:
        """Runs after that pass, when gradients still carry the loss scale. A rank may have had no loss."""

    # Exchange phase, under Pace.APART

    def averaged_model(self) -> AbstractContextManager[Any]:
        """Inside, all ranks hold the one model that is evaluated and saved, and that the run ends with."""
        return nullcontext()

    # Exchange phase, under Pace.FREE

    def begin_async(self, step: int, updates: int, followers: Sequence[tuple[Block, Runtime]]) -> None:
        """Runs on all ranks before the first batch, when any saved state is loaded.

        ``followers`` are the other after-update blocks. The chain does not call their update hooks: this
        block runs them where the weights are updated.
        """

    def next_step(self, ask: Ask) -> Turn:
        """Which step is this worker's next. ``trainer.chain.asynchronous.dispatcher.Dispatcher`` can decide that."""
        raise NotImplementedError(f"{type(self).__name__} must define next_turn under Pace.FREE.")

    def pull_weights(self) -> bool:
        """Runs before each batch that this worker trains on. Returns whether it wrote to the weights."""
        return False

    def gather(self, saving: bool) -> None:
        """Runs on all ranks, with no step under way. Puts the run's weights in the module and the followers'
        state in their runtimes; if ``saving``, also the optimizer's state in the first rank's."""

    def end_async(self) -> None:
        """Runs on all ranks after the last ``gather`` of a fit that has not failed."""

    # Gradient phase

    def transform(self, step: Step) -> None:
        """Changes gradients in place.

        Each tensor comes once a step: averaged over ranks, or in an earlier call with ``step.local``
        if the exchange compresses it.
        """

    # Update phase

    def replace_optimizer(self, optimizer: Optimizer) -> Optimizer:
        """Returns the optimizer to use instead. It should share the old one's ``param_groups``."""
        return optimizer

    # After-update phase

    def after_update(self, step: Step) -> None:
        """Runs after each real update."""

    # Any block

    def attach(self, optimizers: Sequence[Optimizer]) -> None:
        """Sees the final optimizers, of which an evaluation has none. May raise ``Refused``."""

    def dry_run(self, forward: Callable[[Any], Tensor], batch: Any) -> None:
        """Sees each training batch before its forward pass. May raise ``Refused``.

        ``forward(batch)`` gives the loss without logging or exchanging anything.
        """

    def around_step(self, run: Callable[[], Any]) -> Any:
        """Calls ``run``, the module's training, validation, test or predict step, and returns its result."""
        return run()

    def after_batches(self) -> None:
        """Runs when this rank is through an evaluation loader, which may be longer on other ranks."""

    def before_update(self, step: Step) -> None:
        """Runs when the update is certain and the gradients are final, before any weight moves."""

    def weights_changed(self) -> None:
        """Runs after anything has written to ``Site.weights``."""

    def evaluating(self) -> AbstractContextManager[Any]:
        """Surrounds each validation, test and prediction run."""
        return nullcontext()

    def describe(self) -> str:
        """A few words on what the block does in this run."""
        return ""

    def metrics(self) -> Mapping[str, float | Tensor]:
        """Health figures for the log. Asked for on logged steps only."""
        return {}

    def state_dict(self) -> State:
        """State that all ranks share: tensors and plain values."""
        return {}

    def load_state_dict(self, state: State) -> None:
        """Takes over saved state, whose tensors are on the CPU."""

    def rank_state_dict(self) -> State:
        """State that differs between ranks."""
        return {}

    def load_rank_state_dict(self, state: State) -> None:
        """Takes over this rank's saved state. If the number of ranks changed, its tensors are the
        mean over the old ranks."""

    def close(self) -> None:
        """Undoes every change to the module but training itself."""
