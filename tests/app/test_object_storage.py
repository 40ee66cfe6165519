"""Checkpoints in object storage, against a real S3-compatible server and against the same runs on a disk."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.app.running import TOY, Project
from tests.object_store import BUCKET, serving
from trainer.engine.checkpoint.files import transfer
from trainer.engine.checkpoint.files.remote import StorageError, location
from trainer.engine.checkpoint.io import SafeCheckpointIO, find_damage

STEPS = ["trainer.max_steps=4", "checkpoint.every_n_steps=2", "checkpoint.keep=1"]
SHARDED = ["+strategy=[sharding,ema]", "trainer.devices=2"]


class InStore(Project):
    """A project whose commands all know the server."""

    def __init__(self, path, variables, objects):
        super().__init__(path)
        self.variables, self.objects = variables, objects

    def start(self, *arguments, **options):
        return super().start(*arguments, **self.variables | options)

    def assert_same_state(self, url, folder):
        places = f"{url}/last.ckpt", self.path / folder / "checkpoints/last.ckpt"
        remote, local = map(SafeCheckpointIO().load_checkpoint, places)
        assert remote["global_step"] == local["global_step"]
        torch.testing.assert_close(remote["state_dict"], local["state_dict"], rtol=0, atol=0)
        states = [each["optimizer_states"][0]["state"] for each in (remote, local)]
        torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("store") / "project"
    shutil.copytree(Path(__file__).parent / "project", path)
    with serving(tmp_path_factory.mktemp("server")) as (variables, objects):
        project = InStore(path, variables, objects)
        project.toy("disk", *STEPS, *SHARDED)
        yield project


def test_a_killed_sharded_run_continues_bit_for_bit_from_the_store_alone(store):
    url = f"s3://{BUCKET}/killed"
    command = [*STEPS, *SHARDED, f"checkpoint.url={url}", "resume=auto"]
    store.toy("lost", *command, event="4 1 self SIGKILL", code=1)
    assert not list((store.path / "lost").rglob("*.ckpt"))
    shutil.rmtree(store.path / "lost")
    assert f"Resuming from {url}/last.ckpt, at step 2" in store.toy("elsewhere", *command).text
    store.assert_same_state(url, "disk")
    # Each rank wrote its own shards, and no file of a replaced checkpoint is left.
    names = [Path(name).parts[2:] for name in store.objects.find(url)]
    assert {parts[0] for parts in names} == {"last.ckpt", "best.ckpt", "step-4.ckpt"}
    shards = [parts[-1] for parts in names if parts[0] == "last.ckpt" and parts[-1].endswith(".distcp")]
    assert shards == ["__0_0.distcp", "__1_0.distcp"]


@pytest.mark.long
def test_a_damaged_checkpoint_is_passed_over_and_the_store_is_guarded(store):
    url = f"s3://{BUCKET}/damaged"
    store.toy("damaged", *STEPS, *SHARDED, f"checkpoint.url={url}", "checkpoint.keep=2")
    for name in ("last", "step-4"):
        (shard,) = store.objects.glob(f"{url}/{name}.ckpt/*/__1_0.distcp")
        store.objects.pipe_file(shard, store.objects.cat_file(shard)[::-1])
    before = store.objects.find(url)
    assert "already holds a run" in store.toy("second", f"checkpoint.url={url}", code=2).text
    assert "already holds a run" in store.run("resume=damaged", "hydra.run.dir=fork", code=2).text
    assert "holds no checkpoint" in store.run(f"resume={url}-misspelt", code=2).text
    assert "s3://BUCKET/RUN" in store.toy("second", "checkpoint.url=runs/second", code=2).text
    assert "set checkpoint.url" in store.toy(url, code=2).text
    # A store that denies access must not look empty, or the run would start again.
    denied = store.toy("second", f"checkpoint.url={url}", "resume=auto", AWS_SECRET_ACCESS_KEY="no", code=2)
    assert "credentials" in denied.text and "Traceback" not in denied.text
    assert store.objects.find(url) == before

    text = store.run("resume=damaged").text
    assert "__1_0.distcp fails its checksum" in text and f"Resuming from {url}/step-2.ckpt" in text
    store.assert_same_state(url, "disk")
    assert store.objects.exists(f"{url}/replaced-1/last.ckpt/manifest.json")


@pytest.mark.long
def test_a_model_that_is_never_whole_changes_its_layout_and_exports_from_the_store(store):
    store.write("text.txt", Path(json.__file__).read_text())
    gpt = [
        "data.path=text.txt",
        "data.context=16",
        "model.layers=2",
        "model.width=32",
        "data.cache_dir=cache",
    ]
    gpt += ["trainer.limit_val_batches=1", "optimizer=momentum", "scheduler=constant"]
    url = f"s3://{BUCKET}/gpt"
    split = ["+strategy=tensor_parallel", "trainer.devices=2", f"checkpoint.url={url}"]
    store.run(*gpt, "trainer.max_steps=2", "hydra.run.dir=plain")
    store.run(*gpt, "trainer.max_steps=1", *split, "hydra.run.dir=split")
    other = ["~strategy.tensor_parallel", "+strategy=pipeline", "trainer.max_steps=2"]
    store.run(f"resume={url}", *other, "hydra.run.dir=stages")
    store.run("command=export", f"run={url}", "hydra.run.dir=exported")
    exported = load_file(store.path / "exported/export/model.safetensors")
    expected = {name.removeprefix("model."): w for name, w in store.checkpoint("plain")["state_dict"].items()}
    torch.testing.assert_close(exported, expected, rtol=0, atol=1e-5)
    text = store.run(*gpt, "trainer.max_steps=1", f"init_from={url}").text
    assert f"took {len(expected)} tensors from {url}" in text and "Found credentials" not in text


@pytest.mark.long
def test_a_run_with_single_files_resumes_from_the_store_and_moves_to_shards(store):
    url = f"s3://{BUCKET}/files"
    store.toy("files-on-disk", *STEPS)
    store.toy("files", *STEPS, f"checkpoint.url={url}", event="4 0 self SIGKILL", code=-9)
    store.run("resume=files")
    store.assert_same_state(url, "files-on-disk")
    store.run("resume=files", "+strategy=sharding", "trainer.max_steps=5")
    last = location(f"{url}/last.ckpt")
    assert last.is_dir() and SafeCheckpointIO().load_checkpoint(last)["global_step"] == 5


@pytest.mark.long
def test_each_job_of_a_sweep_has_its_own_place_and_resumes_from_it(store):
    url = f"s3://{BUCKET}/sweeps"
    sweep = ["-m", *TOY, *STEPS[1:], *SHARDED, "trainer.max_steps=2,4", "hydra.sweep.dir=grid"]
    store.run(*sweep, f"checkpoint.url={url}")
    assert not list((store.path / "grid").rglob("*.ckpt"))
    store.assert_same_state(f"{url}/grid/1", "disk")
    text = store.run("resume=grid/0", "trainer.max_steps=4").text
    assert f"Resuming from {url}/grid/0/last.ckpt, at step 2" in text


def test_a_copy_that_fails_at_any_file_leaves_the_old_checkpoint(store, monkeypatch):
    source, target = store.path / "disk/checkpoints/last.ckpt", location(f"s3://{BUCKET}/copy/last.ckpt")
    transfer.copy(source, target)
    before, copy_file = store.objects.find(target.url), transfer.copy_file
    for failing in ("__0_0.distcp", "rank-1.pt"):

        def copy_or_fail(source, target, failing=failing):
            if source.name == failing:
                raise StorageError(str(target), "the connection was lost")
            copy_file(source, target)

        monkeypatch.setattr(transfer, "copy_file", copy_or_fail)
        with pytest.raises(StorageError):
            transfer.copy(source, target)
        assert store.objects.find(target.url) == before and find_damage(target) is None
