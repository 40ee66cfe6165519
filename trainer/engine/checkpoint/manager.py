"""A run's checkpoints folder: last.ckpt, best.ckpt, and the newest few as step-N.ckpt."""

import itertools
import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.chain import Refused
from trainer.engine.checkpoint.files import atomic, transfer
from trainer.engine.checkpoint.files.remote import Location
from trainer.engine.checkpoint.io import find_damage, peek

log = logging.getLogger("trainer")


@dataclass(frozen=True)
class Best:
    """The best score of the monitored metric so far, and the step that reached it."""

    monitor: str
    mode: str
    score: float
    step: int

    def beats(self, other: "Best | None") -> bool:
        """Whether this score is strictly better than ``other``'s."""
        if other is None:
            return True
        return self.score < other.score if self.mode == "min" else self.score > other.score


def best_of(checkpoint: dict[str, Any]) -> Best | None:
    """Returns the best score that ``checkpoint`` records, if any."""
    saved = checkpoint.get("supervisor", {}).get("best")
    return Best(**saved) if saved else None


class CheckpointManager:
    """Keeps the checkpoints in ``folder``, each of which is a file or a sharded folder.

    Args:
        folder: On a disk or in object storage.
        history: The run's metrics.csv. By default it lies beside ``folder``.
    """

    def __init__(self, folder: Location, history: Path | None = None) -> None:
        self.folder = folder
        self.history: Location = history or folder.parent / "metrics.csv"
        self.last = folder / "last.ckpt"
        self.best = folder / "best.ckpt"

    def numbered(self) -> dict[int, Location]:
        """Returns the step-N.ckpt checkpoints by step, newest first."""
        matches = (re.fullmatch(r"step-(\d+)\.ckpt", path.name) for path in self.folder.glob("step-*.ckpt"))
        return dict(sorted(((int(m[1]), self.folder / m[0]) for m in matches if m), reverse=True))

    def candidates(self) -> list[Location]:
        """Returns the checkpoints that exist, in the order in which a resume tries them."""
        previous = atomic.previous_of(self.last)  # type: ignore[type-var]
        paths = self.last, previous, *self.numbered().values(), self.best
        return [path for path in paths if path.exists()]

    def newest_intact(self) -> Location:
        """Returns the newest intact checkpoint, and logs each damaged one that it skips.

        Raises:
            Refused: If there is none.
        """
        damaged: list[str] = []
        for path in self.candidates():
            damage = find_damage(path)
            if damage is None:
                for note in damaged:
                    log.warning(f"{note} Using {path.name} instead.")
                return path
            damaged.append(f"{path} is damaged: {damage}.")
        raise Refused(
            *damaged, f"resume: {self.folder} holds no intact checkpoint. Restore one, or start a new run."
        )

    def record(self, step: int, is_best: bool, keep: int | None) -> None:
        """Keeps the last.ckpt that was just written as step-N.ckpt, and as best.ckpt if it ``is_best``.

        Only the newest ``keep`` numbered checkpoints stay. None keeps all.
        """
        if is_best:
            # A copy, so that damage to one of the two never takes both.
            transfer.copy(self.last, self.best)
        if keep != 0:
            transfer.link(self.last, self.folder / f"step-{step}.ckpt")
        if keep is not None:
            for path in list(self.numbered().values())[keep:]:
                transfer.remove(path)

    def continue_from(self, source: Location, step: int) -> None:
        """Makes ``source`` the newest checkpoint here. Later or damaged ones move aside, and none is lost."""
        transfer.erase_leftovers(self.folder)
        if source.resolve() == self.last.resolve():
            return
        later = [path for number, path in self.numbered().items() if number > step]
        if self.best.exists() and not find_damage(self.best) and _step_of(self.best) > step:
            later.append(self.best)
        later += [path for number, path in self.numbered().items() if number == step and find_damage(path)]
        if later or self.last.exists():
            names = (self.folder / f"replaced-{number}" for number in itertools.count(1))
            aside = next(path for path in names if not path.exists() and not any(path.glob("*")))
            aside.mkdir()
            for path in later:
                transfer.move(path, aside / path.name)
            for path in (self.last, self.history):
                if path.exists():
                    transfer.copy_as_it_is(path, aside / path.name)
            log.info(f"The run continues from step {step}. The files that this replaces are in {aside}.")
        transfer.copy(source, self.last)

    def recover_best(
        self, claimed: Best | None, source: Location, step: int, rule: tuple[str, str], trust: bool
    ) -> Best | None:
        """Makes best.ckpt the checkpoint that ``source`` records as the best so far.

        A kill can come before best.ckpt is written, and a run that branches from another starts without one.

        Args:
            claimed: The best score that ``source`` records.
            source: The checkpoint that the run resumes from.
            step: The step of ``source``.
            rule: This run's monitored metric and mode.
            trust: Whether checkpoints may hold Python objects.

        Returns:
            ``claimed``, or None if it was chosen by another rule or its checkpoint is gone.
        """
        if claimed is None or (claimed.monitor, claimed.mode) != rule:
            return None
        origin = CheckpointManager(source.parent)
        candidates: list[Location | None] = [self.best, self.last if claimed.step == step else origin.best]
        candidates += [manager.numbered().get(claimed.step) for manager in (self, origin)]
        for path in dict.fromkeys(candidates):
            if path is None or not path.exists():
                continue
            if damage := find_damage(path):
                log.warning(f"{path} is damaged: {damage}.")
            elif peek(path, not trust).get("global_step") == claimed.step:
                if path != self.best:
                    transfer.copy(path, self.best)
                return claimed
        log.warning(f"The best checkpoint, of step {claimed.step}, is gone. The next one replaces it.")
        return None


def _step_of(path: Location) -> int:
    """Returns a checkpoint's step. One that cannot be loaded safely counts as step 0, and so is not moved."""
    try:
        return peek(path).get("global_step", 0)
    except Refused:
        return 0
