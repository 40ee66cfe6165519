"""What the extended loops need from the strategy, as protocols, because the strategy imports the loops."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol, cast

import pytorch_lightning as pl
from pytorch_lightning.trainer.states import RunningStage
from torch import nn

from trainer.chain.chain import Chain
from trainer.chain.distributed.group import Ranks
from trainer.chain.distributed.mesh import Mesh


class ResumeHooks(Protocol):
    """``ResumeState``, as the fit loop sees it. The members are documented there."""

    def before_fit(self) -> None: ...

    def take_fingerprint(self) -> None: ...

    def starting_epoch(self) -> AbstractContextManager[None]: ...

    def note_stop(self) -> None: ...

    def ending(self) -> AbstractContextManager[None]: ...


class LoopStrategy(Protocol):
    """``ChainStrategy``, as the loops see it. The members are documented there."""

    exact_resume: bool
    allow_changed_data: bool
    validate_every_n_steps: int | None
    seed: int
    deferred_saves: list[tuple[str, bool]]

    @property
    def chain(self) -> Chain: ...

    @property
    def mesh(self) -> Mesh: ...

    @property
    def ranks(self) -> Ranks: ...

    @property
    def world(self) -> Ranks: ...

    @property
    def model(self) -> nn.Module | None: ...

    @property
    def resume_state(self) -> ResumeHooks | None: ...

    @property
    def is_stock(self) -> bool: ...

    @property
    def splits_weights(self) -> bool: ...

    @property
    def buffers_in_step(self) -> bool: ...

    def prepare_loader(
        self, loader: Any, stage: RunningStage, shard: bool, stock: Callable[[Any], Any]
    ) -> Any: ...

    def step_metrics(self) -> dict[str, Any]: ...

    def traffic_metrics(self) -> dict[str, float]: ...

    def deliver_signals(self) -> None: ...

    def begin_evaluation(self) -> None: ...

    def finish_training(self) -> None: ...


def loop_strategy(trainer: pl.Trainer) -> LoopStrategy:
    """Returns the strategy of a Trainer whose loops have been extended."""
    return cast(LoopStrategy, trainer.strategy)
