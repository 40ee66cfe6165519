"""Keeps a run's folder up to date while it trains."""

import logging
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, cast

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import Logger
from torch.nn.parameter import is_lazy

from trainer.app.config.saved import SavedConfig
from trainer.app.console import log_to
from trainer.app.run.ending import reached_limit, stop_reason
from trainer.app.run.environment import record_environment
from trainer.app.run.folder import RunFolder, read_json, save_data_facts
from trainer.chain import Refused
from trainer.engine.callbacks.meter import Meter
from trainer.engine.callbacks.progress import total_steps
from trainer.engine.callbacks.supervisor import Supervisor
from trainer.engine.callbacks.throughput import Throughput
from trainer.engine.checkpoint.files import atomic
from trainer.engine.checkpoint.files.remote import Location
from trainer.engine.checkpoint.serialize import plain
from trainer.engine.strategy import ChainStrategy

log = logging.getLogger("trainer")

_HISTORY_FILES = ("metrics.csv", "throughput.csv", "timeline.csv", "train.log")


@dataclass
class Job:
    """Everything that the ranks need to know, decided before they start."""

    saved_config: SavedConfig
    """The job's config, in the form that it will be saved in."""
    folder: RunFolder
    checkpoint: Location | None = None
    """The checkpoint to resume from."""
    forked_from: RunFolder | None = None
    """The run whose history and best checkpoint a new folder starts with."""
    changes: list[str] = field(default_factory=list)
    """A line for each config key that differs from the checkpoint's."""
    saved: dict[str, Any] = field(default_factory=dict)
    """What the checkpoint records about its run: see ``read_record``."""
    initial_state: str = ""
    """A hash of the task's tensors as they were built."""

    @property
    def changed_keys(self) -> tuple[str, ...]:
        return tuple(line.partition(":")[0] for line in self.changes)


class Recorder(pl.Callback):
    """Writes the run's config, environment and summary, and adds the config to every checkpoint.

    Nothing is written until training starts, so that a refused run leaves its folder as it was.
    """

    def __init__(self, job: Job, supervisor: Supervisor, loggers: dict[str, Logger]) -> None:
        self.job = job
        self.supervisor = supervisor
        self.loggers = loggers
        self.meter = Meter(supervisor)
        self.throughput: Throughput | None = None
        """Set for a run that counts tokens."""
        self._first_step: int | None = None
        self._inside_epoch = False
        self._overwritten: dict[Path, str] = {}
        self._created: list[Path] = []
        self._start_time = time.monotonic()
        self._earlier_seconds = read_json(job.folder.summary).get("seconds", 0) if job.checkpoint else 0
        supervisor.after_save.append(self.write)

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.supervisor.requests.deferred = True
        self.open(trainer)
        total = total_steps(trainer)
        count = sum(
            param.numel() for param in module.parameters() if param.requires_grad and not is_lazy(param)
        )
        # RunFolder reads this line back from the logs of release 0.1.
        log.info(
            f"Training {count:,} parameters {f'to step {total}' if total else 'with no known end'}, on "
            f"{trainer.world_size} x {trainer.strategy.root_device.type}, in {self.job.folder}"
        )
        counter = self.throughput and self.throughput.counter
        if counter and counter.budget is not None and total and total == trainer.max_steps:
            log.info("trainer.max_steps ends the run first. Set it to null to reach trainer.max_tokens.")
        threads = self.job.saved.get("threads")
        if module.device.type == "cpu" and threads not in (None, torch.get_num_threads()):
            log.warning(
                f"The run had {threads} threads in each process and now has "
                f"{torch.get_num_threads()}, so sums may round differently. OMP_NUM_THREADS sets the number."
            )

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        self._inside_epoch = not trainer.is_last_batch

    def ending(self, trainer: pl.Trainer) -> dict[str, Any]:
        """Returns the summary's ``stop_reason``, and ``limit_reached`` if an early stop fell on a limit."""
        spent = self.throughput is not None and self.throughput.counter.budget_reached
        cut_short = trainer.should_stop and self._inside_epoch
        reason = stop_reason(trainer, spent, cut_short)
        limit = reached_limit(trainer, spent, cut_short) if reason == "early_stopping" else None
        return {"stop_reason": reason, "limit_reached": limit}

    def on_save_checkpoint(self, trainer: pl.Trainer, module: pl.LightningModule, checkpoint: dict) -> None:
        if self.throughput is not None:
            self.throughput.counter.add_up(trainer)
        if trainer.is_global_zero:
            saved_config = asdict(self.job.saved_config)
            saved_config["config"]["resume"] = None
            versions = {key: logger.version for key, logger in self.loggers.items()}
            checkpoint["run"] = {
                "recipe": saved_config,
                "threads": torch.get_num_threads(),
                # The Trainer of app.build.run_length, which this package does not import.
                "pace": trainer.epoch_length(),  # type: ignore[attr-defined]
                "initial_state": self.job.initial_state,
                "loggers": plain(versions),
            }
            if self.throughput is not None:
                checkpoint["run"]["tokens"] = self.throughput.counter.tokens(trainer)
            if budget := trainer.token_budget:  # type: ignore[attr-defined]
                checkpoint["run"]["token_pace"] = budget.state

    def open(self, trainer: pl.Trainer) -> None:
        """Writes the folder's first files on rank 0, and remembers how to undo that."""
        if not trainer.is_global_zero:
            return
        folder = self.job.folder
        parent = self.job.forked_from
        self._first_step = trainer.global_step
        records = (folder.config, folder.origin, folder.summary, folder.environment)
        others = [folder.path / name for name in (*_HISTORY_FILES, "data.json")]
        self._overwritten = {path: path.read_text(encoding="utf-8") for path in records if path.exists()}
        self._created = [path for path in (*others, *records) if not path.exists()]
        if self.job.checkpoint is None:
            folder.summary.unlink(missing_ok=True)
        folder.write_saved_config(self.job.saved_config)
        record_environment(folder.environment, resumed=self.job.checkpoint is not None)
        for name in _HISTORY_FILES:
            if parent is not None and (parent.path / name).exists():
                atomic.copy(parent.path / name, folder.path / name)
        save_data_facts(trainer.datamodule, folder.path)  # type: ignore[attr-defined]
        log_to(folder.log)
        # A second Ctrl-C leaves no time for anything else.
        self.supervisor.requests.before_abort = partial(
            folder.update_summary, status="interrupted", stop_reason="signal"
        )
        self.write(trainer, status="running", error=None, stop_reason=None, limit_reached=None)

    def write(self, trainer: pl.Trainer, **values: Any) -> None:
        """Updates summary.json with the run's progress and ``values``, after any checkpoint being written."""
        if trainer.is_global_zero:
            update = partial(
                self.job.folder.update_summary,
                step=trainer.global_step,
                metrics=self.supervisor.metrics,
                chain=cast(ChainStrategy, trainer.strategy).chain.plan.names,
                world_size=trainer.world_size,
                seconds=round(self._earlier_seconds + time.monotonic() - self._start_time, 2),
                **self.meter.figures(trainer),
                **(self.throughput.figures(trainer) if self.throughput else {}),
                **values,
            )
            self.supervisor.writer.run(update)

    def on_exception(self, trainer: pl.Trainer, module: pl.LightningModule, exception: BaseException) -> None:
        if isinstance(exception, Refused) and trainer.global_step == self._first_step:
            # Some refusals need the first batch, and come after ``open``. The folder is put back as it was.
            log_to(None)
            for path in self._created:
                path.unlink(missing_ok=True)
            for path, text in self._overwritten.items():
                atomic.write_text(path, text)
        elif self.supervisor.started:
            with suppress(OSError):
                self.supervisor.logger.flush()
                self.write(trainer)
                # Lightning writes the profiler's table only for a run that ends by itself.
                trainer.profiler.describe()  # type: ignore[attr-defined]
