"""Why a run ended, and how to go on from there."""

import shlex
import signal
from pathlib import Path

import pytorch_lightning as pl
from pytorch_lightning.callbacks import EarlyStopping, Timer

from trainer.app.config import targets
from trainer.app.config.schema import Config
from trainer.app.console import program_name
from trainer.app.run.folder import RunFolder
from trainer.engine.callbacks.signals import RELAYED_INTERRUPT
from trainer.engine.lightning.internals import callbacks_of

_LIMITS = ("max_steps", "max_epochs", "max_tokens", "max_time")


def stop_reason(trainer: pl.Trainer, tokens_are_spent: bool, cut_short: bool) -> str:
    """Returns why a fit has returned: "early_stopping", a limit such as "max_steps", or "callback".

    Args:
        trainer: The Trainer of that fit.
        tokens_are_spent: Whether the run has reached ``trainer.max_tokens``.
        cut_short: Whether it was stopped inside an epoch, which Lightning counts as a finished one.
    """
    # This comes first, because a run that has also reached a limit would not go on under a higher one.
    if any(each.stopping_reason.name != "NOT_STOPPED" for each in callbacks_of(trainer, EarlyStopping)):
        return "early_stopping"
    return reached_limit(trainer, tokens_are_spent, cut_short) or "callback"


def reached_limit(trainer: pl.Trainer, tokens_are_spent: bool, cut_short: bool) -> str | None:
    """Returns a limit that the fit has reached, such as "max_steps". The arguments are ``stop_reason``'s."""
    if tokens_are_spent:
        return "max_tokens"
    if 0 <= trainer.max_steps <= trainer.global_step:
        return "max_steps"
    if not cut_short and 0 <= (trainer.max_epochs or -1) <= trainer.current_epoch:
        return "max_epochs"
    remaining = [timer.time_remaining() for timer in callbacks_of(trainer, Timer)]
    return "max_time" if any(seconds is not None and seconds <= 0 for seconds in remaining) else None


def signal_name(number: int) -> str:
    """Returns what users call a stop signal."""
    return "Ctrl-C" if number in (signal.SIGINT, RELAYED_INTERRUPT) else signal.Signals(number).name


def explain_end(
    reason: str | None, config: Config, folder: RunFolder, step: int, limit: str | None = None
) -> list[str]:
    """Returns the lines that say why a finished run ended, and which command trains it further.

    Args:
        reason: What ``stop_reason`` returned.
        config: The run's config.
        folder: The run's folder.
        step: The step that it ended at.
        limit: What ``reached_limit`` returned, for a run that stopped early.
    """
    limits = {key: value for key in _LIMITS if (value := config["trainer"].get(key)) not in (None, -1)}
    resume = resume_command(folder)
    if reason in limits:
        overrides = _higher_limits(str(reason), limits, step)
        return [f"It reached trainer.{reason}={limits[reason]}. To train on: {resume} {overrides}"]
    if reason == "early_stopping":
        if limit in limits:
            resume += f" {_higher_limits(str(limit), limits, step)}"
        return _explain_early_stop(config, folder, resume)
    cause = "A Timer callback" if reason == "max_time" else "The task or a callback"
    return [f"{cause} ended the run before it reached a limit. To train on, change that, then: {resume}"]


def _higher_limits(reached: str, limits: Config, step: int) -> str:
    """The overrides that lift the limit that was ``reached``."""
    if reached == "max_time":
        # The schedule was laid out for the run's other limit, so that one stays.
        return (
            "trainer.max_time=null"
            if len(limits) > 1
            else f"trainer.max_steps={2 * step} trainer.max_time=null"
        )
    others = [f"trainer.{key}=null" for key in limits if key != reached]
    return " ".join([f"trainer.{reached}={2 * limits[reached]}", *others])


def _explain_early_stop(config: Config, folder: RunFolder, resume: str) -> list[str]:
    best = folder.find_checkpoints() / "best.ckpt"
    shown = f"{folder}/{best.relative_to(folder.path)}" if isinstance(best, Path) else best
    found = f" The best checkpoint is {shown}" if best.exists() else ""
    sections = targets.sections_in("callbacks", config.get("callbacks"))
    removals = [f"{key}=null" for key, section in sections.items() if "EarlyStop" in section["_target_"]]
    if removals:
        advice = f"To train on without it: {resume} {' '.join(removals)}"
    else:
        advice = f"To train on, raise its patience or remove it, then: {resume}"
    return [f"Early stopping ended the run.{found}", advice]


def resume_command(folder: RunFolder) -> str:
    """Returns the shell command that resumes the run in ``folder``."""
    return f"{program_name()} {shlex.quote(f'resume={folder}')}"
