"""One training job from start to end: its folder, its checkpoint, its nodes and its last words."""

import logging
import os
import shlex
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from trainer.app.commands.train import train
from trainer.app.config.saved import SavedConfig
from trainer.app.config.schema import Config, Settings
from trainer.app.console import log_to, start_logging
from trainer.app.launch import requeue
from trainer.app.launch.outcome import Outcome
from trainer.app.launch.ranks import RankContext, run_ranks
from trainer.app.launch.rendezvous import LaunchEnvironment, Rendezvous, find_launch_environment, meet
from trainer.app.launch.topology import Topology, plan_topology
from trainer.app.run.folder import RunFolder, read_json
from trainer.app.run.recorder import Job
from trainer.app.run.resume import AUTO, Source, differences, judge_changes, read_record
from trainer.chain import Refused
from trainer.engine.callbacks import signals
from trainer.engine.callbacks.progress import format_metrics
from trainer.engine.distributed.network import shared_interface

log = logging.getLogger("trainer")

# What each node is told about itself.
_PER_NODE = ("cluster.", "resume")

# How long the other processes of a SLURM job wait for the first one's last steps.
_SECONDS_TO_REQUEUE, _SECONDS_TO_REPORT = 60.0, 5.0


def run_job(
    recipe: SavedConfig,
    settings: Settings,
    folder: RunFolder,
    isolated: bool,
    work: Callable[[Job, RankContext], None] = train,
) -> Outcome:
    """``isolated`` gives even a single rank a process of its own. May refuse before any rank starts."""
    with ExitStack() as stack:
        job, layout = set_up_job(recipe, settings, folder, stack)
        before = _stamp(job.folder)
        outcome = run_ranks(partial(work, job), layout, isolated)
        if outcome.cause != "own" and layout.place is not None:
            how = "froze" if outcome.cause == "timeout" else "died or failed"
            outcome.error, outcome.trace = (
                f"A rank that was started elsewhere {how}. Its output tells more.",
                "",
            )
        if layout.first_rank == 0:
            _conclude(job, outcome, opened=_stamp(job.folder) != before)
        elif outcome.status in ("failed", "refused"):
            log.error(f"{outcome.trace}{outcome.status.capitalize()}: {outcome.error}")
    if layout.first_rank == 0:
        requeue.requeue(outcome, resumes=settings.resume is not None)
    if layout.place is not None and outcome.exit_code and requeue.under_slurm():
        _exit_after_the_first(meet(layout.place, layout.timeout), outcome)
    return outcome


def _exit_after_the_first(meeting: Rendezvous, outcome: Outcome) -> None:
    """With --kill-on-bad-exit, the first task to exit kills rank 0, which has yet to report and requeue."""
    with suppress(Refused, RuntimeError):
        if meeting.place.index == 0:
            meeting.tell("concluded", True)
        else:
            requeues = outcome.signal in signals.REQUEUE_SIGNALS
            meeting.hear("concluded", timeout=_SECONDS_TO_REQUEUE if requeues else _SECONDS_TO_REPORT)


def set_up_job(
    recipe: SavedConfig, settings: Settings, folder: RunFolder, stack: ExitStack
) -> tuple[Job, Topology]:
    """Settles the ranks, the folder and the checkpoint. ``stack`` holds the folder's lock."""
    place = find_launch_environment(settings.cluster, settings.trainer.num_nodes)
    if place is not None:
        return _agree(place, recipe, settings, folder, stack)
    layout = plan_topology(settings, None)
    stack.enter_context(folder.claimed())
    return _prepare(recipe, settings, folder), layout


def _agree(
    place: LaunchEnvironment, recipe: SavedConfig, settings: Settings, folder: RunFolder, stack: ExitStack
) -> tuple[Job, Topology]:
    """The first process checks that all have its config, and chooses the folder and checkpoint for them."""
    index, count = place.index, place.count or settings.trainer.num_nodes
    if index >= count:
        raise Refused(f"cluster.node_rank={index} does not fit trainer.num_nodes={count}. Count from 0.")
    if place.launcher == "torchrun":
        signals.die_with_parent(os.getppid())
    meeting = meet(place, settings.cluster.timeout)
    nodes, addresses = meeting.gather_nodes(count)
    start_logging(index)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        requeue.warn_if_torchrun_drops_the_signal()
    try:
        layout = plan_topology(settings, place, nodes)
        layout = replace(layout, rendezvous=meeting.attempt, interface=shared_interface(addresses, index))
        own = {"accelerator": layout.accelerator, "ranks": layout.per_process, "config": recipe.config}
        meeting.tell(f"report/{index}", own)
    except Refused as refusal:
        # It comes back in the verdict, so that no other process is left waiting.
        meeting.tell(f"report/{index}", {"refused": refusal.problems})
    if index:
        verdict = meeting.hear("verdict")
        meeting.part(count)
        if "refused" in verdict:
            raise Refused(*verdict["refused"])
        # Its ranks get the first one's job.
        return Job(recipe, folder), layout
    try:
        _compare([meeting.hear(f"report/{other}", f"process {other}") for other in range(count)])
        if settings.resume == AUTO:
            # After a restart by torchrun, the default folder would have a new name.
            folder = RunFolder(Path(meeting.store.compare_set("folder", "", str(folder.path)).decode()))
        stack.enter_context(folder.claimed())
        job = _prepare(recipe, settings, folder)
        meeting.tell("verdict", {})
    except Refused as refusal:
        meeting.tell("verdict", {"refused": refusal.problems})
        raise
    finally:
        meeting.part(count)
    return job, layout


def _compare(reports: list[dict]) -> None:
    """Refuses the job if any process has refused it, or differs from the first."""
    refusals: dict[str, int] = {}
    for number, report in enumerate(reports):
        for problem in report.get("refused", ()):
            refusals.setdefault(problem, number)
    if refusals:
        raise Refused(*(f"In process {number}: {problem}" for problem, number in refusals.items()))
    first, problems = reports[0], []
    for number, other in enumerate(reports[1:], 1):
        if other["accelerator"] != first["accelerator"]:
            problems.append(
                f"The first node would train on {first['accelerator']}, and process {number} on "
                f"{other['accelerator']}. Check the GPUs and the driver of the one on cpu, or set "
                "trainer.accelerator=cpu."
            )
        elif other["ranks"] != first["ranks"]:
            problems.append(
                f"trainer.devices gives {first['ranks']} ranks on the first node and {other['ranks']} in "
                f"process {number}. Set the same number for all."
            )
        for key, (here, there) in differences(first["config"], other["config"]).items():
            if not key.startswith(_PER_NODE):
                problems.append(
                    f"{key} is {here} on the first node and {there} in process {number}. Give all the same "
                    "config."
                )
    if problems:
        raise Refused(*problems)


def _stamp(folder: RunFolder) -> tuple[int, int] | None:
    """Changes when a rank has taken the folder over."""
    with suppress(OSError):
        status = folder.summary.stat()
        return status.st_ino, status.st_mtime_ns
    return None


def _prepare(recipe: SavedConfig, settings: Settings, folder: RunFolder) -> Job:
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
        before = SavedConfig(**saved["recipe"])
        recipe = recipe.following(before)
        changes = judge_changes(before.placed_in(folder.path), recipe.placed_in(folder.path), saved["step"])
    if saved["epoch"] > (settings.trainer.max_epochs or saved["epoch"]):
        raise Refused(f"trainer.max_epochs={settings.trainer.max_epochs}: the run is past that. Raise it.")
    log.info(f"Resuming from {checkpoint}, at step {saved['step']}.")
    if changes:
        log.info("\n  ".join(["Changed since that checkpoint:", *changes]))
    return Job(recipe, folder, checkpoint, None if in_place else source.folder, changes, saved)


def _conclude(job: Job, outcome: Outcome, opened: bool) -> None:
    folder = job.folder
    # A run that is refused on its first batch has put the folder back as it was.
    opened &= outcome.status != "refused" or read_json(folder.summary).get("status") == "running"
    if opened:
        log_to(None)
        log_to(folder.log)
    if opened or (outcome.status == "finished" and folder.summary.exists()):
        try:
            folder.update_summary(status=outcome.status.replace("refused", "failed"), error=outcome.error)
        except OSError as error:
            log.error(f"Could not write {folder.summary}: {error.strerror}.")
    summary = read_json(folder.summary)
    step = summary.get("step", 0)
    if outcome.status == "finished":
        metrics = format_metrics(summary.get("metrics", {}))
        log.info(f"Finished at step {step}{f': {metrics}' if metrics else ''}. Results are in {folder}")
        log.info(
            f"To train on: {_resume_command(folder)} {_higher_limit(job.recipe.config['trainer'], step)}"
        )
    elif outcome.status == "interrupted":
        log.info(f"Stopped by a signal {f'after step {step}' if opened else 'before training'}.")
    else:
        log.error(f"{outcome.trace}{outcome.status.capitalize()}: {outcome.error}")
    if opened and outcome.status != "finished" and folder.has_checkpoint:
        log.info(f"To resume: {_resume_command(folder)}")
    if opened:
        log_to(None)
    elif outcome.status == "failed":
        record_failure(job.recipe, folder, outcome)


def record_failure(recipe: SavedConfig, folder: RunFolder, outcome: Outcome) -> None:
    """Puts a job on record that ended before its first step, and whose error has been shown."""
    with suppress(OSError):
        if not folder.has_checkpoint:
            folder.write_recipe(recipe)
        folder.update_summary(status="failed", error=outcome.error)
    log_to(folder.log)
    log_to(None)


def _higher_limit(trainer: Config, step: int) -> str:
    others = [key for key in ("max_epochs", "max_time") if trainer.get(key) not in (None, -1)]
    if others == ["max_epochs"] and trainer.get("max_steps") in (None, -1):
        return f"trainer.max_epochs={2 * trainer['max_epochs']}"
    return " ".join([f"trainer.max_steps={2 * step}", *(f"trainer.{key}=null" for key in others)])


def _resume_command(folder: RunFolder) -> str:
    program = "chain-trainer" if Path(sys.argv[0]).name == "chain-trainer" else "python -m trainer"
    return f"{program} {shlex.quote(f'resume={folder}')}"
