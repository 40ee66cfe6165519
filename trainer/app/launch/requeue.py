"""Puts a SLURM job back in the queue, after it has saved on the signal that precedes its time limit."""

import logging
import os
import signal
import subprocess

from trainer.app.launch.outcome import Outcome
from trainer.engine.callbacks.signals import REQUEUE_SIGNALS

log = logging.getLogger("trainer")


def under_slurm() -> bool:
    return "SLURM_JOB_ID" in os.environ


def _under_submitit() -> bool:
    return "SUBMITIT_FOLDER" in os.environ


def requeue(outcome: Outcome, resumes: bool) -> None:
    """Requeues a job that a requeue signal has stopped, if its command ``resumes`` the run."""
    if outcome.signal not in REQUEUE_SIGNALS or not under_slurm() or _under_submitit():
        return
    if not resumes:
        log.warning(
            "The job is not requeued, because its command would start anew. Submit it with resume=auto."
        )
        return
    array = os.environ.get("SLURM_ARRAY_JOB_ID")
    name = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}" if array else os.environ["SLURM_JOB_ID"]
    try:
        subprocess.run(["scontrol", "requeue", name], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        log.warning(f"Could not requeue the job: {error}. Submit it again.")


def let_submitit_requeue(outcome: Outcome) -> None:
    """Hands the signal to submitit's own handler, which counts the timeouts, requeues and exits."""
    if outcome.signal not in REQUEUE_SIGNALS or not _under_submitit():
        return
    handler = signal.getsignal(outcome.signal)
    if callable(handler):
        from submitit.core.utils import UncompletedJobError

        try:
            handler(outcome.signal, None)
        except UncompletedJobError as error:
            log.warning(f"{error} Raise hydra.launcher.max_num_timeout, or resume the sweep.")


def warn_if_torchrun_drops_the_signal() -> None:
    """Warns if torchrun does not handle SLURM's signal. SLURM sends it to torchrun, and not to the ranks."""
    handled = os.environ.get("TORCHELASTIC_SIGNALS_TO_HANDLE", "")
    if under_slurm() and not any(number.name in handled for number in REQUEUE_SIGNALS):
        log.warning(
            "SLURM's USR1 signal would kill torchrun, with no checkpoint and no requeue. Give torchrun "
            "--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1, or use: srun python -m trainer"
        )
