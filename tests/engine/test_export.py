"""Export merges a block's adapter into the weights that evaluation uses, from Python and the command line."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import trainer
from tests.app.running import Project
from tests.engine.kit import Net, Run, assert_same
from trainer.blocks import Amp, Ema
from trainer.chain import Block, Phase, Runtime


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.delta = nn.Parameter(0.1 * torch.randn_like(base.weight))

    def forward(self, x):
        return self.base(x) + nn.functional.linear(x, self.delta)


class Adapt(Block):
    claims = (Phase.MODULE,)

    def convert(self, module):
        model = getattr(module, "model", module)
        model.first = Adapter(model.first)

    def export(self, module):
        model = getattr(module, "model", module)
        model.first.base.weight.add_(model.first.delta)
        model.first = model.first.base


class NeedsTwoRanks(Block):
    claims = (Phase.MODULE,)

    def mesh_axes(self):
        return {"tp": 2}

    def start(self, site):
        assert site.mesh["tp"].size == 2
        return Runtime()


class LateNet(Net):
    def setup(self, stage):
        self.gate = nn.Linear(2, 2)

    def configure_model(self):
        self.head = nn.Linear(2, 2)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["note"] = "saved"

    def on_load_checkpoint(self, checkpoint):
        self.note = checkpoint["note"]


def merged(state, prefix=""):
    state = {name.removeprefix(prefix).replace("first.base", "first"): value for name, value in state.items()}
    state["first.weight"] = state["first.weight"] + state.pop("first.delta")
    return state


@pytest.mark.parametrize("live", [False, True])
def test_the_adapter_is_merged_into_the_averaged_or_the_live_weights(tmp_path, live):
    blocks = [Adapt(), Amp(master_weights=True), Ema(decay=0.5)]
    Run(blocks, module=LateNet).fit(max_steps=3).trainer.save_checkpoint(tmp_path / "last.ckpt")
    saved = torch.load(tmp_path / "last.ckpt")
    averages = saved["chain"]["blocks"]["ema"]["averages"]
    assert not averages["first.delta"].equal(saved["state_dict"]["first.delta"])
    module = trainer.export(LateNet(), [*blocks, NeedsTwoRanks()], tmp_path / "last.ckpt", live=live)
    assert_same(module.state_dict(), merged(saved["state_dict"] | ({} if live else averages)))
    assert (module.note, module.training) == ("saved", False)


def test_a_checkpoint_of_a_converted_model_is_refused_without_its_block(tmp_path):
    Run([Adapt()]).fit(max_steps=1).trainer.save_checkpoint(tmp_path / "last.ckpt")
    with pytest.raises(trainer.Refused, match="Adapt cannot be removed"):
        trainer.export(Net(), [], tmp_path / "last.ckpt")


@pytest.mark.long
def test_runs_of_two_ranks_are_evaluated_and_exported_in_one_process(tmp_path):
    project = Project(shutil.copytree(Path(__file__).parents[1] / "app/project", tmp_path / "project"))
    common = [f"+strategy.adapt._target_={__name__}.Adapt", "trainer.devices=2", "trainer.max_steps=3"]
    project.toy("plain", "+strategy=[amp,ema]", *common)
    project.toy("sharded", "+strategy=[amp,ema,sharding]", *common)
    project.toy("mesh", "+strategy=[amp,ema]", f"+strategy.tp._target_={__name__}.NeedsTwoRanks", *common)
    exports = {}
    for run in ("plain", "sharded", "mesh"):
        assert "The averaged weights of step 3" in project.run("command=export", f"run={run}").text
        exports[run] = load_file(project.path / run / "export/model.safetensors")
    for run in ("plain", "mesh"):
        averages = project.checkpoint(run)["chain"]["blocks"]["ema"]["averages"]
        assert_same(exports[run], merged(averages, "model."))
    torch.testing.assert_close(exports["sharded"], exports["plain"], rtol=0, atol=1e-4)
    project.run("command=eval", "run=mesh")
    evaluated = json.loads((project.path / "mesh/eval.json").read_text())["metrics"]
    assert evaluated["val_loss"] == pytest.approx(project.summary("mesh")["metrics"]["val_loss"], rel=1e-5)
