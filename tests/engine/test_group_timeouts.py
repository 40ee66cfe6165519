"""Every process group gives up on a silent rank after the run's timeout."""

import ast
import re
from datetime import timedelta
from pathlib import Path

import pytorch_lightning as pl
import torch
import torch.distributed as dist

import trainer
from tests.blocks.harness import QUIET, Batches, Task, mlp, quick, regression_batches
from tests.processes import on_ranks

TIMEOUT = timedelta(seconds=777)


class Looking(Task):
    def validation_step(self, batch, index):
        groups = [group for group in dist.distributed_c10d._world.pg_map if group is not dist.group.WORLD]
        self.timeouts = [group._get_backend(torch.device("cpu")).options._timeout for group in groups]


def timeouts_of_groups():
    found, data = [], Batches(regression_batches(2))
    for block, evaluate_only in (("sharding", True), ("a_sync", False)):
        strategy, task = trainer.ChainStrategy([quick(block)], timeout=TIMEOUT), Looking(mlp())
        run = pl.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, **QUIET)
        if evaluate_only:
            run.validate(task, data, verbose=False)
        else:
            run.fit(task, data, data)
        found.append(task.timeouts)
    return found


def test_the_groups_that_blocks_make_have_the_strategys_timeout():
    for sharded, asynchronous in on_ranks(2, timeouts_of_groups):
        # There is a host group, and each of these blocks has one more while it runs.
        assert sharded == [TIMEOUT] * 2
        assert len(asynchronous) >= 2 and set(asynchronous) == {TIMEOUT}


def test_no_call_makes_a_group_without_a_timeout():
    """A device mesh that makes its own groups gives them torch's default, so meshes come from groups."""
    calls = [
        (path.name, ast.unparse(node.func), {keyword.arg for keyword in node.keywords})
        for path in Path(trainer.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Call)
    ]
    makers = (
        "init_process_group",
        "new_group",
        "new_subgroups",
        "new_subgroups_by_enumeration",
        "split_group",
    )
    # Ranks.new_group, which passes the run's timeout on, has the name of torch's function.
    calls = [call for call in calls if not re.search(r"(ranks|world|part|self)\.new_group$", call[1])]
    calls = [(file, name.rpartition(".")[2], keywords) for file, name, keywords in calls]
    made = [(file, keywords) for file, name, keywords in calls if name in makers]
    assert made and [file for file, keywords in made if "timeout" not in keywords] == []
    assert [file for file, name, _ in calls if name in ("init_device_mesh", "DeviceMesh")] == []
    assert [file for file, name, keywords in calls if name == "fully_shard" and "mesh" not in keywords] == []
