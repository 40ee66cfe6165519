"""Keeps a run's folder up to date while it trains."""

import logging
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import Logger
from torch.nn.parameter import is_lazy

from trainer.app.build.task import save_data_facts
from trainer.app.config.saved import SavedConfig
from trainer.app.console import log_to
from trainer.app.run.environment import record_environment
from trainer.app.run.folder import RunFolder, read_json
from trainer.chain import Refused
from trainer.engine.callbacks.progress import Meter, total_steps
from trainer.engine.callbacks.supervisor import Supervisor
from trainer.engine.checkpoint import atomic
from trainer.engine.checkpoint.serialize import plain

log = logging.getLogger("trainer")

_WRITTEN = ("metrics.csv", "train.log", "data.json")


@dataclass
class Job:
    """All that the ranks need, settled before they start."""

    recipe: SavedConfig
    folder: RunFolder
    checkpoint: Path | None = None
    forked_from: RunFolder | None = None
    """The run whose history and best checkpoint a new folder starts with."""
    changes: list[str] = field(default_factory=list)
    saved: dict[str, Any] = field(default_factory=dict)
    """What the checkpoint says of its run."""
    initial_state: str = ""
    """A digest of the task as it was built."""

    @property
    def changed_keys(self) -> tuple[str, ...]:
        return tuple(line.partition(":")[0] for line in self.changes)


class Recorder(pl.Callback):
    """Writes nothing until training starts, so that a refused run leaves its folder as it was."""

    def __init__(self, job: Job, supervisor: Supervisor, loggers: dict[str, Logger]) -> None:
        self.job, self.supervisor, self.meter = job, supervisor, Meter(supervisor)
        self.loggers = loggers
        self.first_step: int | None = None
        self.before: dict[Path, str] = {}
        self.new: list[Path] = []
        self.began = time.monotonic()
        self.earlier_seconds = read_json(job.folder.summary).get("seconds", 0) if job.checkpoint else 0
        supervisor.after_save.append(self.write)

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.supervisor.requests.deferred = True
        self.open(trainer)
        total = total_steps(trainer)
        count = sum(
            param.numel() for param in module.parameters() if param.requires_grad and not is_lazy(param)
        )
        log.info(
            f"Training {count:,} parameters {f'to step {total}' if total else 'with no known end'}, on "
            f"{trainer.world_size} x {trainer.strategy.root_device.type}, in {self.job.folder}"
        )
        if (threads := self.job.saved.get("threads")) not in (
            None,
            torch.get_num_threads(),
        ) and module.device.type == "cpu":
            log.warning(
                f"The run had {threads} threads in each process and now has "
                f"{torch.get_num_threads()}, so sums may round differently. OMP_NUM_THREADS sets the number."
            )

    def on_save_checkpoint(self, trainer: Any, module: pl.LightningModule, checkpoint: dict) -> None:
        if trainer.is_global_zero:
            recipe = asdict(self.job.recipe)
            recipe["config"]["resume"] = None
            versions = {key: logger.version for key, logger in self.loggers.items()}
            checkpoint["run"] = {
                "recipe": recipe,
                "threads": torch.get_num_threads(),
                "pace": trainer.pace(),
                "initial_state": self.job.initial_state,
                "loggers": plain(versions),
            }

    def open(self, trainer: pl.Trainer) -> None:
        if not trainer.is_global_zero:
            return
        folder, parent = self.job.folder, self.job.forked_from
        self.first_step = trainer.global_step
        kept = (folder.config, folder.origin, folder.summary, folder.environment)
        self.before = {path: path.read_text(encoding="utf-8") for path in kept if path.exists()}
        self.new = [path for name in _WRITTEN if not (path := folder.path / name).exists()]
        self.new += [path for path in kept if path not in self.before]
        if self.job.checkpoint is None:
            folder.summary.unlink(missing_ok=True)
        folder.write_recipe(self.job.recipe)
        record_environment(folder.environment, resumed=self.job.checkpoint is not None)
        for name in ("metrics.csv", "train.log"):
            if parent is not None and (parent.path / name).exists():
                atomic.copy(parent.path / name, folder.path / name)
        save_data_facts(trainer.datamodule, folder.path)  # type: ignore[attr-defined]
        log_to(folder.log)
        # A second Ctrl-C leaves no time for anything else.
        self.supervisor.requests.before_abort = lambda: folder.update_summary(status="interrupted")
        self.write(trainer, status="running", error=None)

    def write(self, trainer: Any, **values: Any) -> None:
        if trainer.is_global_zero:
            update = partial(
                self.job.folder.update_summary,
                step=trainer.global_step,
                metrics=self.supervisor.metrics,
                chain=trainer.strategy.chain.plan.names,
                world_size=trainer.world_size,
                seconds=round(self.earlier_seconds + time.monotonic() - self.began, 2),
                **self.meter.figures(trainer),
                **values,
            )
            self.supervisor.writer.run(update)

    def on_exception(self, trainer: pl.Trainer, module: pl.LightningModule, exception: BaseException) -> None:
        if isinstance(exception, Refused) and trainer.global_step == self.first_step:
            # Some refusals need the first batch.
            log_to(None)
            for path in self.new:
                path.unlink(missing_ok=True)
            for path, text in self.before.items():
                atomic.write_text(path, text)
        elif self.supervisor.started:
            with suppress(OSError):
                self.supervisor.logger.flush()
                self.write(trainer)
