"""Several nodes: by hand, under torchrun and under SLURM. Each node has a folder of its own as its disk."""

import socket

import psutil
import pytest

from tests.app.running import TOY
from trainer.app.launch.rendezvous import first_host

RUN = [
    "+strategy=[dgc,ema]",
    "strategy.dgc.min_numel=100",
    "trainer.max_steps=6",
    "checkpoint.every_n_steps=1",
]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def finish(started, code):
    try:
        for process, _ in started:
            process.join(120)
        texts = [output.read_text() for _, output in started]
        assert [process.exitcode for process, _ in started] == [code] * len(started), texts
        return texts
    finally:
        for process, _ in started:
            process.kill()


def by_hand(nodes, *arguments, code=0, second=(), **options):
    cluster = ["cluster.address=127.0.0.1", f"cluster.port={free_port()}"]
    started = [
        node.start(*arguments, *cluster, f"cluster.node_rank={rank}", *second * rank, **options)
        for rank, node in enumerate(nodes)
    ]
    return finish(started, code)


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.long
def test_nodes_without_a_shared_disk_train_and_resume_exactly(nodes, devices):
    first, second = nodes
    first.toy("whole", *RUN, f"trainer.devices={2 * devices}")
    layout = ["cluster=manual", "trainer.num_nodes=2", f"trainer.devices={devices}"]
    by_hand(nodes, *TOY, *RUN, *layout, "hydra.run.dir=run", event=f"3 {devices} self SIGTERM", code=143)
    by_hand(nodes, "resume=run")
    first.assert_same_run("whole", "run")
    assert not (second.path / "run").exists() and not list(second.path.glob("outputs/*"))


def test_nodes_with_different_configs_are_refused(nodes):
    texts = by_hand(nodes, *TOY, "trainer.num_nodes=2", second=("optimizer.lr=0.5",), code=2)
    assert all("optimizer.lr is 0.003 on node 0 and 0.5" in text for text in texts)


def test_a_node_that_never_comes_is_named(project):
    cluster = [
        "cluster.address=127.0.0.1",
        f"cluster.port={free_port()}",
        "cluster.node_rank=0",
        "cluster.timeout=1",
    ]
    assert "node 1 did not answer" in project.run(*TOY, "trainer.num_nodes=2", *cluster, code=2).text
    assert "cluster.address" in project.run(*TOY, "trainer.num_nodes=2", code=2).text


def test_tasks_that_srun_started_are_one_job_in_one_folder(nodes):
    slurm = {
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_NUM_NODES": "2",
        "SLURM_STEP_NODELIST": "localhost,other",
    }
    port = f"cluster.port={free_port()}"
    finish([node.start(*TOY, *RUN, port, SLURM_PROCID=str(n), **slurm) for n, node in enumerate(nodes)], 0)
    (folder,) = nodes[0].path.parent.glob("*/outputs/*")
    assert nodes[0].summary(folder)["world_size"] == 2


def test_slurms_node_lists():
    lists = {"gpu[07-09,12],cpu3": "gpu07", "a,b[1-2]": "a", "r[1,2]n[03-04]": "r1n03"}
    assert {text: first_host(text) for text in lists} == lists


@pytest.mark.long
def test_torchrun_restarts_a_killed_worker_and_the_run_ends_exactly(project):
    project.toy("whole", *RUN, "trainer.devices=2")
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, *meeting, "-m", "trainer", *TOY, *RUN, "resume=auto"]
    assert "at step 3" in project.run_fresh(*command, TOY_EVENT="4 1 self SIGKILL").text
    (folder,) = project.path.glob("outputs/*")
    project.assert_same_run("whole", folder)


def test_a_single_machine_listens_on_loopback_only(project):
    process, _ = project.start(
        *TOY, "trainer.devices=2", "hydra.run.dir=run", event="1 0 self hang", GLOO_SOCKET_IFNAME=""
    )
    try:
        while process.is_alive() and not (project.path / "run/summary.json").exists():
            process.join(0.05)
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
        assert {link.laddr.ip for member in family for link in member.net_connections()} == {"127.0.0.1"}
    finally:
        process.kill()
