"""A block that adds parameters does so before anything lists or loads them."""

import pytest
import torch
from torch import nn

from tests.engine.kit import (
    Net,
    Points,
    Run,
    SaveAtBoundaries,
    assert_same,
    check_every_resume,
    make_trainer,
    run_on,
    shuffled,
)
from trainer import ChainStrategy, Refused
from trainer.blocks import Amp, Ema, Sharding
from trainer.chain import Block, Phase, Runtime


class Scaled(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.scale = base, nn.Parameter(1 + torch.rand(base.out_features))

    def forward(self, x):
        return self.base(x) * self.scale


class Scale(Block):
    claims = (Phase.MODULE,)

    def convert(self, module):
        module.first = Scaled(module.first)


class ScaleInStart(Block):
    claims = (Phase.MODULE,)

    def start(self, site):
        Scale().convert(site.module)
        return Runtime()


def test_the_optimizer_and_ema_get_the_new_parameter_and_a_resume_is_exact(tmp_path):
    state, _ = check_every_resume(Run([Scale(), Ema(decay=0.5), Amp(master_weights=True)]), tmp_path, every=3)
    averages = torch.load(tmp_path / "8.ckpt")["chain"]["blocks"]["ema"]["averages"]
    first = torch.load(tmp_path / "1.ckpt")["state_dict"]["first.scale"]
    assert not first.equal(state["weights"]["first.scale"])
    assert not averages["first.scale"].equal(state["weights"]["first.scale"])


def sharded_and_resumed(folder):
    run = Run([Scale(), Ema(decay=0.5), Amp(), Sharding()])
    whole = run.fit(callbacks=[SaveAtBoundaries(folder)], max_steps=4)
    resumed = run.fit(folder / "2.ckpt", max_steps=4)
    assert_same(dict(resumed.module.named_parameters()), dict(whole.module.named_parameters()))
    return whole.module.first.scale.detach()


def test_a_sharded_run_converts_alike_on_all_ranks_and_resumes(tmp_path):
    assert torch.equal(*run_on(2, sharded_and_resumed, tmp_path))


def test_a_module_is_converted_once_however_often_it_is_used():
    module = Net()
    for _ in range(2):
        trainer = make_trainer(ChainStrategy([Scale()]), max_steps=1, limit_val_batches=1)
        trainer.fit(module, shuffled())
        trainer.validate(module, torch.utils.data.DataLoader(Points(2), batch_size=2), verbose=False)
    assert type(module.first.base) is nn.Linear


@pytest.mark.parametrize(("before", "after", "word"), [([Scale()], [], "removed"), ([], [Scale()], "added")])
def test_adding_or_removing_a_conversion_on_resume_is_refused(tmp_path, before, after, word):
    Run(before).fit(max_steps=1).trainer.save_checkpoint(tmp_path / "stopped.ckpt")
    with pytest.raises(Refused, match=f"Scale cannot be {word}"):
        Run(after).fit(tmp_path / "stopped.ckpt")


def test_a_parameter_that_is_added_in_start_reaches_ema_with_a_warning():
    outcome = Run([ScaleInStart(), Ema()], strategy={"exact_resume": False}).fit(max_steps=2)
    assert "first.scale" in outcome.trainer.strategy.chain.runtimes["ema"].state_dict()["averages"]
    assert any("ScaleInStart.convert()" in line for line in outcome.said)
