"""Resumes an Optuna sweep: its earlier trials are queued first, and their folders supply the results."""

from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from trainer.app.config.overrides import key_of, parse, quoted
from trainer.app.run.folder import runs_under
from trainer.chain import Refused

_STUDY = "sweep"


def sweeper_overrides(config: DictConfig, given: list[str], root: Path, resuming: bool) -> list[str]:
    """Returns the overrides that give Optuna the monitored metric's direction, and any earlier trials."""
    sweeper = config.hydra.sweeper
    if "optuna" not in sweeper._target_:
        return []
    added = []
    if config.checkpoint.mode == "max" and "hydra.sweeper.direction" not in map(key_of, given):
        added.append("hydra.sweeper.direction=maximize")
    earlier = len(runs_under(root)) if resuming else 0
    if earlier:
        if sweeper.storage is not None:
            raise Refused(
                "hydra.sweeper.storage would count the earlier trials twice, because resume=auto takes them "
                "from the sweep's folder. Set it to null."
            )
        storage = (
            f"{{_target_:{__name__}.storage_with_trials,root:{quoted(str(root))},direction:${{..direction}}}}"
        )
        added += [f"hydra.sweeper.storage={storage}", f"hydra.sweeper.study_name={_STUDY}"]
        seed = sweeper.sampler.get("seed")
        if seed is not None:
            # The same seed would draw the earlier trials again.
            added.append(f"hydra.sweeper.sampler.seed={seed + earlier}")
    return added


def storage_with_trials(root: str, direction: Any) -> Any:
    """Returns an Optuna storage whose study has the runs under ``root`` queued. Hydra calls this."""
    import optuna

    storage = optuna.storages.InMemoryStorage()
    study = optuna.create_study(
        storage=storage, study_name=_STUDY, direction=getattr(direction, "name", direction)
    )
    for folder in runs_under(Path(root)):
        if saved_config := folder.read_saved_config():
            study.enqueue_trial({line.partition("=")[0]: _value(line) for line in saved_config.overrides})
    return storage


def _value(line: str) -> Any:
    """Returns an override's value in the form in which the sweeper lists its choices."""
    value = parse(line).value()
    return value if isinstance(value, bool | int | float) else line.partition("=")[2]
