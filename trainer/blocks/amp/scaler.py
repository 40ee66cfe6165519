"""Dynamic loss scaling, by the rule of PaddlePaddle's Fleet."""

from trainer.blocks.amp import Amp
from trainer.chain.runtime import State

_LARGEST_FP32 = 3.4028234e38


class LossScaler:
    """Shrinks the scale after consecutive overflows, never below 1, and grows it after many finite steps."""

    def __init__(self, settings: Amp) -> None:
        self.settings = settings
        self.scale = settings.init_loss_scaling
        self.finite_steps = 0
        self.overflows = 0

    @property
    def can_shrink(self) -> bool:
        """Whether further overflows would lower the scale."""
        return self.settings.use_dynamic_loss_scaling and self.settings.decr_ratio < 1 < self.scale

    def update(self, overflowed: bool) -> None:
        """Counts one step, and changes the scale if that is due."""
        settings = self.settings
        if not settings.use_dynamic_loss_scaling:
            return
        if overflowed:
            self.finite_steps = 0
            self.overflows += 1
        else:
            self.finite_steps += 1
            self.overflows = 0
        if self.overflows >= settings.decr_every_n_nan_or_inf:
            self.overflows = 0
            self.scale = max(min(1.0, self.scale), self.scale * settings.decr_ratio)
        if self.finite_steps >= settings.incr_every_n_steps:
            self.finite_steps = 0
            if self.scale * settings.incr_ratio <= _LARGEST_FP32:
                self.scale *= settings.incr_ratio

    def state_dict(self) -> State:
        return {
            "scale": self.scale,
            "good": self.finite_steps,
            "bad": self.overflows,
            "init": self.settings.init_loss_scaling,
        }

    def load_state_dict(self, state: State) -> None:
        # A new initial scale on resume is a request to start again from it.
        if state["init"] == self.settings.init_loss_scaling:
            self.scale = state["scale"]
            self.finite_steps = state["good"]
            self.overflows = state["bad"]
