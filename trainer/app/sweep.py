"""Sweeps: a folder for each job, found again by its config, and a table at the end."""

import itertools
import logging
import math
from dataclasses import dataclass, field
from pathlib import Path

from trainer.app.outcome import Outcome
from trainer.app.output import log_to
from trainer.app.recipe import Recipe
from trainer.app.resuming import AUTO, differences
from trainer.app.run_folder import RunFolder, read_json
from trainer.app.settings import Config, validate
from trainer.chain import Refused

log = logging.getLogger("trainer")

# These steer how a job is run and kept, and not what it learns.
_INCIDENTAL = ("checkpoint.", "cluster.", "sweep.", "trainer.enable_progress_bar")


class SweepEnded(BaseException):
    """Passes through Hydra's launcher, which would go on after an ordinary exception."""


@dataclass
class Row:
    folder: RunFolder
    overrides: list[str]
    outcome: Outcome
    monitor: str | None
    score: float


@dataclass
class Sweep:
    rows: list[Row] = field(default_factory=list)
    _known: dict[Path, Recipe | None] = field(default_factory=dict)

    def run(self, recipe: Recipe, offered: Path, root: Path, overrides: list[str]) -> float:
        """Runs one job, and returns its monitored metric for the sweeper: NaN if there is none."""
        folder = self._folder_for(recipe, offered, root)
        log.info(f"\nJob {folder}: {' '.join(overrides)}")
        log_to(None)
        outcome = self._attempt(recipe, folder)
        monitor = recipe.config.get("checkpoint", {}).get("monitor")
        metrics = read_json(folder.summary).get("metrics", {}) if outcome.status == "finished" else {}
        score = math.nan if metrics.get(monitor) is None else metrics[monitor]
        self.rows.append(Row(folder, overrides, outcome, monitor, score))
        if outcome.signal or (
            outcome.status != "finished" and recipe.config["sweep"]["stop_on_failure"] is True
        ):
            raise SweepEnded
        return score

    def _attempt(self, recipe: Recipe, folder: RunFolder) -> Outcome:
        from trainer.app.job import record_failure, run_job

        if recipe.config["resume"] == AUTO and read_json(folder.summary).get("status") == "finished":
            log.info("Finished earlier, and kept.")
            return Outcome("finished")
        try:
            outcome = run_job(recipe, validate(recipe.config), folder, isolated=True)
        except Refused as refusal:
            outcome = Outcome.of(refusal)
            log.error(f"Refused: {refusal}")
        if outcome.status == "refused" and not folder.holds_run:
            folder.path.mkdir(parents=True, exist_ok=True)
            record_failure(recipe, folder, outcome)
        return outcome

    def _folder_for(self, recipe: Recipe, offered: Path, root: Path) -> RunFolder:
        if recipe.config["resume"] != AUTO:
            return RunFolder(offered)
        # Two jobs of one sweep can have the same config.
        taken = {row.folder.path for row in self.rows}
        found = sorted(
            (origin.parent for origin in root.rglob(RunFolder(root).origin.name)), key=offered.__ne__
        )
        for path in (path for path in found if path not in taken):
            if path not in self._known:
                self._known[path] = RunFolder(path).read_recipe()
            if (saved := self._known[path]) and _same_job(saved.config, recipe.placed_in(path)):
                return RunFolder(path)
        numbered = (
            offered.with_name(f"{n}" if offered.name.isdigit() else f"{offered.name}-{n}")
            for n in itertools.count()
        )
        return next(
            free for path in itertools.chain([offered], numbered) if not (free := RunFolder(path)).holds_run
        )

    def table(self) -> str:
        shared = set.intersection(*(set(row.overrides) for row in self.rows)) if len(self.rows) > 1 else set()
        lines = [("job", "status", self.rows[0].monitor or "metric", "overrides")]
        for row in self.rows:
            own = " ".join(line for line in row.overrides if line not in shared)
            status = row.outcome.status.replace("refused", "failed")
            lines.append(
                (row.folder.path.name, status, "-" if math.isnan(row.score) else f"{row.score:.4f}", own)
            )
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

    @property
    def exit_code(self) -> int:
        codes = {row.outcome.exit_code for row in self.rows} or {0}
        return max(codes) if len(codes) == 1 or max(codes) > 2 else 1


def _same_job(saved: Config, wanted: Config) -> bool:
    return all(key.startswith(_INCIDENTAL) for key in differences(saved, wanted))
