"""Checks that a sweep's earlier jobs saw today's data, because their metrics are compared with new ones."""

import logging
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

import pytorch_lightning as pl
from pytorch_lightning.utilities import CombinedLoader
from torch.utils.data import IterableDataset

from trainer.app.commands.job import set_up_job
from trainer.app.commands.train import train
from trainer.app.config.saved import SavedConfig
from trainer.app.config.validation import validate
from trainer.app.launch.outcome import Outcome
from trainer.app.launch.ranks import RankContext, run_ranks
from trainer.app.run.folder import RunFolder
from trainer.app.run.recorder import Job
from trainer.chain import Refused, randomness
from trainer.chain.distributed.group import Ranks
from trainer.engine.callbacks.supervisor import strategy_of
from trainer.engine.data.base import ALLOW_CHANGED_DATA, LoaderContext, is_ordinary
from trainer.engine.data.map_style import MapStyleLoader
from trainer.engine.lightning.packages import in_either, is_overridden

log = logging.getLogger("trainer")

_KEY = "validation_fingerprints"


def train_in_sweep(job: Job, context: RankContext) -> None:
    """Trains a job as ``train`` does, and also saves and compares fingerprints of its validation data."""
    train(job, context, [_ValidationDataCheck()])


def check_finished_job(saved_config: SavedConfig, folder: RunFolder) -> Outcome:
    """Resumes the job up to its first step, which compares the data. Nothing in its folder changes."""
    checkpoint = {**saved_config.config["checkpoint"], "allow_changed_data": False}
    saved_config = replace(saved_config, config={**saved_config.config, "checkpoint": checkpoint})
    with ExitStack() as stack:
        job, topology = set_up_job(saved_config, validate(saved_config.config), folder, stack)
        # A logger would open its run again, and a profiler would overwrite its report.
        job.saved_config.config["logger"] = job.saved_config.config["trainer"]["profiler"] = None
        return run_ranks(partial(_resume_and_stop, job), topology, isolated=True)


def _resume_and_stop(job: Job, context: RankContext) -> None:
    with suppress(_Resumed):
        train(job, context, [_ValidationDataCheck(), _StopOnceResumed()])


class _Resumed(BaseException):
    """Ends a fit whose data has been compared with its checkpoint's."""


class _StopOnceResumed(pl.Callback):
    """Ends the fit before its first step."""

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        raise _Resumed

    # Training does not start in a run that has reached its limit.
    on_fit_end = on_train_start


class _ValidationDataCheck(pl.Callback):
    """Every resume compares the training data. This does the same for the validation data."""

    def __init__(self) -> None:
        self.saved: list[str] | None = None
        self.current: list[str] = []

    def on_load_checkpoint(self, trainer: pl.Trainer, module: pl.LightningModule, checkpoint: dict) -> None:
        self.saved = checkpoint.get(_KEY)

    def on_save_checkpoint(self, trainer: pl.Trainer, module: pl.LightningModule, checkpoint: dict) -> None:
        checkpoint[_KEY] = self.current

    def on_fit_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        strategy = strategy_of(trainer)
        self.current = strategy.world.broadcast_object(_validation_fingerprints(trainer))
        if self.saved and self.current and self.saved != self.current:
            changed = "The validation data has changed since the checkpoint was written."
            if not strategy.allow_changed_data:
                raise Refused(f"{changed} {ALLOW_CHANGED_DATA}")
            log.warning(changed)


def _validation_fingerprints(trainer: pl.Trainer) -> list[str]:
    """Returns a fingerprint of each whole validation set that is map-style, whatever the ranks."""
    data = trainer.datamodule  # type: ignore[attr-defined]
    source = data if is_overridden("val_dataloader", data) else trainer.lightning_module
    if not trainer.enable_validation:
        return []
    loader_context = LoaderContext(Ranks(), lambda: 0, allow_changed_data=False)
    with randomness.preserved(randomness.generators_in([data])):
        randomness.reseed(0)
        loaders = source.val_dataloader()
        combined = loaders if isinstance(loaders, in_either(CombinedLoader)) else CombinedLoader(loaders)
        return [
            MapStyleLoader(loader, loader_context, shard=False).take_fingerprint()
            for loader in combined.flattened
            if is_ordinary(loader) and not isinstance(loader.dataset, IterableDataset)
        ]
