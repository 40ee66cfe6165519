"""One training job from start to end: choosing its folder and checkpoint, running it, and reporting."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from trainer.app.commands.train import train
from trainer.app.config.saved import SavedConfig
from trainer.app.config.schema import Settings
from trainer.app.console import log_to, start_logging
from trainer.app.launch import requeue
from trainer.app.launch.outcome import Outcome
from trainer.app.launch.ranks import RankContext, run_ranks
from trainer.app.launch.rendezvous import (
    LaunchEnvironment,
    Rendezvous,
    find_launch_environment,
    join_rendezvous,
)
from trainer.app.launch.topology import Topology, plan_topology
from trainer.app.run.ending import explain_end, resume_command, signal_name
from trainer.app.run.folder import RunFolder, read_json
from trainer.app.run.recorder import Job
from trainer.app.run.resume import AUTO, Source, check_config_changes, differences, read_record
from trainer.chain import Refused
from trainer.engine.callbacks import signals
from trainer.engine.callbacks.progress import format_metrics
from trainer.engine.checkpoint.files.remote import StorageError, location
from trainer.engine.checkpoint.files.transfer import holds_checkpoint
from trainer.engine.distributed.network import shared_interface

log = logging.getLogger("trainer")

# The config keys that may differ between the nodes of a job.
_PER_NODE = ("cluster.", "resume")

# How long the other processes of a SLURM job wait for process 0 to requeue it, or only to report.
_SECONDS_TO_REQUEUE = 60.0
_SECONDS_TO_REPORT = 5.0


def run_job(
    saved_config: SavedConfig,
    settings: Settings,
    folder: RunFolder,
    isolated: bool,
    work: Callable[[Job, RankContext], None] = train,
) -> Outcome:
    """Runs this command's part of a training job, and returns how it ended.

    Args:
        saved_config: The job's config, in the form that it will be saved in.
        settings: The same config, validated.
        folder: The run's folder.
        isolated: Give even a single rank a process of its own.
        work: What each rank runs.

    Raises:
        Refused: If the job is refused before any rank starts.
    """
    with ExitStack() as stack:
        job, topology = set_up_job(saved_config, settings, folder, stack)
        before = _summary_version(job.folder)
        outcome = run_ranks(partial(work, job), topology, isolated)
        if outcome.cause != "own" and topology.environment is not None:
            how = "froze" if outcome.cause == "timeout" else "died or failed"
            outcome.error = f"A rank that was started elsewhere {how}. Its output tells more."
            outcome.trace = ""
        if topology.first_rank == 0:
            _report_outcome(job, outcome, started=_summary_version(job.folder) != before)
        elif outcome.has_failed:
            log.error(outcome.message)
    if topology.first_rank == 0:
        requeue.requeue(outcome, resumes=settings.resume is not None)
    if topology.environment is not None and outcome.exit_code and requeue.under_slurm():
        _wait_for_process_zero(join_rendezvous(topology.environment, topology.timeout), outcome)
    return outcome


def _wait_for_process_zero(rendezvous: Rendezvous, outcome: Outcome) -> None:
    """Lets process 0 report and requeue first. With --kill-on-bad-exit, any task's exit would kill it."""
    with suppress(Refused, RuntimeError):
        if rendezvous.environment.index == 0:
            rendezvous.publish("concluded", True)
        else:
            requeues = outcome.signal in signals.REQUEUE_SIGNALS
            rendezvous.receive("concluded", timeout=_SECONDS_TO_REQUEUE if requeues else _SECONDS_TO_REPORT)


def set_up_job(
    saved_config: SavedConfig, settings: Settings, folder: RunFolder, stack: ExitStack
) -> tuple[Job, Topology]:
    """Chooses the ranks, the folder and the checkpoint. The folder stays locked until ``stack`` closes."""
    environment = find_launch_environment(settings.cluster, settings.trainer.num_nodes)
    if environment is not None:
        return _set_up_with_other_processes(environment, saved_config, settings, folder, stack)
    topology = plan_topology(settings, None)
    stack.enter_context(folder.claimed())
    return _prepare(saved_config, settings, folder), topology


def _set_up_with_other_processes(
    environment: LaunchEnvironment,
    saved_config: SavedConfig,
    settings: Settings,
    folder: RunFolder,
    stack: ExitStack,
) -> tuple[Job, Topology]:
    """Process 0 checks that all processes have its config, and chooses their folder and checkpoint."""
    index = environment.index
    count = environment.count or settings.trainer.num_nodes
    if index >= count:
        raise Refused(f"cluster.node_rank={index} does not fit trainer.num_nodes={count}. Count from 0.")
    if environment.launcher == "torchrun":
        signals.die_with_parent(os.getppid())
    rendezvous = join_rendezvous(environment, settings.cluster.timeout)
    nodes, addresses = rendezvous.gather_nodes(count)
    start_logging(index)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        requeue.warn_if_torchrun_drops_the_signal()
    try:
        topology = plan_topology(settings, environment, nodes)
        topology = replace(
            topology, rendezvous=rendezvous.attempt, interface=shared_interface(addresses, index)
        )
        own = {
            "accelerator": topology.accelerator,
            "ranks": topology.per_process,
            "config": saved_config.config,
        }
        rendezvous.publish(f"report/{index}", own)
    except Refused as refusal:
        # Process 0 passes the refusal on to all, so that none is left waiting.
        rendezvous.publish(f"report/{index}", {"refused": refusal.problems})
    if index > 0:
        decision = rendezvous.receive("decision")
        rendezvous.leave(count)
        if "refused" in decision:
            raise Refused(*decision["refused"])
        # Rank 0 broadcasts the real job once the ranks have started.
        return Job(saved_config, folder), topology
    try:
        _check_reports([rendezvous.receive(f"report/{other}", f"process {other}") for other in range(count)])
        if settings.resume == AUTO:
            # After a restart by torchrun, the default folder would have a new name.
            folder = RunFolder(Path(rendezvous.store.compare_set("folder", "", str(folder.path)).decode()))
        stack.enter_context(folder.claimed())
        job = _prepare(saved_config, settings, folder)
        rendezvous.publish("decision", {})
    except Refused as refusal:
        rendezvous.publish("decision", {"refused": refusal.problems})
        raise
    finally:
        rendezvous.leave(count)
    return job, topology


def _check_reports(reports: list[dict]) -> None:
    """Refuses the job if any process has refused it, or differs from process 0."""
    refusals: dict[str, int] = {}
    for number, report in enumerate(reports):
        for problem in report.get("refused", ()):
            refusals.setdefault(problem, number)
    if refusals:
        raise Refused(*(f"In process {number}: {problem}" for problem, number in refusals.items()))
    first = reports[0]
    problems = []
    for number, other in enumerate(reports[1:], 1):
        if other["accelerator"] != first["accelerator"]:
            problems.append(
                f"Node 0 would train on {first['accelerator']}, and process {number} on "
                f"{other['accelerator']}. Check the GPUs and the driver of the one on cpu, or set "
                "trainer.accelerator=cpu."
            )
        elif other["ranks"] != first["ranks"]:
            problems.append(
                f"trainer.devices gives {first['ranks']} ranks on node 0 and {other['ranks']} in "
                f"process {number}. Set the same number for all."
            )
        for key, (here, there) in differences(first["config"], other["config"]).items():
            if not key.startswith(_PER_NODE):
                problems.append(
                    f"{key} is {here} on node 0 and {there} in process {number}. Give all the same config."
                )
    if problems:
        raise Refused(*problems)


def _summary_version(folder: RunFolder) -> tuple[int, int] | None:
    """Returns a value that changes when a rank writes summary.json, which it does as training starts."""
    with suppress(OSError):
        status = folder.summary.stat()
        return status.st_ino, status.st_mtime_ns
    return None


def _prepare(saved_config: SavedConfig, settings: Settings, folder: RunFolder) -> Job:
    """Finds the checkpoint to resume from, and refuses a job that would overwrite another run."""
    source = None
    url = saved_config.checkpoint_url(folder.path)
    store = location(url) if url else None
    store_in_use = store is not None and holds_checkpoint(store)
    if settings.resume == AUTO:
        if folder.has_checkpoint:
            source = Source(folder, None)
        elif store_in_use:
            source = Source(None, None, store=store)
        else:
            log.info(f"{store or folder} holds no checkpoint, so the run starts from the beginning.")
    elif settings.resume is not None:
        source = Source.named(settings.resume)
    if source is not None and source.store == folder.find_checkpoints():
        source = replace(source, folder=folder)
    in_place = source is not None and source.folder is not None and source.folder.path.samefile(folder.path)
    if folder.has_checkpoint and not in_place:
        raise Refused(
            f"{folder} already holds a run. Continue it with resume={folder}, or set another hydra.run.dir."
        )
    # A fork would overwrite the checkpoints of the run that it comes from.
    is_fork = source is not None and source.folder is not None and not in_place
    if store_in_use and (source is None or is_fork or source.checkpoint_folder() != store):
        raise Refused(
            f"checkpoint.url: {url} already holds a run. Continue it with resume={url}, or set another URL."
        )
    if folder.config.exists() and not folder.holds_run:
        raise Refused(f"{folder.config} is not a run's, and would be overwritten. Set another hydra.run.dir.")
    if source is None:
        return Job(saved_config, folder)
    checkpoint = source.checkpoint()
    saved = read_record(checkpoint, settings.checkpoint.trust)
    changes = []
    if "recipe" in saved:
        before = SavedConfig(**saved["recipe"])
        saved_config = saved_config.following(before)
        changes = check_config_changes(
            before.with_run_folder(folder.path), saved_config.with_run_folder(folder.path), saved["step"]
        )
    if saved["epoch"] > (settings.trainer.max_epochs or saved["epoch"]):
        raise Refused(f"trainer.max_epochs={settings.trainer.max_epochs}: the run is past that. Raise it.")
    log.info(f"Resuming from {checkpoint}, at step {saved['step']}.")
    if changes:
        log.info("\n  ".join(["Changed since that checkpoint:", *changes]))
    return Job(saved_config, folder, checkpoint, None if in_place else source.folder, changes, saved)


def _report_outcome(job: Job, outcome: Outcome, started: bool) -> None:
    """Writes the outcome to the summary and the log. ``started`` is whether a rank wrote to the folder."""
    folder = job.folder
    # A run that is refused on its first batch has put the folder back as it was.
    if outcome.status == "refused" and read_json(folder.summary).get("status") != "running":
        started = False
    if started:
        log_to(None)
        log_to(folder.log)
    if started or (outcome.status == "finished" and folder.summary.exists()):
        # Rank 0 has recorded why a finished run ended.
        reason = "signal" if outcome.status == "interrupted" else "error"
        ending = {} if outcome.status == "finished" else {"stop_reason": reason}
        try:
            folder.update_summary(status=outcome.recorded_status, error=outcome.error, **ending)
        except OSError as error:
            log.error(f"Could not write {folder.summary}: {error.strerror}.")
    summary = read_json(folder.summary)
    step = summary.get("step", 0)
    if outcome.status == "finished":
        metrics = format_metrics(summary.get("metrics", {}))
        result = f"step {step}: {metrics}" if metrics else f"step {step}"
        log.info(f"Finished at {result}. Results are in {folder}")
        stop_reason, limit = summary.get("stop_reason"), summary.get("limit_reached")
        for line in explain_end(stop_reason, job.saved_config.config, folder, step, limit):
            log.info(line)
    elif outcome.status == "interrupted":
        when = f"after step {step}" if started else "before training"
        log.info(f"Stopped by a signal {when} ({signal_name(outcome.signal)}).")
    else:
        log.error(outcome.message)
    # A store that cannot be reached may be why the run has ended.
    with suppress(StorageError):
        if started and outcome.status != "finished" and folder.has_checkpoint:
            log.info(f"To resume: {resume_command(folder)}")
    if started:
        log_to(None)
    elif outcome.status == "failed":
        record_failure(job.saved_config, folder, outcome)


def record_failure(saved_config: SavedConfig, folder: RunFolder, outcome: Outcome) -> None:
    """Writes the config, summary and log of a job that failed before its first step."""
    with suppress(OSError):
        if not folder.has_checkpoint:
            folder.write_saved_config(saved_config)
        folder.update_summary(status="failed", error=outcome.error, stop_reason="error")
    log_to(folder.log)
    log_to(None)
