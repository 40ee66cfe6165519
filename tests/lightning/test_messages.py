"""What a user of the Python API is told."""

import logging
import re
from importlib import import_module

import pytest
import torch
from trainer.tasks.data.text import Text
from trainer.tasks.language_model import LanguageModel

from tests.engine.kit import Net, assert_same, make_trainer, notices, shuffled
from tests.lightning.package import NAME, pl
from trainer import ChainStrategy, Refused
from trainer.blocks import Amp, Clip, Ema, GradientMerge, Lamb, Lars, Recompute


def fit(strategy, module=Net, **options):
    module = module()
    pl.seed_everything(0, verbose=False)
    make_trainer(strategy, max_epochs=1, **options).fit(module, shuffled())
    return module.state_dict()


@pytest.mark.parametrize(
    ("attempt", "argument"),
    [
        (lambda: Ema(decay=2), "Ema(decay=2)"),
        (lambda: GradientMerge(k_step=2), "k_steps"),
        (lambda: fit(ChainStrategy([Recompute(checkpoints=["nothing"])])), "Recompute(checkpoints="),
        (
            lambda: fit(ChainStrategy([Lamb(exclude_from_weight_decay="no")])),
            "Lamb(exclude_from_weight_decay=",
        ),
        (lambda: fit(ChainStrategy([Amp(dtype="fp16")]), precision="bf16-mixed"), "Trainer(precision="),
        (lambda: fit(ChainStrategy([Clip(max=2)]), gradient_clip_val=1), "Trainer(gradient_clip_val=1"),
        (lambda: fit(ChainStrategy([Lars()])), "in configure_optimizers"),
    ],
)
def test_refusals_name_arguments_and_no_config_keys(attempt, argument):
    with pytest.raises(Refused) as refusal:
        attempt()
    assert argument in str(refusal.value)
    assert not re.search(r"\b(strategy|trainer|checkpoint)\.\w|\b(strategy|optimizer)=", str(refusal.value))


class Weighted(Net):
    def training_step(self, batch, batch_idx):
        return {"loss": self.loss(batch), "weight": 1 + batch_idx}


def test_an_output_called_weight_is_announced_once_and_can_be_ignored():
    stock = fit("auto", Weighted, accumulate_grad_batches=2)
    results, said = {}, {}
    for choice in (None, True, False):
        with notices() as said[choice]:
            results[choice] = fit(ChainStrategy(batch_weights=choice), Weighted, accumulate_grad_batches=2)
    assert (
        len(said[None]) == 1 and "called weight" in said[None][0] and "batch_weights=False" in said[None][0]
    )
    assert said[True] == said[False] == []
    assert_same(results[False], stock)
    assert_same(results[None], results[True])
    assert not torch.equal(results[True]["last.weight"], stock["last.weight"])


def test_a_weight_that_changes_nothing_is_not_announced():
    with notices() as said:
        assert_same(fit(ChainStrategy(), Weighted), fit("auto", Weighted))
    assert said == []


@pytest.mark.parametrize("value", [torch.ones(2), "heavy", -1.0])
def test_with_no_blocks_an_output_that_cannot_be_a_batchs_weight_is_ignored(value):
    class Other(Net):
        def training_step(self, batch, batch_idx):
            return {"loss": self.loss(batch), "weight": value}

    assert_same(fit(ChainStrategy(), Other), fit("auto", Other))
    with pytest.raises(Refused, match="one number"):
        fit(ChainStrategy([Ema()]), Other)


def test_a_mix_of_the_packages_is_refused_by_name():
    other = import_module("pytorch_lightning" if NAME == "lightning.pytorch" else "lightning.pytorch")
    with pytest.raises(Refused, match=r"mixes Lightning's two packages.*callbacks\[0\] \(Timer\)"):
        fit(ChainStrategy(), callbacks=[other.callbacks.Timer()])
    with pytest.raises(Refused, match=r"mixes Lightning's two packages.*the data"):
        make_trainer(ChainStrategy()).fit(Net(), other.LightningDataModule())
    with pytest.raises(Refused, match=r"mixes Lightning's two packages.*the module \(Own\)"):
        make_trainer(ChainStrategy()).fit(type("Own", (other.LightningModule,), {})(), shuffled())


def test_a_built_in_task_and_data_module_follow_the_trainers_package(tmp_path):
    (path := tmp_path / "text.txt").write_text("abcdefgh " * 100)

    class Task(LanguageModel):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trainer = make_trainer(ChainStrategy([Ema()]), max_steps=2)
    trainer.fit(Task(torch.nn.Embedding(256, 256)), datamodule=Text(path=str(path), context=8, batch_size=2))
    assert trainer.global_step == 2 and isinstance(trainer.datamodule, pl.LightningDataModule)


def test_lightning_logs_under_the_name_of_the_package_in_use(caplog, monkeypatch):
    monkeypatch.setattr("lightning_utilities.core.rank_zero.log", logging.getLogger("the_other_package"))
    monkeypatch.setattr(logging.getLogger(NAME), "handlers", [caplog.handler])
    with caplog.at_level(logging.INFO, NAME):
        fit(ChainStrategy())
    assert "`Trainer.fit` stopped" in caplog.text
