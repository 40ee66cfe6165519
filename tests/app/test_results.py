"""What a run and the commands on it report is what the weights give."""

import json

import pytest
import torch
from safetensors.torch import load_file

OWN_CODE = """
from contextlib import contextmanager

from tasks.toy import Task
from trainer.chain import Block, Phase, Runtime


class Logging(Task):
    def __init__(self, model, name, **_):
        super().__init__(model)
        self.name = name

    def validation_step(self, batch, index):
        self.log(self.name, float("nan"), batch_size=1)


class Halves(Block):
    claims = (Phase.GRADIENT,)

    def start(self, site):
        class Halving(Runtime):
            @contextmanager
            def evaluating(self):
                for weight in site.weights.values():
                    weight.data.mul_(0.5)
                yield
                for weight in site.weights.values():
                    weight.data.mul_(2)

        return Halving()
"""


def exported(project):
    return {
        f"model.{name}": value
        for name, value in load_file(project.path / "run/export/model.safetensors").items()
    }


def test_eval_gives_the_mean_over_all_ranks_without_blocks_or_sync_dist(project):
    project.toy("run", "trainer.max_steps=1")
    project.run("command=eval", "run=run", "trainer.devices=2")
    evaluated = json.loads((project.path / "run/eval.json").read_text())["metrics"]
    assert evaluated["val_loss"] == pytest.approx(project.summary("run")["metrics"]["val_loss"], rel=1e-6)


def test_export_tells_live_from_averaged_weights_beside_a_users_block(project):
    project.write("own.py", OWN_CODE)
    project.toy("run", "trainer.max_steps=1", "+strategy.mine._target_=own.Halves")
    live = project.checkpoint("run")["state_dict"]
    for choice, label, factor in (("live", "live", 1), ("auto", "averaged", 0.5)):
        assert (
            f"The {label} weights"
            in project.run("command=export", "run=run", f"export.weights={choice}").text
        )
        expected = {name: factor * value for name, value in live.items()}
        torch.testing.assert_close(exported(project), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("name", "code"), [("val_loss", 1), ("val_other", 0)])
def test_a_last_validation_loss_of_nan_fails_the_run_and_its_resume(project, name, code):
    project.write("own.py", OWN_CODE)
    task = ["task._target_=own.Logging", f"+task.name={name}"]
    for result in (
        project.toy("run", "trainer.max_steps=2", *task, code=code),
        project.run("resume=run", code=code),
    ):
        assert name in result.text and "not finite" in result.text and "Traceback" not in result.text
        assert project.summary("run")["status"] == ("failed" if code else "finished")
    assert project.checkpoint("run")["global_step"] == 2


def test_a_schedule_free_run_exports_the_weights_that_it_validated(project):
    project.write("conf/optimizer/free.yaml", "_target_: schedulefree.AdamWScheduleFree\nlr: 0.05\n")
    project.toy("run", "trainer.max_steps=4", "optimizer=free", "scheduler=constant")
    project.run("command=eval", "run=run")
    project.run("command=export", "run=run")
    evaluated = json.loads((project.path / "run/eval.json").read_text())["metrics"]
    assert evaluated["val_loss"] == project.summary("run")["metrics"]["val_loss"]
    checkpoint = project.checkpoint("run")
    assert not checkpoint["optimizer_states"][0]["param_groups"][0]["train_mode"]
    torch.testing.assert_close(exported(project), checkpoint["state_dict"], rtol=0, atol=0)
