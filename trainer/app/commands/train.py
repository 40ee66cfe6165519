"""``command=train`` on one rank: builds the task, the data and the Trainer, and fits."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import Checkpoint, ProgressBar

from trainer.app.build.blocks import build_blocks
from trainer.app.build.loggers import build_loggers
from trainer.app.build.optimizer import PlateauStepper, install_optimizers
from trainer.app.build.profiler import build_profiler
from trainer.app.build.run_length import Trainer
from trainer.app.build.strategy import TrainingStrategy
from trainer.app.build.task import (
    build_task,
    check_targets,
    initial_state_digest,
    model_of,
    refuse_if_caused_by_input,
)
from trainer.app.build.token_budget import TokenBudget
from trainer.app.build.trainer import build_trainer
from trainer.app.commands.plan.command import explain_out_of_memory, resolve_auto
from trainer.app.commands.plan.machine import room_for_a_copy
from trainer.app.config import targets
from trainer.app.config.schema import Settings
from trainer.app.console import without_load_reports
from trainer.app.launch.ranks import RankContext
from trainer.app.launch.topology import Topology, bring_to_every_node
from trainer.app.run.recorder import Job, Recorder
from trainer.blocks import Asp, Auto, Qat
from trainer.blocks._trainer_arguments import MIXED_PRECISIONS
from trainer.chain import Block, Refused
from trainer.engine.callbacks.progress import Progress
from trainer.engine.callbacks.supervisor import Supervisor, strategy_of
from trainer.engine.callbacks.throughput import Throughput
from trainer.engine.callbacks.timeline import Timeline
from trainer.engine.callbacks.token_counter import TokenCounter
from trainer.engine.checkpoint.async_writer import AsyncWriter
from trainer.engine.checkpoint.files.remote import for_lightning, location
from trainer.engine.lightning.internals import skip_unused_hooks
from trainer.engine.lightning.packages import in_either
from trainer.engine.lightning.supervision import leave_signals_alone

log = logging.getLogger("trainer")


def train(job: Job, context: RankContext, callbacks: Sequence[pl.Callback] = ()) -> None:
    """Trains rank 0's ``job`` on this rank, with ``callbacks`` before those of the config."""
    job = context.ranks.broadcast_object(job)
    settings = Settings(**job.saved_config.with_run_folder(job.folder.path))
    if Auto.name in settings.strategy:
        job.saved_config = resolve_auto(job.saved_config, settings, context)
        settings = Settings(**job.saved_config.with_run_folder(job.folder.path))
    try:
        _fit(job, settings, context, callbacks)
    except (MemoryError, RuntimeError) as error:
        # torch has a class for a device that is out of memory, but its CPU allocator raises a RuntimeError.
        if not (isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error)):
            raise
        raise explain_out_of_memory(error, settings, context) from None


def _fit(job: Job, settings: Settings, context: RankContext, callbacks: Sequence[pl.Callback]) -> None:
    checkpoint = job.checkpoint
    if isinstance(checkpoint, Path) and context.topology.nodes > 1:
        checkpoint = bring_to_every_node(checkpoint, context.topology, context.ranks, context.scratch)
    check_targets(settings)
    blocks = build_blocks(settings)
    sharded = any(block.splits() for block in blocks)
    if settings.checkpoint.url or (context.topology.nodes > 1 and sharded):
        # Imported here, because torch.distributed.checkpoint is slow to import and few runs need it.
        from trainer.engine.checkpoint.sharded.save import check_shared

        check_shared(location(settings.checkpoint.url or job.folder.checkpoints), context.ranks)
    with without_load_reports() if checkpoint else nullcontext():
        task, data = build_task(settings, context.ranks, context.local_rank)
    job.initial_state = context.ranks.broadcast_object(initial_state_digest(task))
    _check_task_changes(job)
    install_optimizers(task, settings)
    _keep_overrides(data, "data", job)
    room = room_for_a_copy if sharded else _room_for_rank_zeros_copy
    writer = AsyncWriter(partial(room, context.topology.per_node))
    supervisor = Supervisor(job.folder.path, settings.checkpoint, context.requests, job.checkpoint, writer)
    versions = job.saved.get("loggers", {}) if job.forked_from is None else {}
    loggers = build_loggers(settings.logger, versions, job.saved.get("step", 0), context.ranks.rank == 0)
    recorder = Recorder(job, supervisor, loggers)
    recorder.throughput = _build_throughput(settings, task, data, recorder)
    try:
        trainer = _build_trainer(settings, context.topology, blocks, recorder, callbacks, task, data)
        trainer.fit(
            task,
            datamodule=data,
            ckpt_path=for_lightning(checkpoint) if checkpoint else None,
            weights_only=not settings.checkpoint.trust,
        )
    except Exception as error:
        if not supervisor.started:
            refuse_if_caused_by_input(error, data)
        raise
    if not supervisor.started:
        _finish_without_training(trainer, recorder, job)
    _warn_of_untrained_compression(blocks, trainer.global_step)
    ending = recorder.ending(trainer)
    if trainer.enable_validation and supervisor.validated_step != trainer.global_step:
        # A callback, or a lower limit on resume, has ended the run where it had not validated.
        trainer.validate(task, dataloaders=trainer.val_dataloaders, verbose=False)
        supervisor.logger.flush()
    recorder.write(trainer, **ending)
    supervisor.check_last_validation(trainer)


def _warn_of_untrained_compression(blocks: list[Block], step: int) -> None:
    for block in blocks:
        if isinstance(block, Asp | Qat) and block.begin_step >= step:
            log.warning(
                f"{block.key('begin_step')}={block.begin_step}: the run ended at step {step}, so the model "
                f"has not trained with {block.name}, which still applies to validation and the export. "
                "Lower it, or train on."
            )


def _build_throughput(
    settings: Settings, task: pl.LightningModule, data: Any, recorder: Recorder
) -> Throughput | None:
    """Returns what counts and times tokens, or None for a run that shows no sign of training on them."""
    budget, job = settings.trainer.max_tokens, recorder.job
    is_language_model = getattr(model_of(task), "made_for", None) == "language_model"
    if budget is None and not is_language_model and not hasattr(data, "tokens_per_batch"):
        return None
    counter = TokenCounter(data, budget, job.saved.get("tokens"))
    history = job.folder.path / "throughput.csv"
    return Throughput(counter, lambda: recorder.meter.seconds, history, settings.trainer.peak_flops)


def _check_task_changes(job: Job) -> None:
    """Refuses a changed argument of the task, if the checkpoint would undo its effect."""
    changed = [key for key in job.changed_keys if key.startswith("task.")]
    if changed and job.saved.get("initial_state", job.initial_state) != job.initial_state:
        raise Refused(
            f"{changed[0]} cannot change on resume: it shapes a weight or a buffer, which the checkpoint "
            "would overwrite. Keep it, or start anew with init_from."
        )


def _room_for_rank_zeros_copy(ranks_here: int) -> int:
    """Returns the bytes that are free for copying a one-file checkpoint, to write it in the background.

    Only rank 0 makes one, so it gets every local rank's share, within the limits on a single process.
    """
    return min(ranks_here * room_for_a_copy(ranks_here), room_for_a_copy(1))


def _keep_overrides(owner: Any, key: str, job: Job) -> Any:
    """Makes ``owner``, built from the config section ``key``, keep its changed settings. Returns ``owner``.

    Some objects save their settings with their state, and loading that would undo an override on resume.
    """
    names = {changed.removeprefix(f"{key}.") for changed in job.changed_keys if changed.startswith(f"{key}.")}
    if names and hasattr(owner, "load_state_dict"):
        owner.load_state_dict = partial(_load_state_except, owner, names)
    return owner


def _load_state_except(owner: Any, names: set[str], state: dict[str, Any]) -> None:
    own = owner.state_dict() if names & state.keys() else {}
    type(owner).load_state_dict(owner, state | {name: own[name] for name in names & own.keys()})


def _finish_without_training(trainer: pl.Trainer, recorder: Recorder, job: Job) -> None:
    """Explains why the fit made no step. For a resumed run that is no error, and the folder is updated."""
    if job.checkpoint is None or not trainer.num_training_batches:
        raise Refused(
            "data: there is no training batch. Check the data, data.batch_size and any limit_train_batches."
        )
    resume_state = strategy_of(trainer).resume_state
    if resume_state is not None and resume_state.stopped_early:
        log.warning(f"Nothing is left to train, at step {trainer.global_step}. {resume_state.stopped_early}")
    else:
        ending = recorder.ending(trainer)
        _explain_reached_limit(trainer, ending["limit_reached"] or ending["stop_reason"], job.changed_keys)
    if job.forked_from is not None or not job.folder.summary.exists():
        recorder.open(trainer)
    recorder.supervisor.take_over_folder(trainer)


def _explain_reached_limit(trainer: pl.Trainer, reason: str, changed: tuple[str, ...]) -> None:
    limit = "trainer.max_time" if reason == "callback" else f"trainer.{reason}"
    idle = f"Nothing is left to train: the run has reached {limit}, at step {trainer.global_step}."
    other_limits = [key for key in changed if key.startswith("trainer.max_")]
    if other_limits and limit not in changed:
        raise Refused(f"{other_limits[0]} would have no effect. {idle} Raise that too, or set {limit}=null.")
    note = " The changes above have no effect." if changed else ""
    log.warning(f"{idle} Raise it to go on.{note}")


def _build_trainer(
    settings: Settings,
    topology: Topology,
    blocks: list[Block],
    recorder: Recorder,
    callbacks: Sequence[pl.Callback],
    task: pl.LightningModule,
    data: pl.LightningDataModule,
) -> pl.Trainer:
    supervisor = recorder.supervisor
    arguments = settings.trainer.model_dump()
    interval = arguments["val_check_interval"]
    in_steps = type(interval) is int
    strategy = TrainingStrategy(
        blocks,
        exact_resume=True,
        batch_weights=True,
        allow_changed_data=settings.checkpoint.allow_changed_data,
        validate_every_n_steps=interval if in_steps else None,
        timeout=timedelta(seconds=settings.cluster.timeout),
        **topology.strategy_arguments(),
    )
    strategy.init_from = settings.init_from if recorder.job.checkpoint is None else None
    if in_steps and arguments["check_val_every_n_epoch"] not in (1, None):
        raise Refused(
            "trainer.check_val_every_n_epoch and trainer.val_check_interval both set when to validate. Keep "
            "one."
        )
    configured = [
        _keep_overrides(targets.build(key, section), key, recorder.job)
        for key, section in targets.sections_in("callbacks", settings.callbacks).items()
    ]
    has_bar = any(isinstance(callback, in_either(ProgressBar)) for callback in configured)
    throughput = strategy.throughput = recorder.throughput
    progress = Progress(supervisor, settings.trainer.enable_progress_bar and not has_bar, throughput)
    # The counter ends a run before the supervisor looks, and the speed's history starts in an open folder.
    timeline = Timeline(recorder.meter, recorder.job.folder.path / "timeline.csv")
    own_callbacks = [recorder, supervisor, recorder.meter, timeline, progress]
    if throughput is not None:
        own_callbacks = [throughput.counter, *own_callbacks, throughput]
    own_callbacks.insert(0, PlateauStepper())
    for callback in own_callbacks:
        skip_unused_hooks(callback)
    node = topology.node_rank if topology.nodes > 1 else None
    arguments.update(
        strategy=strategy,
        **topology.trainer_arguments(),
        max_steps=arguments["max_steps"] or -1,
        max_epochs=arguments["max_epochs"] or -1,
        val_check_interval=None if in_steps else interval,
        check_val_every_n_epoch=arguments["check_val_every_n_epoch"] or 1,
        # These two have become blocks.
        precision=None if str(arguments["precision"]) in MIXED_PRECISIONS else arguments["precision"],
        accumulate_grad_batches=1,
        default_root_dir=recorder.job.folder.path,
        logger=[*recorder.loggers.values(), supervisor.logger],
        callbacks=[*callbacks, *configured, *own_callbacks],
        enable_checkpointing=any(isinstance(callback, in_either(Checkpoint)) for callback in configured),
        enable_progress_bar=has_bar,
        plugins=targets.build_all("trainer.plugins", arguments["plugins"]),
        profiler=build_profiler(arguments["profiler"], recorder.job.folder.path, node),
    )
    with targets.refusing("trainer"):
        trainer = build_trainer(Trainer, task, data, **arguments)
    trainer.before = recorder.job.saved
    trainer.changed = recorder.job.changed_keys
    if throughput is not None and throughput.counter.budget is not None:
        trainer.token_budget = TokenBudget(throughput.counter, recorder.job.saved)
    leave_signals_alone(trainer)
    return trainer
