"""One rank's part of a job: building the Trainer, and fitting."""

import logging
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import Checkpoint, ProgressBar

from trainer.app.build.init_from import load_initial_weights
from trainer.app.build.loggers import build_loggers
from trainer.app.build.optimizer import PlateauStepper, install_optimizers
from trainer.app.build.run_length import Trainer
from trainer.app.build.task import blame_input, build_blocks, build_task, check_targets, initial_state_digest
from trainer.app.commands.plan.machine import room_for_a_copy
from trainer.app.config import targets
from trainer.app.config.schema import Settings
from trainer.app.launch.ranks import RankContext
from trainer.app.launch.topology import Topology, bring_to_every_node
from trainer.app.run.recorder import Job, Recorder
from trainer.blocks import Auto
from trainer.blocks._common.trainer_arguments import MIXED_PRECISIONS
from trainer.chain import Refused
from trainer.engine.callbacks.progress import Progress
from trainer.engine.callbacks.supervisor import Supervisor
from trainer.engine.checkpoint.async_writer import AsyncWriter
from trainer.engine.lightning.supervision import leave_signals_alone
from trainer.engine.strategy import ChainStrategy

log = logging.getLogger("trainer")


class _Strategy(ChainStrategy):
    init_from: str | None = None

    def setup(self, trainer: pl.Trainer) -> None:
        # By now a task has built even its late layers, and no block has touched them.
        if name := vars(self).pop("init_from", None):
            load_initial_weights(trainer.lightning_module, name)
        super().setup(trainer)


def train(job: Job, seat: RankContext, callbacks: Sequence[pl.Callback] = ()) -> None:
    job = seat.ranks.broadcast_object(job)
    settings = Settings(**job.recipe.placed_in(job.folder.path))
    if Auto.name in settings.strategy:
        from trainer.app.commands.plan.command import resolve_auto

        job.recipe = resolve_auto(job.recipe, settings, seat)
        settings = Settings(**job.recipe.placed_in(job.folder.path))
    try:
        _fit(job, settings, seat, callbacks)
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(
            error
        ):
            raise
        from trainer.app.commands.plan.command import explain_out_of_memory

        raise explain_out_of_memory(error, settings, seat) from None


def _fit(job: Job, settings: Settings, seat: RankContext, callbacks: Sequence[pl.Callback]) -> None:
    checkpoint = job.checkpoint
    if checkpoint is not None and seat.layout.nodes > 1:
        checkpoint = bring_to_every_node(checkpoint, seat.layout, seat.ranks, seat.scratch)
    check_targets(settings)
    blocks = build_blocks(settings)
    if seat.layout.nodes > 1 and any(block.splits() for block in blocks):
        from trainer.engine.checkpoint.sharded.save import check_shared

        check_shared(job.folder.checkpoints, seat.ranks)
    task, data = build_task(settings, seat.ranks, seat.local_rank)
    job.initial_state = seat.ranks.broadcast_object(initial_state_digest(task))
    if job.saved.get("initial_state", job.initial_state) != job.initial_state:
        for key in (key for key in job.changed_keys if key.startswith("task.")):
            raise Refused(
                f"{key} cannot change on resume: it shapes a weight or a buffer, which the checkpoint would "
                "overwrite. Keep it, or start anew with init_from."
            )
    install_optimizers(task, settings)
    _keeping_changes(data, "data", job)
    splits = any(block.splits() for block in blocks)
    writer = AsyncWriter(
        partial(room_for_a_copy if splits else _room_for_the_only_copy, seat.layout.per_node)
    )
    supervisor = Supervisor(job.folder.path, settings.checkpoint, seat.requests, job.checkpoint, writer)
    versions = job.saved.get("loggers", {}) if job.forked_from is None else {}
    loggers = build_loggers(settings.logger, versions, job.saved.get("step", 0), seat.ranks.rank == 0)
    record = Recorder(job, supervisor, loggers)
    try:
        trainer = _build_trainer(settings, seat.layout, blocks, record, callbacks)
        trainer.fit(task, datamodule=data, ckpt_path=checkpoint, weights_only=not settings.checkpoint.trust)
    except Exception as error:
        if not supervisor.started:
            blame_input(error, data)
        raise
    if not supervisor.started:
        _conclude_idle(trainer, record, job)
    if trainer.enable_validation and supervisor.validated_step != trainer.global_step:
        # A callback, or a lower limit on resume, has ended the run where it had not validated.
        trainer.validate(task, dataloaders=trainer.val_dataloaders, verbose=False)
        supervisor.logger.flush()
    record.write(trainer)
    supervisor.check_last_validation(trainer)


def _room_for_the_only_copy(ranks_here: int) -> int:
    """Rank 0 alone copies a one-file checkpoint, so it has every local rank's share of the free memory.

    Limits on a single process still hold.
    """
    return min(ranks_here * room_for_a_copy(ranks_here), room_for_a_copy(1))


def _keeping_changes(owner: Any, key: str, job: Job) -> Any:
    """Some objects save their settings with their state, which would undo an override on resume."""
    names = {changed.removeprefix(f"{key}.") for changed in job.changed_keys if changed.startswith(f"{key}.")}
    if names and hasattr(owner, "load_state_dict"):
        owner.load_state_dict = partial(_load_all_but, owner, names)
    return owner


def _load_all_but(owner: Any, names: set[str], state: dict[str, Any]) -> None:
    own = owner.state_dict() if names & state.keys() else {}
    type(owner).load_state_dict(owner, state | {name: own[name] for name in names & own.keys()})


def _conclude_idle(trainer: pl.Trainer, record: Recorder, job: Job) -> None:
    if job.checkpoint is None or not trainer.num_training_batches:
        raise Refused(
            "data: there is no training batch. Check the data, data.batch_size and any limit_train_batches."
        )
    if reason := getattr(trainer.strategy.resume_state, "stopped_early", None):  # type: ignore[attr-defined]
        log.warning(f"Nothing is left to train, at step {trainer.global_step}. {reason}")
    else:
        _explain_reached_limit(trainer, job.changed_keys)
    if job.forked_from is not None or not job.folder.summary.exists():
        record.open(trainer)
    record.supervisor.take_over_folder(trainer)


def _explain_reached_limit(trainer: pl.Trainer, changed: tuple[str, ...]) -> None:
    reached = {
        "max_steps": 0 <= trainer.max_steps <= trainer.global_step,
        "max_epochs": 0 <= (trainer.max_epochs or -1) <= trainer.current_epoch,
    }
    limit = f"trainer.{next((name for name, is_reached in reached.items() if is_reached), 'max_time')}"
    idle = f"Nothing is left to train: the run has reached {limit}, at step {trainer.global_step}."
    other_limits = [key for key in changed if key.startswith("trainer.max_")]
    if other_limits and limit not in changed:
        raise Refused(f"{other_limits[0]} would have no effect. {idle} Raise that too, or set {limit}=null.")
    log.warning(f"{idle} Raise it to go on.{' The changes above have no effect.' if changed else ''}")


def _build_trainer(
    settings: Settings,
    layout: Topology,
    blocks: list[Any],
    record: Recorder,
    callbacks: Sequence[pl.Callback],
) -> pl.Trainer:
    supervisor, arguments = record.supervisor, settings.trainer.model_dump()
    interval = arguments["val_check_interval"]
    in_steps = type(interval) is int
    strategy = _Strategy(
        blocks,
        exact_resume=True,
        allow_changed_data=settings.checkpoint.allow_changed_data,
        validate_every_n_steps=interval if in_steps else None,
        timeout=timedelta(seconds=settings.cluster.timeout),
        **layout.strategy_arguments(),
    )
    strategy.init_from = settings.init_from if record.job.checkpoint is None else None
    if in_steps and arguments["check_val_every_n_epoch"] not in (1, None):
        raise Refused(
            "trainer.check_val_every_n_epoch and trainer.val_check_interval both set when to validate. Keep "
            "one."
        )
    own = [
        _keeping_changes(targets.build(key, section), key, record.job)
        for key, section in targets.sections_in("callbacks", settings.callbacks).items()
    ]
    has_bar = any(isinstance(callback, ProgressBar) for callback in own)
    progress = Progress(supervisor, settings.trainer.enable_progress_bar and not has_bar)
    profiler = arguments["profiler"]
    arguments.update(
        strategy=strategy,
        **layout.trainer_arguments(),
        max_steps=arguments["max_steps"] or -1,
        max_epochs=arguments["max_epochs"] or -1,
        val_check_interval=None if in_steps else interval,
        check_val_every_n_epoch=arguments["check_val_every_n_epoch"] or 1,
        # These two have become blocks.
        precision=None if str(arguments["precision"]) in MIXED_PRECISIONS else arguments["precision"],
        accumulate_grad_batches=1,
        default_root_dir=record.job.folder.path,
        logger=[*record.loggers.values(), supervisor.logger],
        callbacks=[*callbacks, *own, PlateauStepper(), record, supervisor, record.meter, progress],
        enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in own),
        enable_progress_bar=has_bar,
        plugins=targets.build_all("trainer.plugins", arguments["plugins"]),
        profiler=targets.build("trainer.profiler", profiler) if isinstance(profiler, dict) else profiler,
    )
    with targets.refusing("trainer"):
        trainer = Trainer(**arguments)
    trainer.before, trainer.changed = record.job.saved, record.job.changed_keys
    leave_signals_alone(trainer)
    return trainer
