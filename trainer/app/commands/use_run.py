"""Starts a command that uses a trained run: ``eval``, ``predict`` or ``export``."""

import logging
from functools import partial
from pathlib import Path

from trainer.app.build.task import refuse_if_caused_by_input
from trainer.app.commands.evaluate import evaluate
from trainer.app.commands.export import export
from trainer.app.commands.predict import predict
from trainer.app.commands.trained_run import TrainedRun
from trainer.app.config.saved import SavedConfig
from trainer.app.config.schema import Settings
from trainer.app.launch.outcome import Outcome
from trainer.app.launch.ranks import RankContext, run_ranks
from trainer.app.launch.topology import plan_topology
from trainer.app.run.folder import RunFolder
from trainer.app.run.resume import Source, differences
from trainer.chain import Refused
from trainer.engine.checkpoint.files.remote import Location

log = logging.getLogger("trainer")

_COMMANDS = {"eval": evaluate, "predict": predict, "export": export}


def use_run(saved_config: SavedConfig, settings: Settings, new_folder: RunFolder | None = None) -> Outcome:
    """Runs ``settings.command`` on the run that ``settings.run`` names, and returns how it ended.

    The results go to that run's folder, or to ``new_folder`` if it is named by its place in object storage.

    Raises:
        Refused: If the overrides change the model, or ask for processes that the command cannot use.
    """
    source = Source.named(settings.run or "", "run")
    checkpoint = source.checkpoint()
    saved = source.saved_config(settings.checkpoint.trust)
    if saved is not None:
        changed = [key for key in differences(saved.config, saved_config.config) if key.startswith("model")]
        if changed:
            raise Refused(
                f"{changed[0]} cannot change: the saved weights belong to the run's model. Leave it out."
            )
    if isinstance(checkpoint, Path):
        folder = source.folder or RunFolder(checkpoint.parent)
    else:
        folder = source.folder or new_folder or RunFolder(Path.cwd())
    topology = plan_topology(settings, None)
    if settings.command != "eval" and topology.world_size > 1:
        raise Refused(f"trainer.devices: command={settings.command} runs in one process. Leave it out.")
    work = partial(_run_command, Settings(**saved_config.with_run_folder(folder.path)), checkpoint, folder)
    outcome = run_ranks(work, topology)
    if outcome.error:
        log.error(outcome.message)
    return outcome


def _run_command(settings: Settings, checkpoint: Location, folder: RunFolder, context: RankContext) -> None:
    run = TrainedRun(settings, checkpoint, folder, context)
    try:
        _COMMANDS[settings.command](run)
    except Exception as error:
        refuse_if_caused_by_input(error, run.data)
        raise
