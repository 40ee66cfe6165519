"""Ranks under srun, from the variables that SLURM 22.05 gives its tasks. tests/slurm uses SLURM itself."""

import json
import multiprocessing.util
import os
import pty
import subprocess
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from tests.app.running import TOY, _main
from tests.app.test_nodes import RUN, finish, free_port
from tests.processes import CONTEXT, on_ranks
from trainer.app.config.schema import ClusterSettings, TrainerSettings
from trainer.app.launch import rendezvous
from trainer.app.launch import topology as cluster
from trainer.app.launch.ranks import run_ranks
from trainer.app.launch.rendezvous import find_launch_environment
from trainer.chain import Refused
from trainer.chain.distributed.group import Ranks

BATCH_SCRIPT = {
    "SLURM_JOB_ID": "8",
    "SLURM_JOB_GID": "0",
    "SLURM_NNODES": "2",
    "SLURM_NTASKS": "4",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
    "SLURM_NODEID": "0",
}
SPY = """
import json
import pytorch_lightning as pl

class Spy(pl.Callback):
    def on_train_start(self, trainer, module):
        with open(f"rank-{trainer.global_rank}.json", "w") as file:
            json.dump([trainer.node_rank, trainer.local_rank, trainer.distributed_sampler_kwargs], file)
"""


def tasks_on(*nodes, step=0):
    """The environment of each task of a step, given each one's node."""
    return [
        {
            **BATCH_SCRIPT,
            "SLURM_STEP_ID": str(step),
            "SLURM_STEP_NODELIST": "localhost,n2",
            "SLURM_STEP_NUM_NODES": str(len(set(nodes))),
            "SLURM_STEP_NUM_TASKS": str(len(nodes)),
            "SLURM_NTASKS": str(len(nodes)),
            "SLURM_PROCID": str(rank),
            "SLURM_LOCALID": str(nodes[:rank].count(node)),
            "SLURM_NODEID": str(node),
            "SLURMD_NODENAME": f"n{node + 1}",
        }
        for rank, node in enumerate(nodes)
    ]


@pytest.fixture
def layouts(monkeypatch):
    def plan(nodes, gpus, **trainer):
        monkeypatch.setattr(cluster, "count_gpus", lambda: gpus)
        settings = SimpleNamespace(trainer=TrainerSettings(**trainer), cluster=ClusterSettings())
        places = [find_launch_environment(settings.cluster, 1, task) for task in tasks_on(*nodes)]
        return [cluster.plan_topology(settings, place, [place.node for place in places]) for place in places]

    return plan


def own_gpus(layouts):
    return [
        layout.strategy_arguments()["parallel_devices"][layout.environment.local_index] for layout in layouts
    ]


@pytest.mark.parametrize("devices", [1, "auto", 4, [0]])
def test_a_task_that_sees_one_gpu_uses_it(layouts, devices):
    planned = layouts([0] * 4 + [1] * 4, gpus=1, devices=devices)
    assert own_gpus(planned) == [torch.device("cuda:0")] * 8
    assert [(layout.first_rank, layout.world_size) for layout in planned] == [(rank, 8) for rank in range(8)]


def test_a_task_that_is_alone_on_its_node_is_one_rank_like_the_others(layouts):
    planned = layouts([0, 0, 1], gpus=4, devices="auto")
    assert [device.index for device in own_gpus(planned)] == [0, 1, 0]
    assert all(layout.is_one_rank and layout.world_size == 3 for layout in planned)


def test_one_task_on_each_node_starts_a_rank_for_each_gpu(layouts):
    planned = layouts([0, 1], gpus=4, devices="auto")
    assert [(layout.first_rank, layout.world_size) for layout in planned] == [(0, 8), (4, 8)]


def test_too_few_gpus_for_the_tasks_are_refused_with_sruns_options(layouts):
    with pytest.raises(Refused, match=r"4 processes .* sees 2 GPUs.*--gpus-per-task=1"):
        layouts([0] * 4, gpus=2)


def verdicts_on_gpus():
    rank = torch.distributed.get_rank()
    cluster.refuse_shared_gpus(Ranks(rank, 2), f"gpu-{rank}")
    with pytest.raises(Refused) as refusal:
        cluster.refuse_shared_gpus(Ranks(rank, 2), "gpu-0")
    return str(refusal.value)


def test_tasks_that_see_the_same_single_gpu_are_refused():
    assert all("Ranks [0, 1] share" in text for text in on_ranks(2, verdicts_on_gpus))


def test_uneven_and_cyclic_tasks_train_requeue_and_resume_like_one_machine(nodes):
    first, second = nodes
    first.toy("whole", *RUN, "trainer.devices=3")
    # It takes a while. Under --kill-on-bad-exit, a task that exited before it had would kill it.
    first.write("bin/scontrol", '#!/bin/sh\nsleep 1\necho "$@" > requeued\n')
    (first.path / "bin/scontrol").chmod(0o755)
    for node in nodes:
        node.write("spy.py", SPY)
    command = [*TOY, *RUN, "resume=auto", "hydra.run.dir=run", "+callbacks.spy._target_=spy.Spy"]

    def start(placement, **options):
        port, path = f"cluster.port={free_port()}", f"{first.path}/bin:/usr/bin:/bin"
        tasks = zip(placement, tasks_on(*placement), strict=True)
        return [nodes[node].start(*command, port, PATH=path, **task, **options) for node, task in tasks]

    started = start([0, 1, 1], event="3 2 self SIGUSR2")
    started[2][0].join(120)
    assert (first.path / "requeued").read_text() == "requeue 8\n"
    finish(started, 143)
    # Only the first node has the checkpoint, and SLURM may place the requeued job otherwise.
    assert "at step 3" in finish(start([0, 1, 0]), 0)[0]
    first.assert_same_run("whole", "run")
    assert first.summary("run")["world_size"] == 3
    for rank, (node, local_rank) in enumerate([(0, 0), (1, 0), (0, 1)]):
        seen = json.loads((nodes[node].path / f"rank-{rank}.json").read_text())
        assert seen == [node, local_rank, {"num_replicas": 3, "rank": rank}]
    assert not (second.path / "run").exists()


def with_gpus(count, function, *arguments):
    cluster.count_gpus = lambda: count
    function(*arguments)


@pytest.mark.parametrize(
    ("accelerator", "words"),
    [("auto", "Node 0 would train on cuda, and process 1 on cpu"), ("cuda", "In process 1: trainer.acc")],
)
def test_a_node_without_a_gpu_is_named_on_all_nodes(nodes, accelerator, words):
    command = [*TOY, f"trainer.accelerator={accelerator}", f"cluster.port={free_port()}"]
    started = []
    for node, task, gpus in zip(nodes, tasks_on(0, 1), (1, 0), strict=True):
        output = node.path / "output.txt"
        process = CONTEXT.Process(target=with_gpus, args=(gpus, _main, node.path, output, command, task))
        process.start()
        started.append((process, output))
    assert all(words in text for text in finish(started, 2))


def note_group_at_exit(folder, context):
    def note():
        (folder / str(context.ranks.rank)).write_text(str(torch.distributed.is_initialized()))

    multiprocessing.util.Finalize(None, note, exitpriority=0)


def test_the_process_group_is_destroyed_after_a_clean_end(tmp_path):
    on_ranks(1, run_ranks, partial(note_group_at_exit, tmp_path), cluster.Topology("cpu", 2, 60))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["False", "False"]


def test_a_batch_script_is_one_process():
    assert find_launch_environment(ClusterSettings(), 1, BATCH_SCRIPT) is None
    with pytest.raises(Refused, match="not started by srun"):
        find_launch_environment(ClusterSettings(launcher="slurm"), 1, BATCH_SCRIPT)


def test_an_interactive_shell_is_one_process_but_an_srun_typed_in_it_is_not():
    terminal = pty.openpty()
    shell = subprocess.Popen(
        ["setsid", "--ctty", "sh", "-c", "echo; exec sleep 60"], stdin=terminal[1], stdout=-1
    )
    task = subprocess.Popen(["sleep", "60"], start_new_session=True)
    try:
        shell.stdout.readline()
        variables = {**tasks_on(0, 0, 0, 0)[0], "SLURM_PTY_PORT": "44359"}
        assert (
            find_launch_environment(ClusterSettings(), 1, {**variables, "SLURM_TASK_PID": str(shell.pid)})
            is None
        )
        assert (
            find_launch_environment(
                ClusterSettings(), 1, {**variables, "SLURM_TASK_PID": str(task.pid)}
            ).count
            == 4
        )
    finally:
        for process in (shell, task):
            process.kill()
            process.communicate()
        for descriptor in terminal:
            os.close(descriptor)


def test_steps_of_a_job_and_of_its_neighbours_get_different_ports():
    steps = [
        {**tasks_on(0, 1, step=step)[0], "SLURM_JOB_ID": str(job)} for job in range(50) for step in range(9)
    ]
    assert len({find_launch_environment(ClusterSettings(), 1, step).port for step in steps}) == len(steps)


def test_a_process_that_waits_says_for_whom(monkeypatch, caplog):
    monkeypatch.setattr(rendezvous, "_QUIET_SECONDS", 0.05)
    with pytest.raises(Refused, match="process 1 did not answer"):
        rendezvous.Rendezvous(
            rendezvous.LaunchEnvironment("slurm", 0, 3, "127.0.0.1", free_port()), 0.3
        ).gather_nodes(3)
    assert "for process 1, 2 of 3" in caplog.text
    with pytest.raises(Refused, match="rendezvous failed"):
        rendezvous.Rendezvous(rendezvous.LaunchEnvironment("slurm", 1, 3, "127.0.0.1", free_port()), 0.3)
    assert "Process 1 is waiting for process 0" in caplog.text
