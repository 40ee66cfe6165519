"""The command line, for a project that writes ``import lightning``."""

import shutil
from pathlib import Path

import pytest
import torch

from tests.app import running

OWN = """
import lightning as L
import pytorch_lightning as pl


class Counts(L.Callback):
    def __init__(self):
        self.batches = 0

    def on_train_batch_end(self, trainer, module, *_):
        assert isinstance(trainer, L.Trainer) and isinstance(module, L.LightningModule)
        self.batches += 1
        module.log("batches", float(self.batches))

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


class OfTheOtherPackage(pl.Callback):
    pass
"""
CALLBACK = "+callbacks.counts._target_=own.Counts"
RUN = ["trainer.max_steps=8", "+strategy=[lamb,ema,amp]"]


def new_project(path, package):
    shutil.copytree(Path(running.__file__).parent / "project", path)
    project = running.Project(path)
    toy = (path / "tasks" / "toy.py").read_text()
    project.write("tasks/toy.py", toy.replace("import pytorch_lightning as pl", f"import {package} as pl"))
    project.write("own.py", OWN)
    return project


@pytest.fixture
def project(tmp_path):
    return new_project(tmp_path / "project", "lightning")


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.long)])
def test_a_stopped_run_ends_as_one_under_the_other_package(project, devices, tmp_path):
    keys = [*RUN, f"trainer.devices={devices}"]
    project.write("conf/logger/table.yaml", "_target_: lightning.pytorch.loggers.CSVLogger\nsave_dir: logs")
    project.toy("run", *keys, CALLBACK, "logger=table", event="3 0 self SIGTERM", code=143)
    project.run("resume=run")
    other = new_project(tmp_path / "other", "pytorch_lightning")
    other.toy("run", *keys)
    saved, expected = project.checkpoint("run"), other.checkpoint("run")
    torch.testing.assert_close(saved["state_dict"], expected["state_dict"], rtol=0, atol=0)
    assert saved["callbacks"]["Counts"] == {"batches": 8}
    assert project.summary("run")["metrics"]["val_loss"] == other.summary("run")["metrics"]["val_loss"]
    (table,) = project.path.glob("logs/*/*/metrics.csv")
    assert "batches" in table.read_text()


@pytest.mark.long
def test_every_command_takes_such_a_project(project):
    project.toy("run", *RUN)
    assert "val_loss" in project.run("command=eval", "run=run").text
    project.run("command=export", "run=run")
    assert list(project.path.glob("run/export*/*.safetensors"))
    assert "lamb" in project.run(*running.TOY, *RUN, "command=plan").text
    project.run("-m", *running.TOY, "trainer.max_steps=2", "optimizer.lr=0.1,0.2", "hydra.sweep.dir=sweep")
    assert [project.summary(f"sweep/{job}")["status"] for job in (0, 1)] == ["finished"] * 2


def test_built_in_tasks_follow_a_callback_of_that_package(project):
    project.write("text.txt", "abcdefgh " * 400)
    keys = ["data.path=text.txt", "data.context=8", "trainer.max_steps=2", "hydra.run.dir=run"]
    project.run(*keys, CALLBACK)
    assert project.checkpoint("run")["callbacks"]["Counts"] == {"batches": 2}


def test_a_mix_of_the_packages_is_refused_by_name(project):
    text = project.toy("run", "+callbacks.odd._target_=own.OfTheOtherPackage", code=2).text
    assert "mixes Lightning's two packages" in text and "OfTheOtherPackage" in text and "task (Task)" in text


def test_a_run_that_never_logs_the_monitored_metric_names_what_it_logged(tmp_path):
    project = new_project(tmp_path / "project", "pytorch_lightning")
    toy = (project.path / "tasks" / "toy.py").read_text()
    project.write("tasks/toy.py", toy.replace('"val_loss"', '"val/loss"'))
    text = project.toy("run", "trainer.max_steps=2").text
    assert "never logged val_loss" in text and "val/loss" in text.partition("It logged:")[2]
