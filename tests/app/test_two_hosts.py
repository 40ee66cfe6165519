"""A run across two network hosts, whose logged traffic is checked against an interface's own counter."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from benchmarks import hosts
from tests.app.running import TOY

COUNTER = """
import json
import pytorch_lightning as pl
from benchmarks.hosts import bytes_transmitted

class Counter(pl.Callback):
    def on_train_start(self, trainer, module):
        self.start = bytes_transmitted()

    def on_train_batch_end(self, trainer, *_):
        if trainer.is_global_zero:
            with open("counted.json", "w") as file:
                json.dump((bytes_transmitted() - self.start) / trainer.global_step, file)
"""
# The first group stands for NCCL's, which finds its own way.
HOST_GROUP = """
import os, sys
import torch.distributed as dist
from trainer.engine.distributed.network import choose_gloo_interface

store, rank, first_node = sys.argv[1:]
dist.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=2)
cable = os.environ.pop("GLOO_SOCKET_IFNAME")
choose_gloo_interface(first_node)
assert os.environ["GLOO_SOCKET_IFNAME"] == cable
dist.barrier(dist.new_group(backend="gloo"))
dist.destroy_process_group()
"""


@pytest.fixture
def pair():
    with ExitStack() as stack:
        try:
            made = stack.enter_context(hosts.two_hosts())
        except hosts.NoNamespaces as error:
            pytest.skip(f"network namespaces cannot be made here: {error}")
        yield made


@pytest.mark.long
def test_dgc_sends_what_it_logs_and_400_times_less_than_dense(project, pair):
    project.write("counter.py", COUNTER)
    width = 2048
    arguments = [
        *(sys.executable, "-m", "trainer", *TOY, "+strategy=dgc", f"model.width={width}", "optimizer=sgd"),
        *("strategy.dgc.min_numel=2048", "optimizer.lr=1e-4", "trainer.max_steps=10", "hydra.run.dir=run"),
        *("trainer.num_nodes=2", "cluster.timeout=120"),
        "+callbacks.counter._target_=counter.Counter",
    ]
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2]), "OMP_NUM_THREADS": "1"}
    environment.pop("GLOO_SOCKET_IFNAME", None)
    # As on Debian, where the first node's own name leads to loopback.
    addresses = ["127.0.1.1", pair[0].address]
    nodes = [
        subprocess.Popen(
            host.command(*arguments, f"cluster.node_rank={rank}", f"cluster.address={addresses[rank]}"),
            cwd=project.path,
            env=environment,
        )
        for rank, host in enumerate(pair)
    ]
    try:
        assert [node.wait(240) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.kill()
    summary, counted = project.summary("run"), json.loads((project.path / "counted.json").read_text())
    assert (summary["status"], summary["world_size"]) == ("finished", 2)
    assert summary["bytes_sent_per_step"] == pytest.approx(counted, rel=0.1)
    assert counted < 4 * 2 * width**2 / 400


@pytest.mark.long
def test_a_host_group_forms_where_the_first_nodes_name_leads_to_loopback(pair, tmp_path):
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    environment["GLOO_SOCKET_IFNAME"] = hosts.INTERFACE
    nodes = [
        subprocess.Popen(
            host.command(sys.executable, "-c", HOST_GROUP, str(tmp_path / "store"), str(rank), address),
            env=environment,
        )
        for rank, (host, address) in enumerate(zip(pair, ["127.0.1.1", pair[0].address], strict=True))
    ]
    try:
        assert [node.wait(240) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.kill()
