"""Runs a sweep's jobs, each in a folder that a resumed sweep finds again by its config.

Hydra's launchers may run jobs in other processes, so jobs report through files.
"""

import fcntl
import itertools
import json
import logging
import os
import secrets
import shlex
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trainer.app.config.saved import SavedConfig
from trainer.app.config.schema import Config
from trainer.app.config.validation import validate
from trainer.app.console import format_table, log_to, program_name
from trainer.app.importing import import_engine
from trainer.app.launch.outcome import Outcome
from trainer.app.launch.requeue import let_submitit_requeue
from trainer.app.run.folder import RunFolder, read_json, runs_under, write_json
from trainer.app.run.resume import AUTO, differences
from trainer.chain import Refused
from trainer.engine.checkpoint.policy import monitored

log = logging.getLogger("trainer")

# These keys change how a job is run and saved, but not what it learns.
_INCIDENTAL = ("checkpoint.", "cluster.", "sweep.", "trainer.enable_progress_bar")


class SweepEnded(BaseException):
    """Ends a sweep early. Hydra's launcher would continue after an ordinary exception."""


def _this_process() -> tuple[str, int]:
    return socket.gethostname(), os.getpid()


@dataclass
class Sweep:
    """One command's run of a sweep, whose jobs have their folders under ``root``."""

    root: Path
    resumes: bool
    """Whether the command has a ``resume=``."""
    owner: tuple[str, int] = field(default_factory=_this_process)
    """The host and the process id of the command."""
    rows: list[dict[str, Any]] = field(default_factory=list)
    """What each job reported, once the sweep has ended."""
    _earlier_configs: dict[Path, SavedConfig | None] = field(default_factory=dict)
    _attempt_name: str = field(default_factory=lambda: secrets.token_hex(4))

    @property
    def _reports(self) -> Path:
        """The folder that jobs report to. Each command has its own, so a job left queued finds none."""
        return self.root / ".jobs" / self._attempt_name

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Locks the sweep's folder while its jobs run, and prints the table of results at the end."""
        with RunFolder(self.root).claimed():
            # Taking the lock creates a checkpoints folder, which a sweep does not need.
            with suppress(OSError):
                RunFolder(self.root).checkpoints.rmdir()
            shutil.rmtree(self._reports.parent, ignore_errors=True)
            self._reports.mkdir(parents=True)
            try:
                with suppress(SweepEnded):
                    yield
            finally:
                self.rows = [read_json(path) for path in sorted(self._reports.glob("*.json"))]
                shutil.rmtree(self._reports.parent, ignore_errors=True)
                self._finish()

    def _finish(self) -> None:
        # Hydra makes a job's folder before the job can be matched to an older one.
        for row in self.rows:
            with suppress(OSError):
                Path(row["offered"]).rmdir()
        if rows := [row for row in self.rows if "folder" in row]:
            log.info(f"\n{_table(rows)}")
            overrides = shlex.quote(f"hydra.sweep.dir={RunFolder(self.root)}")
            if not self.resumes:
                overrides = f"resume=auto {overrides}"
            if self.exit_code or any(row["status"] != "finished" for row in rows):
                log.info(f"To go on with this sweep, repeat its command with: {overrides}")
            named = shlex.quote(f"run={RunFolder(self.root)}")
            log.info(f"To compare its jobs: {program_name()} command=report {named}")

    @property
    def exit_code(self) -> int:
        """The code of a signal that stopped a job, or the one that all jobs share, or else 1."""
        codes = {row["code"] for row in self.rows if "folder" in row} or {0}
        return max(codes) if len(codes) == 1 or max(codes) > 2 else 1

    def run(self, saved_config: SavedConfig, offered: Path, number: int) -> float | None:
        """Runs one job, and returns its monitored metric for the sweeper, if there is one.

        Args:
            saved_config: The job's config.
            offered: The folder that Hydra made for it. A resumed sweep may use another.
            number: Hydra's number for the job.
        """
        row: dict[str, Any] = {"offered": str(offered)}
        if not self._reports.exists() or (self._reports / "stop").exists():
            log.info(f"Job {number} does not start, because its sweep has ended.")
            self._report(number, row)
            return None
        monitor = saved_config.config.get("checkpoint", {}).get("monitor")
        folder, requeued = self._take_folder(saved_config, offered, number)
        if url := saved_config.checkpoint_url(folder.path):
            # Each job has a place of its own there, named as its folder is.
            own = "/".join([url.rstrip("/"), self.root.name, *folder.path.relative_to(self.root).parts])
            saved_config = saved_config.with_checkpoint_url(own)
        row |= {"folder": str(folder.path), "overrides": saved_config.overrides, "monitor": monitor}
        self._report(number, {**row, "status": "failed", "code": 1})
        log.info(f"\nJob {folder}: {' '.join(saved_config.overrides)}")
        log_to(None)
        if folder.has_checkpoint and (requeued or saved_config.config["resume"] is not None):
            # A job that branched from a checkpoint has its own by now.
            saved_config = replace(saved_config, config={**saved_config.config, "resume": AUTO})
        outcome = _run_or_keep(saved_config, folder)
        in_own_process = _this_process() == self.owner
        if outcome.status == "finished" and not in_own_process:
            outcome.signal = 0
        metrics = read_json(folder.summary).get("metrics", {}) if outcome.status == "finished" else {}
        score = monitored(metrics, monitor)
        status = outcome.recorded_status
        self._report(number, {**row, "status": status, "code": outcome.exit_code, "score": score})
        stops = status == "failed" and saved_config.config["sweep"]["stop_on_failure"] is True
        if in_own_process and (stops or outcome.signal):
            raise SweepEnded
        if stops:
            with suppress(FileNotFoundError):
                (self._reports / "stop").touch()
        # A signal to a job in another process, such as its time limit, concerns that job alone.
        let_submitit_requeue(outcome)
        return score

    def _report(self, number: int, row: dict[str, Any]) -> None:
        # submitit may run one job as several tasks, and the sweep's own process may have ended.
        if _this_process() == self.owner or os.environ.get("SLURM_PROCID", "0") == "0":
            with suppress(FileNotFoundError):
                write_json(self._reports / f"{number:08}.json", row)

    def _take_folder(self, saved_config: SavedConfig, offered: Path, number: int) -> tuple[RunFolder, bool]:
        """Returns the job's folder, and whether the job has taken it before, as a requeued one has."""
        with (self._reports / "taken").open("a+", encoding="utf-8") as file:
            with suppress(OSError):
                fcntl.lockf(file, fcntl.LOCK_EX)
            file.seek(0)
            by_number = {job: Path(path) for job, path in map(json.loads, file)}
            if number in by_number:
                return RunFolder(by_number[number]), True
            folder = RunFolder(offered)
            if saved_config.config["resume"] is not None:
                # Two jobs of one sweep can have the same config.
                taken = set(by_number.values())
                folder = self._older_folder(saved_config, offered, taken) or _free_folder(offered, taken)
            file.write(f"{json.dumps([number, str(folder.path)])}\n")
        return folder, False

    def _older_folder(self, saved_config: SavedConfig, offered: Path, taken: set[Path]) -> RunFolder | None:
        """Returns the folder of an earlier job with the same config, unless another job has taken it."""
        if not self._earlier_configs:
            self._earlier_configs = {
                folder.path: folder.read_saved_config() for folder in runs_under(self.root)
            }
        for path in sorted(self._earlier_configs.keys() - taken, key=lambda path: (path != offered, path)):
            saved = self._earlier_configs[path]
            if saved and _same_job(
                saved.with_run_folder(path), saved_config.following(saved).with_run_folder(path)
            ):
                return RunFolder(path)
        return None


def _free_folder(offered: Path, taken: set[Path]) -> RunFolder:
    """Returns ``offered`` if it is unused, or else the first unused numbered folder beside it."""
    stem = "" if offered.name.isdigit() else f"{offered.name}-"
    paths = itertools.chain([offered], (offered.with_name(f"{stem}{n}") for n in itertools.count()))
    return next(RunFolder(path) for path in paths if path not in taken and not RunFolder(path).holds_run)


def _same_job(saved: Config, wanted: Config) -> bool:
    return all(key.startswith(_INCIDENTAL) for key in differences(saved, wanted))


def _run_or_keep(saved_config: SavedConfig, folder: RunFolder) -> Outcome:
    # Imported here, so that the command line starts without torch.
    import_engine()
    from trainer.app.commands.job import record_failure, run_job
    from trainer.app.commands.sweep.data_check import train_in_sweep

    try:
        if saved_config.config["resume"] == AUTO and read_json(folder.summary).get("status") == "finished":
            return _keep_finished(saved_config, folder)
        settings = validate(saved_config.config)
        if settings.command == "plan":
            from trainer.app.commands.plan.command import plan

            return plan(saved_config, folder)
        if settings.command != "train":
            raise Refused(f"command={settings.command} works on one folder, so it cannot be swept.")
        outcome = run_job(saved_config, settings, folder, isolated=True, work=train_in_sweep)
    except Refused as refusal:
        outcome = Outcome.of(refusal)
        log.error(f"Refused: {refusal}")
    if outcome.status == "refused" and not folder.holds_run:
        folder.path.mkdir(parents=True, exist_ok=True)
        record_failure(saved_config, folder, outcome)
    return outcome


def _keep_finished(saved_config: SavedConfig, folder: RunFolder) -> Outcome:
    """Keeps the result of a job that an earlier command finished, unless its data has changed."""
    from trainer.app.commands.sweep.data_check import check_finished_job
    from trainer.engine.data.base import ALLOW_CHANGED_DATA

    if not folder.has_checkpoint:
        log.warning("Finished earlier, and kept. It has no checkpoint to tell whether its data has changed.")
        return Outcome("finished")
    outcome = check_finished_job(saved_config, folder)
    changed = ALLOW_CHANGED_DATA in outcome.error
    if changed and validate(saved_config.config).checkpoint.allow_changed_data:
        log.warning("Finished earlier, and kept, although its data has changed since.")
        return Outcome("finished")
    if outcome.status == "finished":
        log.info("Finished earlier, and kept.")
    elif outcome.error:
        fix = " To run every job on the new data, set another hydra.sweep.dir." if changed else ""
        log.error(f"{outcome.trace}Finished earlier, but left out of the table: {outcome.error}{fix}")
    return outcome


def _table(rows: list[dict[str, Any]]) -> str:
    shared = set.intersection(*(set(row["overrides"]) for row in rows)) if len(rows) > 1 else set()
    lines = [["job", "status", rows[0]["monitor"] or "metric", "overrides"]]
    for row in rows:
        own = " ".join(line for line in row["overrides"] if line not in shared)
        score = "-" if row.get("score") is None else f"{row['score']:.4f}"
        lines.append([Path(row["folder"]).name, row["status"], score, own])
    return format_table(lines)
