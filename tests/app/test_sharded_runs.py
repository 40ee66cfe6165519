"""Folder checkpoints, through the command line."""

import json
import os
import pickle
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tests.app.running import Project
from tests.processes import on_ranks
from trainer import Refused
from trainer.chain.distributed.group import Ranks
from trainer.engine.checkpoint.files import atomic
from trainer.engine.checkpoint.io import SafeCheckpointIO, find_damage
from trainer.engine.checkpoint.manager import CheckpointManager
from trainer.engine.checkpoint.sharded import folder_format
from trainer.engine.checkpoint.sharded.save import check_shared

RUN = [
    "trainer.max_steps=6",
    "trainer.val_check_interval=2",
    "checkpoint.every_n_steps=2",
    "checkpoint.keep=2",
]
STILL = ["model.dropout=0", "data.noise=0", "trainer.devices=2", "data.batch_size=6", "data.size=96"]


def chain(stage):
    return ["+strategy=[sharding,ema,lamb,clip]", f"strategy.sharding.stage={stage}", *RUN, *STILL]


class Sharded(Project):
    def checkpoint(self, folder, name="last"):
        return SafeCheckpointIO().load_checkpoint(self.path / folder / "checkpoints" / f"{name}.ckpt")

    def tensors(self, folder):
        saved = self.checkpoint(folder)
        return (
            saved["state_dict"],
            saved["optimizer_states"][0]["state"],
            saved["chain"]["blocks"]["ema"]["averages"],
        )


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    path = tmp_path_factory.mktemp("sharded") / "project"
    shutil.copytree(Path(__file__).parent / "project", path)
    project = Sharded(path)
    project.toy("plain", "+strategy=[ema,lamb,clip]", *RUN, *STILL)
    project.toy("whole", *chain(3))
    return project


def test_a_run_leaves_folders_that_torch_reads_and_that_match_the_unsharded_run(runs, tmp_path):
    folder = runs.path / "whole/checkpoints"
    assert sorted(os.listdir(folder)) == ["best.ckpt", "last.ckpt", "step-4.ckpt", "step-6.ckpt"]
    torch.testing.assert_close(runs.tensors("whole"), runs.tensors("plain"), rtol=0, atol=1e-5)
    dcp_to_torch_save(folder / "last.ckpt", tmp_path / "joined.pt")
    joined = torch.load(tmp_path / "joined.pt")
    for name, value in runs.checkpoint("whole")["state_dict"].items():
        assert torch.equal(joined[f"state_dict.{name}"], value)
    assert runs.summary("whole")["bytes_sent_per_step"] > runs.summary("plain")["bytes_sent_per_step"]


def test_a_signal_a_full_disk_and_damage_leave_a_run_that_ends_with_the_same_bits(runs):
    runs.toy("hurt", *chain(3), event="3 1 self SIGTERM", code=143)
    folder = runs.path / "hurt/checkpoints"
    before = runs.files("hurt/checkpoints")
    assert "Could not write" in runs.run("resume=hurt", event="4 1 fill-disk", code=1).text
    assert runs.files("hurt/checkpoints") == before
    shard = folder / "last.ckpt/__1_0.distcp"
    data = shard.read_bytes()
    shard.write_bytes(data[:-900] + bytes([data[-900] ^ 1]) + data[-899:])
    assert "__1_0.distcp fails its checksum. Using step-2.ckpt" in runs.run("resume=hurt").text
    runs.assert_same_run("whole", "hurt")


def test_other_ranks_and_stages_go_on_from_a_checkpoint(runs):
    more = ["trainer.devices=3", "data.batch_size=4", "strategy.sharding.stage=1", "hydra.run.dir=more"]
    runs.run("resume=whole/checkpoints/step-4.ckpt", *more)
    torch.testing.assert_close(runs.tensors("more"), runs.tensors("whole"), rtol=0, atol=1e-5)
    runs.run("resume=plain/checkpoints/step-4.ckpt", "+strategy=sharding", "hydra.run.dir=added")
    torch.testing.assert_close(runs.tensors("added"), runs.tensors("whole"), rtol=0, atol=1e-5)


def test_eval_export_and_init_from_read_a_folder(runs):
    runs.run("command=eval", "run=whole", "trainer.devices=2")
    evaluated = json.loads((runs.path / "whole/eval.json").read_text())
    assert evaluated["metrics"]["val_loss"] == pytest.approx(runs.summary("whole")["metrics"]["val_loss"])
    runs.run("command=export", "run=whole")
    live, _, averages = runs.tensors("whole")
    exported = {f"model.{k}": v for k, v in load_file(runs.path / "whole/export/model.safetensors").items()}
    torch.testing.assert_close(exported, averages, rtol=0, atol=0)
    runs.toy("started", "init_from=whole/checkpoints/last.ckpt", "optimizer.lr=0", "trainer.max_steps=1")
    torch.testing.assert_close(runs.checkpoint("started")["state_dict"], live, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["meta.pt", ".metadata", "manifest.json", "rank-1.pt", "__0_0.distcp"])
@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 20)], ids=["lost", "cut"])
def test_harm_to_any_file_is_noticed(runs, tmp_path, name, harm):
    folder = shutil.copytree(runs.path / "whole/checkpoints/last.ckpt", tmp_path / "last.ckpt")
    assert find_damage(folder) is None
    harm(folder / name)
    assert name in find_damage(folder)


def test_an_index_that_names_a_function_is_not_run(tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(os.getcwd))
    with pytest.raises(Refused, match="could run code"):
        folder_format.read_tensors({"w": torch.zeros(1)}, tmp_path)


def check_disks(folder):
    ranks = Ranks(torch.distributed.get_rank(), 2)
    check_shared(folder, ranks)
    with pytest.raises(Refused) as refusal:
        check_shared(folder / "elsewhere" if ranks.rank else folder, ranks)
    return str(refusal.value)


def test_a_disk_that_the_ranks_do_not_share_is_refused(tmp_path):
    assert all("needs a disk that they share" in text for text in on_ranks(2, check_disks, tmp_path))
    assert os.listdir(tmp_path) == []


def test_without_an_atomic_swap_a_kill_between_the_renames_loses_nothing(runs, tmp_path):
    manager, source = CheckpointManager(tmp_path), runs.path / "whole/checkpoints"
    atomic.copy(source / "step-4.ckpt", manager.last)
    rename = Path.rename

    def die_at_second(path, target):
        if target == manager.last:
            raise KeyboardInterrupt
        return rename(path, target)

    with mock.patch.object(atomic, "_swap", return_value=False):
        with mock.patch.object(Path, "rename", die_at_second), pytest.raises(KeyboardInterrupt):
            atomic.copy(source / "step-6.ckpt", manager.last)
        assert SafeCheckpointIO().load_checkpoint(manager.newest_intact())["global_step"] == 4
        atomic.copy(source / "step-6.ckpt", manager.last)
    assert os.listdir(tmp_path) == ["last.ckpt"]
    assert SafeCheckpointIO().load_checkpoint(manager.last)["global_step"] == 6
