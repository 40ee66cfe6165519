"""A run's checkpoints folder: last.ckpt, best.ckpt, and the newest few as step-N.ckpt."""

import itertools
import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.chain import Refused
from trainer.engine import files
from trainer.engine.checkpoint_io import find_damage, peek

log = logging.getLogger("trainer")


@dataclass(frozen=True)
class Best:
    monitor: str
    mode: str
    score: float
    step: int

    def beats(self, other: "Best | None") -> bool:
        if other is None:
            return True
        return self.score < other.score if self.mode == "min" else self.score > other.score


def best_of(checkpoint: dict[str, Any]) -> Best | None:
    saved = checkpoint.get("supervisor", {}).get("best")
    return Best(**saved) if saved else None


class Shelf:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.last, self.best = folder / "last.ckpt", folder / "best.ckpt"

    def numbered(self) -> dict[int, Path]:
        """The step files, newest first."""
        matches = (re.fullmatch(r"step-(\d+)\.ckpt", path.name) for path in self.folder.glob("step-*.ckpt"))
        return dict(sorted(((int(m[1]), self.folder / m[0]) for m in matches if m), reverse=True))

    def candidates(self) -> list[Path]:
        paths = self.last, files.previous_of(self.last), *self.numbered().values(), self.best
        return [path for path in paths if path.exists()]

    def newest_whole(self) -> Path:
        """The checkpoint to resume from. Names each damaged one that it passes over."""
        damaged: list[str] = []
        for path in self.candidates():
            damage = find_damage(path)
            if damage is None:
                for note in damaged:
                    log.warning(f"{note} Using {path.name} instead.")
                return path
            damaged.append(f"{path} is damaged: {damage}.")
        raise Refused(
            *damaged, f"resume: {self.folder} holds no whole checkpoint. Restore one, or start anew."
        )

    def record(self, step: int, is_best: bool, keep: int | None) -> None:
        """Files the last.ckpt that was just written."""
        if is_best:
            # A copy, so that damage to one of the two never takes both.
            files.copy(self.last, self.best)
        if keep != 0:
            files.link(self.last, self.folder / f"step-{step}.ckpt")
        for path in [] if keep is None else list(self.numbered().values())[keep:]:
            files.remove(path)

    def continue_from(self, source: Path, step: int) -> None:
        """Makes ``source`` the newest checkpoint here. Later or damaged ones move aside, and none is lost."""
        for leftover in self.folder.glob(f".*{files.PARTIAL}"):
            files.erase(leftover)
        if source.resolve() == self.last.resolve():
            return
        later = [path for number, path in self.numbered().items() if number > step]
        later += [path for number, path in self.numbered().items() if number == step and find_damage(path)]
        if later or self.last.exists():
            aside = next(p for n in itertools.count(1) if not (p := self.folder / f"replaced-{n}").exists())
            aside.mkdir()
            for path in later:
                path.rename(aside / path.name)
            for path in (self.last, self.folder.parent / "metrics.csv"):
                if path.exists():
                    files.copy(path, aside / path.name)
            log.info(f"The run goes back to step {step}. What came later is kept in {aside}.")
        files.copy(source, self.last)

    def recover_best(
        self, claimed: Best | None, step: int, rule: tuple[str, str], trust: bool
    ) -> Best | None:
        """The best that this folder really holds, under ``rule``, once last.ckpt is that of ``step``."""
        held = None
        if self.best.exists():
            if damage := find_damage(self.best):
                log.warning(f"{self.best} is damaged: {damage}. It will be written again.")
            else:
                held = best_of(peek(self.best, not trust))
        held, claimed = (
            best if best and (best.monitor, best.mode) == rule else None for best in (held, claimed)
        )
        if claimed is not None and claimed.beats(held):
            # A kill can come between writing last.ckpt and copying it.
            source = self.last if claimed.step == step else self.numbered().get(claimed.step)
            if source is not None and find_damage(source) is None:
                files.copy(source, self.best)
                return claimed
        return held
