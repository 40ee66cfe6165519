"""One rank's part of a job: building the Trainer, fitting, and keeping the folder's record."""

import logging
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import Checkpoint, ProgressBar

from trainer.app import building, targets
from trainer.app.cluster import JoinedEnvironment, Layout
from trainer.app.environment import record_environment
from trainer.app.optimizing import PlateauStepper, install_optimizers
from trainer.app.output import log_to
from trainer.app.recipe import Recipe
from trainer.app.run_folder import RunFolder, read_json
from trainer.app.settings import Settings
from trainer.blocks._spellings import MIXED_PRECISIONS
from trainer.chain import Refused
from trainer.chain.ranks import Ranks
from trainer.engine import files
from trainer.engine.running.progress import Meter, Progress, total_steps
from trainer.engine.running.signals import StopRequests
from trainer.engine.running.supervisor import Supervisor
from trainer.engine.seams.supervision import leave_signals_alone
from trainer.engine.strategy import ChainStrategy

log = logging.getLogger("trainer")


@dataclass
class Job:
    """All that the ranks need, settled before they start."""

    recipe: Recipe
    folder: RunFolder
    checkpoint: Path | None = None
    forked_from: RunFolder | None = None
    """The run whose history and best checkpoint a new folder starts with."""
    changes: list[str] = field(default_factory=list)
    threads_before: int | None = None


def train(job: Job, layout: Layout, ranks: Ranks, local_rank: int, requests: StopRequests) -> None:
    settings = Settings(**job.recipe.placed_in(job.folder.path))
    building.check_targets(settings)
    blocks = building.build_blocks(settings)
    task, data = building.build_task(settings, ranks, local_rank)
    install_optimizers(task, settings)
    recipe = asdict(job.recipe)
    recipe["config"]["resume"] = None
    extras = {"run": {"recipe": recipe, "threads": torch.get_num_threads()}}
    supervisor = Supervisor(job.folder.path, settings.checkpoint, requests, job.checkpoint, extras)
    record = _Record(job, supervisor)
    try:
        trainer = _build_trainer(settings, layout, blocks, record)
        trainer.fit(
            task, datamodule=data, ckpt_path=job.checkpoint, weights_only=not settings.checkpoint.trust
        )
    except Exception as error:
        if not supervisor.started:
            building.blame_input(error, data)
        raise
    if not supervisor.started:
        _conclude_idle(trainer, record, job)
    elif trainer.enable_validation and supervisor.validated_step != trainer.global_step:
        # A callback has stopped the run at a point where Lightning does not validate.
        trainer.validate(task, dataloaders=trainer.val_dataloaders, verbose=False)
        supervisor.logger.flush()
    record.write(trainer)


def _conclude_idle(trainer: pl.Trainer, record: "_Record", job: Job) -> None:
    if job.checkpoint is None or not trainer.num_training_batches:
        raise Refused(
            "data: there is no training batch. Check the data, data.batch_size and any limit_train_batches."
        )
    log.warning(
        f"Nothing is left to train: the run has reached its limit, at step {trainer.global_step}. To go on, raise "
        f"trainer.max_steps, max_epochs or max_time.{' The changes above have no effect.' * bool(job.changes)}"
    )
    if job.forked_from is not None or not job.folder.summary.exists():
        record.open(trainer)
    record.supervisor.take_over_folder(trainer)


def _build_trainer(settings: Settings, layout: Layout, blocks: list[Any], record: "_Record") -> pl.Trainer:
    supervisor, arguments = record.supervisor, settings.trainer.model_dump()
    interval = arguments["val_check_interval"]
    in_steps = type(interval) is int
    strategy = ChainStrategy(
        blocks,
        exact_resume=True,
        allow_changed_data=settings.checkpoint.allow_changed_data,
        validate_every_n_steps=interval if in_steps else None,
        timeout=timedelta(seconds=settings.cluster.timeout),
        cluster_environment=JoinedEnvironment(),
    )
    if in_steps and arguments["check_val_every_n_epoch"] not in (1, None):
        raise Refused(
            "trainer.check_val_every_n_epoch and trainer.val_check_interval both set when to validate. Keep one."
        )
    own = targets.build_nested("callbacks", settings.callbacks)
    has_bar = any(isinstance(callback, ProgressBar) for callback in own)
    progress = Progress(supervisor, settings.trainer.enable_progress_bar and not has_bar)
    profiler = arguments["profiler"]
    arguments.update(
        strategy=strategy,
        accelerator=layout.accelerator,
        devices=layout.devices,
        num_nodes=layout.nodes,
        max_steps=arguments["max_steps"] or -1,
        max_epochs=arguments["max_epochs"] or -1,
        val_check_interval=None if in_steps else interval,
        check_val_every_n_epoch=arguments["check_val_every_n_epoch"] or 1,
        # These two have become blocks.
        precision=None if str(arguments["precision"]) in MIXED_PRECISIONS else arguments["precision"],
        accumulate_grad_batches=1,
        default_root_dir=record.job.folder.path,
        logger=[supervisor.logger, *targets.build_nested("logger", settings.logger)],
        callbacks=[*own, PlateauStepper(), record, supervisor, record.meter, progress],
        enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in own),
        enable_progress_bar=has_bar,
        plugins=targets.build_nested("trainer.plugins", arguments["plugins"]),
        profiler=targets.build("trainer.profiler", profiler) if isinstance(profiler, dict) else profiler,
    )
    with targets.refusing("trainer"):
        trainer = pl.Trainer(**arguments)
    leave_signals_alone(trainer)
    return trainer


class _Record(pl.Callback):
    """Writes nothing until training starts, so that a refused run leaves its folder as it was."""

    def __init__(self, job: Job, supervisor: Supervisor) -> None:
        self.job, self.supervisor, self.meter = job, supervisor, Meter(supervisor)
        self.began = time.monotonic()
        self.earlier_seconds = read_json(job.folder.summary).get("seconds", 0) if job.checkpoint else 0
        supervisor.after_save.append(self.write)

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.supervisor.requests.deferred = True
        self.open(trainer)
        total = total_steps(trainer)
        count = sum(param.numel() for param in module.parameters() if param.requires_grad)
        log.info(
            f"Training {count:,} parameters {f'to step {total}' if total else 'with no known end'}, on "
            f"{trainer.world_size} x {trainer.strategy.root_device.type}, in {self.job.folder}"
        )
        if self.job.threads_before not in (None, torch.get_num_threads()) and module.device.type == "cpu":
            log.warning(
                f"The run had {self.job.threads_before} threads in each process and now has "
                f"{torch.get_num_threads()}, so sums may round differently. OMP_NUM_THREADS sets the number."
            )

    def open(self, trainer: pl.Trainer) -> None:
        if not trainer.is_global_zero:
            return
        folder, parent = self.job.folder, self.job.forked_from
        if self.job.checkpoint is None:
            folder.summary.unlink(missing_ok=True)
        folder.write_recipe(self.job.recipe)
        record_environment(folder.environment, resumed=self.job.checkpoint is not None)
        for name in ("metrics.csv", "train.log", "checkpoints/best.ckpt"):
            if parent is not None and (parent.path / name).exists():
                files.copy(parent.path / name, folder.path / name)
        log_to(folder.log)
        self.write(trainer, status="running", error=None)

    def write(self, trainer: Any, **values: Any) -> None:
        if trainer.is_global_zero:
            self.job.folder.update_summary(
                step=trainer.global_step,
                metrics=self.supervisor.metrics,
                chain=trainer.strategy.chain.plan.names,
                world_size=trainer.world_size,
                seconds=round(self.earlier_seconds + time.monotonic() - self.began, 2),
                **self.meter.figures(trainer),
                **values,
            )

    def on_exception(self, trainer: pl.Trainer, module: pl.LightningModule, exception: BaseException) -> None:
        if self.supervisor.started:
            with suppress(OSError):
                self.supervisor.logger.flush()
                self.write(trainer)
