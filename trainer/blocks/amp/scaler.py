"""Fleet's loss-scaling rule."""

from trainer.blocks.amp import Amp
from trainer.chain.runtime import State

_LARGEST_FP32 = 3.4028234e38


class LossScaler:
    """Shrinks the scale after consecutive overflows, never below 1, and grows it after a clean stretch."""

    def __init__(self, settings: Amp) -> None:
        self.settings = settings
        self.scale = settings.init_loss_scaling
        self.good = self.bad = 0

    @property
    def can_fall(self) -> bool:
        return self.settings.use_dynamic_loss_scaling and self.settings.decr_ratio < 1 < self.scale

    def update(self, overflowed: bool) -> None:
        settings = self.settings
        if not settings.use_dynamic_loss_scaling:
            return
        self.good, self.bad = (0, self.bad + 1) if overflowed else (self.good + 1, 0)
        if self.bad >= settings.decr_every_n_nan_or_inf:
            self.scale, self.bad = max(min(1.0, self.scale), self.scale * settings.decr_ratio), 0
        if self.good >= settings.incr_every_n_steps:
            self.good = 0
            if self.scale * settings.incr_ratio <= _LARGEST_FP32:
                self.scale *= settings.incr_ratio

    def state_dict(self) -> State:
        return {
            "scale": self.scale,
            "good": self.good,
            "bad": self.bad,
            "init": self.settings.init_loss_scaling,
        }

    def load_state_dict(self, state: State) -> None:
        # A new initial scale on resume is a request to start again from it.
        if state["init"] == self.settings.init_loss_scaling:
            self.scale, self.good, self.bad = state["scale"], state["good"], state["bad"]
