"""Sweeps: a folder for each job, found again by its config, and a table at the end.

Hydra's launchers may run jobs in other processes, so jobs report through files.
"""

import fcntl
import itertools
import json
import logging
import os
import secrets
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trainer.app.config.saved import SavedConfig
from trainer.app.config.schema import Config, validate
from trainer.app.console import format_table, log_to
from trainer.app.importing import import_engine
from trainer.app.launch.outcome import Outcome
from trainer.app.launch.requeue import let_submitit_requeue
from trainer.app.run.folder import RunFolder, read_json, runs_under, write_json
from trainer.app.run.resume import AUTO, differences
from trainer.chain import Refused
from trainer.engine.checkpoint.policy import monitored

log = logging.getLogger("trainer")

# These steer how a job is run and kept, and not what it learns.
_INCIDENTAL = ("checkpoint.", "cluster.", "sweep.", "trainer.enable_progress_bar")


class SweepEnded(BaseException):
    """Passes through Hydra's launcher, which would go on after an ordinary exception."""


def _this_process() -> tuple[str, int]:
    return socket.gethostname(), os.getpid()


@dataclass
class Sweep:
    root: Path
    resumes: bool
    """Whether the command has a ``resume=``."""
    owner: tuple[str, int] = field(default_factory=_this_process)
    rows: list[dict[str, Any]] = field(default_factory=list)
    _known: dict[Path, SavedConfig | None] = field(default_factory=dict)
    _attempt_name: str = field(default_factory=lambda: secrets.token_hex(4))

    @property
    def _journal(self) -> Path:
        """Exists while this command runs. A job that an earlier command left queued has another."""
        return self.root / ".jobs" / self._attempt_name

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Holds the sweep's folder, and prints the table on leaving."""
        with RunFolder(self.root).claimed():
            # The lock's own trial folder is of no use here.
            with suppress(OSError):
                RunFolder(self.root).checkpoints.rmdir()
            shutil.rmtree(self._journal.parent, ignore_errors=True)
            self._journal.mkdir(parents=True)
            try:
                with suppress(SweepEnded):
                    yield
            finally:
                self.rows = [read_json(path) for path in sorted(self._journal.glob("*.json"))]
                shutil.rmtree(self._journal.parent, ignore_errors=True)
                self._close()

    def _close(self) -> None:
        # Hydra makes a job's folder before the job can be matched to an older one.
        for row in self.rows:
            with suppress(OSError):
                Path(row["offered"]).rmdir()
        if rows := [row for row in self.rows if "folder" in row]:
            log.info(f"\n{_table(rows)}")
            words = f"{'' if self.resumes else 'resume=auto '}hydra.sweep.dir={RunFolder(self.root)}"
            log.info(f"To go on with this sweep, repeat its command with: {words}")

    @property
    def exit_code(self) -> int:
        codes = {row["code"] for row in self.rows if "folder" in row} or {0}
        return max(codes) if len(codes) == 1 or max(codes) > 2 else 1

    def run(self, recipe: SavedConfig, offered: Path, number: int) -> float | None:
        """Runs one job, and returns its monitored metric for the sweeper, if there is one."""
        row: dict[str, Any] = {"offered": str(offered)}
        if not self._journal.exists() or (self._journal / "stop").exists():
            log.info(f"Job {number} does not start, because its sweep has ended.")
            self._report(number, row)
            return None
        monitor = recipe.config.get("checkpoint", {}).get("monitor")
        folder, requeued = self._take_folder(recipe, offered, number)
        row |= {"folder": str(folder.path), "overrides": recipe.overrides, "monitor": monitor}
        self._report(number, {**row, "status": "failed", "code": 1})
        log.info(f"\nJob {folder}: {' '.join(recipe.overrides)}")
        log_to(None)
        if folder.has_checkpoint and (requeued or recipe.config["resume"] is not None):
            # A job that branched from a checkpoint has its own by now.
            recipe = replace(recipe, config={**recipe.config, "resume": AUTO})
        outcome, in_own_process = _attempt(recipe, folder), _this_process() == self.owner
        if outcome.status == "finished" and not in_own_process:
            outcome.signal = 0
        metrics = read_json(folder.summary).get("metrics", {}) if outcome.status == "finished" else {}
        score, status = monitored(metrics, monitor), outcome.status.replace("refused", "failed")
        self._report(number, {**row, "status": status, "code": outcome.exit_code, "score": score})
        stops = status == "failed" and recipe.config["sweep"]["stop_on_failure"] is True
        if in_own_process and (stops or outcome.signal):
            raise SweepEnded
        if stops:
            with suppress(FileNotFoundError):
                (self._journal / "stop").touch()
        # A signal to a job in another process, such as its time limit, concerns that job alone.
        let_submitit_requeue(outcome)
        return score

    def _report(self, number: int, row: dict[str, Any]) -> None:
        # submitit may run one job as several tasks, and the sweep's own process may have ended.
        if _this_process() == self.owner or os.environ.get("SLURM_PROCID", "0") == "0":
            with suppress(FileNotFoundError):
                write_json(self._journal / f"{number:08}.json", row)

    def _take_folder(self, recipe: SavedConfig, offered: Path, number: int) -> tuple[RunFolder, bool]:
        """The job's folder, and whether the job has taken it before, as a requeued one has."""
        with (self._journal / "taken").open("a+", encoding="utf-8") as ledger:
            with suppress(OSError):
                fcntl.lockf(ledger, fcntl.LOCK_EX)
            ledger.seek(0)
            by_number = {job: Path(path) for job, path in map(json.loads, ledger)}
            if number in by_number:
                return RunFolder(by_number[number]), True
            folder = RunFolder(offered)
            if recipe.config["resume"] is not None:
                # Two jobs of one sweep can have the same config.
                taken = set(by_number.values())
                folder = self._older_folder(recipe, offered, taken) or _free_folder(offered, taken)
            ledger.write(f"{json.dumps([number, str(folder.path)])}\n")
        return folder, False

    def _older_folder(self, recipe: SavedConfig, offered: Path, taken: set[Path]) -> RunFolder | None:
        if not self._known:
            self._known = {folder.path: folder.read_recipe() for folder in runs_under(self.root)}
        for path in sorted(self._known.keys() - taken, key=lambda path: (path != offered, path)):
            if (saved := self._known[path]) and _same_job(
                saved.placed_in(path), recipe.following(saved).placed_in(path)
            ):
                return RunFolder(path)
        return None


def _free_folder(offered: Path, taken: set[Path]) -> RunFolder:
    stem = "" if offered.name.isdigit() else f"{offered.name}-"
    paths = itertools.chain([offered], (offered.with_name(f"{stem}{n}") for n in itertools.count()))
    return next(RunFolder(path) for path in paths if path not in taken and not RunFolder(path).holds_run)


def _same_job(saved: Config, wanted: Config) -> bool:
    return all(key.startswith(_INCIDENTAL) for key in differences(saved, wanted))


def _attempt(recipe: SavedConfig, folder: RunFolder) -> Outcome:
    import_engine()
    from trainer.app.commands.job import record_failure, run_job
    from trainer.app.commands.sweep.data_check import train_in_sweep

    try:
        if recipe.config["resume"] == AUTO and read_json(folder.summary).get("status") == "finished":
            return _keep_finished(recipe, folder)
        settings = validate(recipe.config)
        if settings.command == "plan":
            from trainer.app.commands.plan.command import plan

            return plan(recipe, folder)
        if settings.command != "train":
            raise Refused(f"command={settings.command} works on one folder, so it cannot be swept.")
        outcome = run_job(recipe, settings, folder, isolated=True, work=train_in_sweep)
    except Refused as refusal:
        outcome = Outcome.of(refusal)
        log.error(f"Refused: {refusal}")
    if outcome.status == "refused" and not folder.holds_run:
        folder.path.mkdir(parents=True, exist_ok=True)
        record_failure(recipe, folder, outcome)
    return outcome


def _keep_finished(recipe: SavedConfig, folder: RunFolder) -> Outcome:
    from trainer.app.commands.sweep.data_check import check_finished_job
    from trainer.engine.data.base import ALLOW_CHANGED_DATA

    if not folder.has_checkpoint:
        log.warning("Finished earlier, and kept. It has no checkpoint to tell whether its data has changed.")
        return Outcome("finished")
    outcome = check_finished_job(recipe, folder)
    changed = ALLOW_CHANGED_DATA in outcome.error
    if changed and validate(recipe.config).checkpoint.allow_changed_data:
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
