"""Builds users' Lightning loggers. After a resume, each logger continues the run that it was writing."""

import csv
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import CSVLogger, Logger, TensorBoardLogger

from trainer.app.config import targets
from trainer.app.config.schema import Config
from trainer.blocks._common.extras import require
from trainer.chain import Refused
from trainer.engine.lightning.packages import in_either

# The arguments by which Lightning's loggers name a run.
_RUN_ARGUMENTS = ("version", "id", "run_id", "experiment_key")


def build_loggers(config: Any, versions: dict[str, Any], step: int, is_first: bool) -> dict[str, Logger]:
    """Returns the loggers by config key.

    Args:
        config: The config's ``logger`` section.
        versions: Each logger's ``version`` by config key, as the resumed checkpoint recorded it.
        step: The step that the run resumes from.
        is_first: Whether this is rank 0, which alone writes files.
    """
    loggers = {}
    for key, section in targets.sections_in("logger", config).items():
        # The checkpoint may be somebody else's, and a mapping here could name a _target_.
        version = versions.get(key) if isinstance(versions.get(key), str | int) else None
        if version is not None:
            section = _resuming_version(key, section, version, step)
        if section["_target_"].endswith(".TensorBoardLogger") and find_spec("tensorboardX") is None:
            require("tensorboard", "tensorboard", key)
        logger = targets.build(key, section)
        if not isinstance(logger, in_either(Logger)):  # type: ignore[type-abstract]
            raise Refused(f"{key}._target_ gave a {type(logger).__name__}, which is not a Lightning logger.")
        if isinstance(logger, in_either(CSVLogger)) and version is not None and is_first:
            _keep_rows(logger, step)
        loggers[key] = logger
    return loggers


def _resuming_version(key: str, section: Config, version: str | int, step: int) -> Config:
    """Adds the arguments that make the logger continue ``version``, unless the config names another."""
    target = targets.locate(key, section["_target_"])
    accepted = [name for name in _RUN_ARGUMENTS if name in targets.parameters(target)]
    extra = {}
    if accepted and all(section.get(name) is None for name in _RUN_ARGUMENTS):
        extra[accepted[0]] = version
    if isinstance(target, type) and issubclass(target, in_either(TensorBoardLogger)):
        # Hides what a killed run logged after its last checkpoint.
        extra["purge_step"] = step
    return {**section, **extra}


def _keep_rows(logger: CSVLogger, step: int) -> None:
    """Writes back the rows before ``step``. CSVLogger deletes its file when it opens a version again."""
    path = Path(logger.log_dir, "metrics.csv")
    if not path.exists():
        return
    with path.open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if int(row.get("step") or step) < step]
    logger.experiment.metrics.extend(rows)
    logger.experiment.save()
