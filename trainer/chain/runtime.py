"""The hooks through which a started block acts."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from trainer import compat
from trainer.chain.site import Layout as Layout
from trainer.chain.site import Site as Site
from trainer.chain.site import Step

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer

State = dict[str, Any]


class Runtime:
    """A block's state during one fit or evaluation. Override the hooks of the phases that the block claims.

    Hooks that take a ``Step`` run on every rank, without autograd.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        compat.adopt_renamed_hooks(cls, compat.HOOKS)

    # Precision phase

    def forward_context(self) -> AbstractContextManager[Any]:
        """Returns the context, such as autocast, that surrounds each training and evaluation step."""
        return nullcontext()

    def precision_name(self) -> str:
        """Returns what ``trainer.precision`` reports during the run."""
        return "bf16-mixed"

    def begin_compute(self) -> None:
        """Runs before a training step, before its backward pass, and before DDP is built.

        Until ``end_compute`` the module may hold low-precision copies in place of ``Site.weights``.
        """

    def end_compute(self) -> None:
        """Runs after each of those, and again after the hooks that follow a backward pass."""

    def loss_scale(self) -> float:
        """Returns the factor by which the loss is multiplied for the backward pass."""
        return 1.0

    def unscale(self, step: Step) -> Tensor | None:
        """Divides the gradients by the loss scale.

        Returns:
            A tensor of one value that is not zero if a gradient overflowed, or None to check nothing.
        """
        return None

    def after_overflow_check(self, step: Step, overflowed: bool) -> None:
        """Runs once the ranks know whether any of them overflowed. If so, the step is skipped."""

    # Accumulate phase

    def accumulation(self) -> tuple[int, bool]:
        """Returns the number of batches per update, and whether their gradients are averaged or summed."""
        return 1, True

    # Exchange phase: gradient synchronization

    def compressed(self, step: Step) -> Sequence[str]:
        """Returns the names of the weights that this block updates itself, from compressed gradients."""
        return ()

    def exchange(self, step: Step) -> None:
        """Synchronizes gradients in place of DDP: turns this rank's into those that the optimizer uses."""

    def before_backward(self) -> None:
        """Runs before the last backward pass of an update, so that communication can overlap with it."""

    def after_backward(self) -> None:
        """Runs after that pass, also on a rank that had no loss. Gradients still carry the loss scale."""

    def averaged_model(self) -> AbstractContextManager[Any]:
        """Under ``Pace.APART``, returns a context in which all ranks hold one common model.

        That model is evaluated and saved, and the run ends with it.
        """
        return nullcontext()

    # Gradient phase

    def reevaluate(self, step: Step, closure: Callable[[], Tensor | None]) -> None:
        """Lets the block compute the gradients again at other weights, as SAM does.

        It runs after the backward pass, on unscaled gradients, and before ``transform``. The block must put
        back the weights that it changes.

        Args:
            step: The update under way.
            closure: Replaces the gradients by those of the same batches at the current weights, and returns
                this rank's mean loss. It repeats the random numbers, logs nothing, and leaves buffers and
                metrics unchanged. All ranks must call it equally often.
        """

    def transform(self, step: Step) -> None:
        """Changes gradients in place, as clipping does.

        Each tensor comes once a step: averaged over the ranks, or in an earlier call with ``step.local`` if
        a block compresses it.
        """

    # Update phase

    def replace_optimizer(self, optimizer: Optimizer) -> Optimizer:
        """Returns the optimizer to use in place of ``optimizer``. It should share its ``param_groups``."""
        return optimizer

    # After-update phase

    def after_update(self, step: Step) -> None:
        """Runs after each update that was not skipped."""

    # Any block

    def attach(self, optimizers: Sequence[Optimizer]) -> None:
        """Receives the final optimizers. An evaluation has none. May raise ``Refused``."""

    def dry_run(self, forward: Callable[[Any], Tensor], batch: Any) -> None:
        """Receives each training batch before its forward pass. May raise ``Refused``.

        Args:
            forward: Gives a batch's loss, without logging and without communication.
            batch: The batch, on the device.
        """

    def around_step(self, run: Callable[[], Any]) -> Any:
        """Calls ``run``, the module's training, validation, test or predict step, and returns its result."""
        return run()

    def after_batches(self) -> None:
        """Runs when this rank has finished an evaluation loader, which may be longer on other ranks."""

    def before_update(self, step: Step) -> None:
        """Runs when the gradients are final and the update is certain, before any weight changes."""

    def end_step(self, step: Step, skipped: bool) -> None:
        """Runs at the end of every optimizer step, also one that was ``skipped`` after an overflow."""

    def weights_changed(self) -> None:
        """Runs after the engine or a block has written to ``Site.weights``."""

    def evaluating(self) -> AbstractContextManager[Any]:
        """Returns the context that surrounds each validation, test, prediction and export.

        A block that averages weights puts its average in the module there.
        """
        return nullcontext()

    def describe(self) -> str:
        """Returns a few words on what the block does in this run."""
        return ""

    def metrics(self) -> Mapping[str, float | Tensor]:
        """Returns values to log, by name. It is called on logged steps only."""
        return {}

    def state_dict(self) -> State:
        """Returns the state that is the same on all ranks: tensors and plain values, in dicts and lists."""
        return {}

    def load_state_dict(self, state: State) -> None:
        """Restores what ``state_dict`` returned. Plain tensors arrive on the CPU."""

    def rank_state_dict(self) -> State:
        """Returns the state that differs between ranks."""
        return {}

    def load_rank_state_dict(self, state: State) -> None:
        """Restores this rank's state. If the number of ranks has changed, it is the old ranks' mean."""

    def close(self) -> None:
        """Undoes what ``Block.start`` did to the module. Trained values and conversions stay."""


compat.add_released_names(Runtime, compat.HOOKS)


def overrides(runtime: Runtime, hook: str) -> bool:
    """Whether the class of ``runtime`` defines ``hook``."""
    return getattr(type(runtime), hook) is not getattr(Runtime, hook)
