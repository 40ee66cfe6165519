"""One job from start to end: its folder, its checkpoint, its processes and its last words."""

import logging
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from trainer.app import cluster
from trainer.app.cluster import Layout
from trainer.app.launching import Launcher
from trainer.app.outcome import Outcome
from trainer.app.output import log_to, start_logging
from trainer.app.recipe import Recipe
from trainer.app.resuming import AUTO, Source, differences, judge_changes, read_record
from trainer.app.run_folder import RunFolder, read_json
from trainer.app.settings import Settings
from trainer.app.training import Job, train
from trainer.chain import Refused
from trainer.chain.ranks import Ranks
from trainer.engine.checkpoint_io import CheckpointNotWritten
from trainer.engine.running import signals
from trainer.engine.running.divergence import Diverged
from trainer.engine.running.progress import format_metrics

log = logging.getLogger("trainer")


def run_job(recipe: Recipe, settings: Settings, folder: RunFolder, isolated: bool) -> Outcome:
    """``isolated`` gives even a single rank a process of its own. May refuse before any rank starts."""
    start_logging(int(os.environ["RANK"]) if cluster.under_torchrun() else 0)
    layout = cluster.plan_layout(settings)
    if layout.started_elsewhere:
        return _run_as_one_rank(recipe, settings, folder, layout)
    with folder.claimed():
        job = _prepare(recipe, settings, folder)
        before = _stamp(folder)
        received = 0
        if layout.world_size == 1 and not isolated:
            outcome = _work(job, layout, "", settings.cluster.timeout, 0)
        else:
            launcher = Launcher(settings.cluster.timeout)
            with tempfile.TemporaryDirectory(prefix="chain-trainer-") as scratch:
                work = partial(_work, job, layout, f"{scratch}/store", settings.cluster.timeout)
                outcome = launcher.run(work, layout.per_node)
            received = launcher.received
        _conclude(job, outcome, opened=_stamp(folder) != before)
    _requeue(outcome, settings)
    if isolated and received:
        # The job may have finished all the same, but the sweep must not go on.
        outcome.signal = received
    return outcome


def _stamp(folder: RunFolder) -> tuple[int, int] | None:
    """Changes when a rank has taken the folder over."""
    with suppress(OSError):
        status = folder.summary.stat()
        return status.st_ino, status.st_mtime_ns
    return None


def _prepare(recipe: Recipe, settings: Settings, folder: RunFolder) -> Job:
    source = None
    if settings.resume == AUTO:
        source = Source(folder, None) if folder.has_checkpoint else None
        if source is None:
            log.info(f"{folder} holds no checkpoint, so the run starts from the beginning.")
    elif settings.resume is not None:
        source = Source.named(settings.resume)
    in_place = source is not None and source.folder is not None and source.folder.path.samefile(folder.path)
    if folder.has_checkpoint and not in_place:
        raise Refused(
            f"{folder} already holds a run. Continue it with resume={folder}, or set another hydra.run.dir."
        )
    if folder.config.exists() and not folder.holds_run:
        raise Refused(f"{folder.config} is not a run's, and would be overwritten. Set another hydra.run.dir.")
    if source is None:
        return Job(recipe, folder)
    checkpoint = source.checkpoint()
    saved = read_record(checkpoint, settings.checkpoint.trust)
    changes = []
    if "recipe" in saved:
        changes = judge_changes(saved["recipe"]["config"], recipe.config, saved["step"])
    if saved["epoch"] > (settings.trainer.max_epochs or saved["epoch"]):
        raise Refused(
            f"trainer.max_epochs={settings.trainer.max_epochs}: the run is past that already. Raise it."
        )
    log.info(f"Resuming from {checkpoint}, at step {saved['step']}.")
    if changes:
        log.info("\n  ".join(["Changed since that checkpoint:", *changes]))
    return Job(recipe, folder, checkpoint, None if in_place else source.folder, changes, saved.get("threads"))


def _work(job: Job, layout: Layout, store_file: str, timeout: float, local_rank: int) -> Outcome:
    try:
        requests = _listen(job.folder if layout.world_size == 1 else None)
        ranks = cluster.join(layout, local_rank, store_file, timeout)
    except BaseException as error:
        return Outcome.of(error)
    return _train(job, layout, ranks, local_rank, requests)


def _listen(folder: RunFolder | None) -> signals.StopRequests:
    requests = signals.StopRequests()
    if folder is not None:
        requests.before_abort = lambda: requests.deferred and folder.update_summary(status="interrupted")
    requests.install()
    signals.shield_loader_workers()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.STOP_SIGNALS)
    return requests


def _train(
    job: Job, layout: Layout, ranks: Ranks, local_rank: int, requests: signals.StopRequests
) -> Outcome:
    start_logging(ranks.rank)
    if job.recipe.working_folder not in sys.path:
        sys.path.append(job.recipe.working_folder)
    try:
        train(job, layout, ranks, local_rank, requests)
    except (Diverged, CheckpointNotWritten) as error:
        return Outcome("failed", getattr(error, "strerror", None) or str(error))
    except BaseException as error:
        return Outcome.of(error)
    finally:
        requests.deferred = True
    return Outcome("finished")


def _run_as_one_rank(recipe: Recipe, settings: Settings, folder: RunFolder, layout: Layout) -> Outcome:
    """The first rank chooses the folder and the checkpoint for all."""
    local_rank, requests = int(os.environ["LOCAL_RANK"]), _listen(None)
    signals.die_with_parent(os.getppid())
    ranks = cluster.join(layout, local_rank, "", settings.cluster.timeout)
    for rank, config in enumerate(configs := ranks.collect(recipe.config)):
        for key, (first, other) in differences(configs[0], config).items():
            raise Refused(
                f"{key} is {first} on rank 0 and {other} on rank {rank}. Give every node the same config."
            )
    with ExitStack() as stack:
        job: Job | Refused | None = None
        if ranks.rank == 0:
            try:
                stack.enter_context(folder.claimed())
                job = _prepare(recipe, settings, folder)
            except Refused as refusal:
                job = refusal
        job = ranks.share(job)
        if not isinstance(job, Job):
            raise job or AssertionError
        unseen = [
            rank
            for rank, seen in enumerate(ranks.collect(not job.checkpoint or job.checkpoint.exists()))
            if not seen
        ]
        if unseen:
            raise Refused(
                f"resume: rank {unseen[0]} cannot see {job.checkpoint}. Copy it to that node, or share the disk."
            )
        before = _stamp(folder)
        outcome = _train(job, layout, ranks, local_rank, requests)
        if ranks.rank == 0:
            _conclude(job, outcome, opened=_stamp(folder) != before)
        elif outcome.status in ("failed", "refused") and outcome.cause == "own":
            log.error(f"rank {ranks.rank}: {outcome.trace or outcome.error}")
        if outcome.status in ("finished", "interrupted"):
            # torchrun ends all ranks when one exits with an error code, so none leaves before the record is whole.
            with suppress(RuntimeError):
                ranks.combine([0])
    return outcome


def _conclude(job: Job, outcome: Outcome, opened: bool) -> None:
    folder = job.folder
    if not opened and outcome.status == "failed":
        log.error(f"{outcome.trace}Failed: {outcome.error}")
        record_failure(job.recipe, folder, outcome)
        return
    if opened:
        log_to(None)
        log_to(folder.log)
        try:
            folder.update_summary(status=outcome.status.replace("refused", "failed"), error=outcome.error)
        except OSError as error:
            log.error(f"Could not write {folder.summary}: {error.strerror}.")
    summary = read_json(folder.summary)
    if outcome.status == "finished":
        metrics = format_metrics(summary.get("metrics", {}))
        log.info(
            f"Finished at step {summary.get('step')}{f': {metrics}' if metrics else ''}. Results are in {folder}"
        )
        log.info(f"To train on: {_resume_command(folder)} trainer.max_steps={2 * summary.get('step', 1)}")
    elif outcome.status == "interrupted":
        log.info(
            f"Stopped by a signal {f'''after step {summary.get('step')}''' if opened else 'before training'}."
        )
    else:
        log.error(
            outcome.trace + ("Refused: " if outcome.status == "refused" else "Failed: ") + outcome.error
        )
    if opened and outcome.status != "finished" and folder.has_checkpoint:
        log.info(f"To resume: {_resume_command(folder)}")
    if opened:
        log_to(None)


def record_failure(recipe: Recipe, folder: RunFolder, outcome: Outcome) -> None:
    """Puts a job on record that ended before its first step, and whose error has been shown."""
    with suppress(OSError):
        if not folder.has_checkpoint:
            folder.write_recipe(recipe)
        folder.update_summary(status="failed", error=outcome.error)
    log_to(folder.log)
    log_to(None)


def _resume_command(folder: RunFolder) -> str:
    program = "chain-trainer" if Path(sys.argv[0]).name == "chain-trainer" else "python -m trainer"
    return f"{program} {shlex.quote(f'resume={folder}')}"


def _requeue(outcome: Outcome, settings: Settings) -> None:
    if outcome.signal != signals.REQUEUE or "SLURM_JOB_ID" not in os.environ:
        return
    if settings.resume is None:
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
