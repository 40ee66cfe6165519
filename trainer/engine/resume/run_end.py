"""Makes a checkpoint from the end of a run continue as a longer run would have.

When a run stops, Lightning ends the epoch early, and callbacks may replace the weights by averaged or pruned
ones. A longer run does neither at that step. So the state is recorded when training stops, and every later
checkpoint holds that state, with whatever is needed to undo the hooks that ran since.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from trainer.chain import Pace
from trainer.chain.chain import Chain
from trainer.chain.runtime import State
from trainer.engine.data.fingerprint import digest
from trainer.engine.lightning.resume_fit_loop import ExactFitLoop
from trainer.engine.resume import hook_state
from trainer.engine.resume.callback_state import CallbackState
from trainer.engine.resume.module_state import copy_of_weights, on_host


@dataclass
class _Stop:
    """What was recorded when training stopped."""

    state: State
    """This rank's resume state."""
    before_hooks: State
    """What ``hook_state.take`` returned."""
    weights_digest: str
    before_end: State | None
    """The weights and averages, if callbacks will replace them. Only rank 0 has any entries in it."""


class RunEnd:
    """Records the state at which a fit stops training, for the checkpoints that are saved after that."""

    def __init__(self, loop: ExactFitLoop, chain: Chain, callbacks: CallbackState) -> None:
        self.loop = loop
        self.chain = chain
        self.callbacks = callbacks
        self.finished_state: State | None = None
        """This rank's saved state, if the run that wrote it had ended and this one trains nothing."""
        self.reset()

    def reset(self) -> None:
        """Forgets the stop of any earlier run of the loop."""
        self._stop: _Stop | None = None
        self._end_hooks_ran = False
        self._final_digest: str | None = None

    @property
    def has_stopped(self) -> bool:
        return self._stop is not None

    def _weights_digest(self) -> str:
        return digest(self.chain.site.weights)

    def note_stop(self, state: State) -> None:
        """Records ``state``, this rank's resume state, as the one from which a longer run continues."""
        before_hooks = hook_state.take(self.loop.trainer, "on_train_epoch_end")
        self._stop = _Stop(state, before_hooks, self._weights_digest(), before_end=None)
        is_replicated = self.chain.pace is Pace.TOGETHER and not self.loop.strategy.splits_weights
        if self.callbacks.acts_at_end and is_replicated:
            # All ranks hold the same weights, and their own buffers are in the state already.
            self._stop.before_end = self._weights_and_averages() if self.chain.site.world.rank == 0 else {}

    def _weights_and_averages(self) -> State:
        # Only the hooks at the end of a shortened epoch can still update an average.
        averages = self.callbacks.averages() if self.loop.pending != "epoch" else []
        return {
            "weights": copy_of_weights(self.loop.trainer.lightning_module),
            "averages": [{name: on_host(value) for name, value in held.items()} for held in averages],
        }

    def note_final_weights(self) -> None:
        """Takes the present weights for the run's result, so that a later change to them is noticed."""
        self._final_digest = self._weights_digest()

    @contextmanager
    def end_hooks(self) -> Iterator[None]:
        """Surrounds the ``on_train_end`` hooks."""
        self._end_hooks_ran = True
        yield
        if self._stop is not None and self._stop.before_end is not None:
            self.note_final_weights()

    @contextmanager
    def expected_weight_change(self) -> Iterator[None]:
        """Surrounds a change of the weights, after the stop, that does not make a resume inexact."""
        stop = self._stop
        assert stop is not None
        was_unchanged = stop.weights_digest == self._weights_digest()
        yield
        if was_unchanged:
            stop.weights_digest = self._weights_digest()

    def state_to_save(self) -> State | None:
        """Returns this rank's resume state for a checkpoint, or None if training has not stopped."""
        stop = self._stop
        if stop is not None:
            state = stop.state | {
                "rewind": hook_state.changed_since(
                    stop.before_hooks, self.loop.trainer, "on_train_epoch_end"
                ),
                "inexact": None,
                "ended": self._end_hooks_ran,
                "before_end": stop.before_end,
            }
            if stop.before_end is None:
                changed = self._weights_digest() != stop.weights_digest
            else:
                changed = self._final_digest not in (None, self._weights_digest())
        elif self.finished_state is not None:
            state = self.finished_state
            changed = self._weights_digest() != self._final_digest
        else:
            return None
        if changed:
            return state | {"inexact": "weights", "before_end": None}
        return state
