"""A trained run, rebuilt from its config and checkpoint for ``command=eval``, ``predict`` and ``export``."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import pytorch_lightning as pl

from trainer.app.build.blocks import build_blocks
from trainer.app.build.data import setup_of
from trainer.app.build.init_from import reload_initial_file
from trainer.app.build.task import build_task, builds_layers_in_hooks, evaluation_arguments
from trainer.app.build.trainer import build_trainer
from trainer.app.config.schema import Settings
from trainer.app.console import without_load_reports
from trainer.app.launch.ranks import RankContext
from trainer.app.launch.topology import JoinedEnvironment
from trainer.app.run.folder import RunFolder
from trainer.chain import Block, Refused, Split, Trait, deferred
from trainer.engine.checkpoint.files.remote import Location, for_lightning
from trainer.engine.checkpoint.io import peek
from trainer.engine.export import EvaluationStrategy
from trainer.engine.lightning.supervision import leave_signals_alone


class TrainedRun:
    """The task, the data and a Trainer for one rank. The checkpoint's weights are not loaded yet.

    Args:
        settings: The run's config, with the command's overrides.
        checkpoint: The checkpoint file or folder to use.
        folder: Where the command writes its results.
        context: This rank.
    """

    def __init__(
        self, settings: Settings, checkpoint: Location, folder: RunFolder, context: RankContext
    ) -> None:
        self.settings, self.checkpoint, self.folder = settings, for_lightning(checkpoint), folder
        self.weights_only = not settings.checkpoint.trust
        contents = peek(checkpoint, self.weights_only)
        self.step = contents.get("global_step")
        world_size = context.topology.world_size
        self.strategy = _CommandStrategy(settings, world_size)
        if settings.command == "export":
            defer = checkpoint.is_dir() or any(map(_is_for_large_models, self.strategy.trained_with))
        else:
            defer = world_size > 1 and self.strategy.splits == Split.WEIGHTS
        with without_load_reports():
            self.task, self.data = build_task(
                settings, context.ranks, context.local_rank, contents, defer=defer
            )
        if settings.command == "export" and deferred.applies_to(self.task):
            self.strategy = _CommandStrategy(settings, world_size, streams=True)
        self.trainer = build_trainer(
            pl.Trainer,
            self.task,
            self.data,
            strategy=self.strategy,
            accelerator=context.topology.accelerator,
            devices=context.topology.devices,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            **evaluation_arguments(settings),
        )
        leave_signals_alone(self.trainer)

    @property
    def weights(self) -> str:
        """Which weights the latest evaluation used: ``averaged`` or ``live``."""
        return "averaged" if self.strategy.averaged else "live"

    def skip_data_setup(self) -> None:
        """Lets the command work without the training files, unless the task may build layers from them."""
        if builds_layers_in_hooks(self.task):
            setup_of(self.data).now()
        setup_of(self.data).idle = True


def _is_for_large_models(block: Block) -> bool:
    return block.splits() == Split.WEIGHTS or Trait.FREEZES_MODEL in block.traits()


class _CommandStrategy(EvaluationStrategy):
    """Evaluates the weights that the command's ``weights`` key asks for."""

    def __init__(self, settings: Settings, world_size: int, streams: bool = False) -> None:
        self.command = settings.command
        self.requested = getattr(settings, settings.command).weights
        super().__init__(
            build_blocks(settings),
            world_size,
            live=self.requested == "live",
            streams=streams,
            # As in training, so that metrics are the mean over all ranks, with or without sync_dist.
            exact_resume=True,
            timeout=timedelta(seconds=settings.cluster.timeout),
            cluster_environment=JoinedEnvironment(),
        )

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        reload_initial_file(self._module, self.trained_with, checkpoint_path, weights_only)
        return super().load_checkpoint(checkpoint_path, weights_only)

    @contextmanager
    def weights_to_evaluate(self) -> Iterator[None]:
        with super().weights_to_evaluate():
            if self.requested == "averaged" and not self.averaged:
                raise Refused(f"{self.command}.weights=averaged: the run kept no average. Use live, or auto.")
            yield
