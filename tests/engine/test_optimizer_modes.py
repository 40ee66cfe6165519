"""Schedule-free optimizers train at one set of weights, and are validated and saved at another."""

import pytest
import torch
from schedulefree import AdamWScheduleFree
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.engine.kit import Net, Run, check_every_resume, make_trainer, run_on, world_size
from tests.lightning.package import pl
from trainer import ChainStrategy, Refused
from trainer.blocks import Amp, ASync, Clip, Ema, LocalSgd, Sharding
from trainer.chain.distributed import dtensor

X = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))


def schedule_free(params):
    return AdamWScheduleFree(params, lr=0.1)


class Line(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))

    def training_step(self, batch, index):
        return (self.layers(batch[0]) - batch[0].sin()).square().mean()

    def validation_step(self, batch, index):
        self.log("val_loss", self.training_step(batch, index))

    def configure_optimizers(self):
        return schedule_free(self.parameters())


class SwitchingItself(Line):
    def on_train_batch_start(self, *_):
        self.optimizers().train()

    def on_validation_model_eval(self):
        self.optimizers().eval()


def plain_torch():
    module = Line()
    optimizer = module.configure_optimizers()
    optimizer.train()
    for rows in X.split(4):
        optimizer.zero_grad()
        module.training_step([rows], 0).backward()
        optimizer.step()
    training = module.training_step([X], 0).item()
    optimizer.eval()
    assert abs(module.training_step([X], 0).item() - training) > 1e-3
    return module.state_dict(), module.training_step([X], 0).item()


def fit(blocks, path, module=Line):
    strategy = ChainStrategy(blocks)
    save = pl.callbacks.ModelCheckpoint(path, "saved", monitor="val_loss", enable_version_counter=False)
    trainer = make_trainer(strategy, max_epochs=1, val_check_interval=2, callbacks=[save])
    sampler = torch.utils.data.DistributedSampler(X, world_size(), strategy.global_rank, shuffle=False)
    train = DataLoader(TensorDataset(X), batch_size=4 // world_size(), sampler=sampler)
    trainer.fit(module := module(), train, DataLoader(TensorDataset(X), batch_size=16))
    validated = trainer.callback_metrics["val_loss"].item()
    loaded = Line()
    make_trainer(ChainStrategy()).validate(
        loaded, DataLoader(TensorDataset(X)), ckpt_path=path / "saved.ckpt", verbose=False
    )
    return dtensor.gathered(module.state_dict()), loaded.state_dict(), validated


def fit_each(chains, path):
    return [fit(blocks, path / str(number)) for number, blocks in enumerate(chains)]


def assert_is_eval_mode(result):
    weights, loss = plain_torch()
    for actual in result[:2]:
        torch.testing.assert_close(actual, weights, rtol=1e-4, atol=1e-5)
    assert result[2] == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize("module", [Line, SwitchingItself])
def test_validation_the_checkpoint_and_the_fitted_module_have_the_eval_mode_weights(tmp_path, module):
    assert_is_eval_mode(fit([Clip(max=100)], tmp_path, module))


def test_that_holds_when_the_optimizers_state_is_sharded(tmp_path):
    for results in run_on(2, fit_each, [[Sharding(stage=1)], [Sharding(stage=3)]], tmp_path):
        for result in results:
            assert_is_eval_mode(result)


def resume_from_every_step(blocks, folder):
    run = Run(blocks, lambda: Net(schedule_free, None), trainer={"val_check_interval": 2})
    return check_every_resume(run, folder, every=2)[1]


@pytest.mark.parametrize(
    ("size", "blocks"),
    [(1, [Ema(decay=0.5)]), (1, [Amp(master_weights=True)]), (2, [LocalSgd(k_steps=3, begin_step=0)])],
    ids=["ema", "master weights", "localsgd"],
)
def test_a_resume_is_exact(tmp_path, size, blocks):
    for said in run_on(size, resume_from_every_step, blocks, tmp_path):
        assert not any("exact" in line for line in said)


def test_a_checkpoint_from_after_the_fit_continues_exactly(tmp_path):
    run = Run([], lambda: Net(schedule_free, None))
    run.fit(max_steps=3).trainer.save_checkpoint(tmp_path / "stopped.ckpt")
    resumed, whole = run.fit(tmp_path / "stopped.ckpt"), run.fit()
    torch.testing.assert_close(resumed.module.state_dict(), whole.module.state_dict(), rtol=0, atol=0)
    assert resumed.said == whole.said


def refusal_of_a_sync(path):
    with pytest.raises(Refused) as refusal:
        fit([ASync()], path)
    return str(refusal.value)


def test_a_sync_is_refused(tmp_path):
    assert "eval mode" in run_on(2, refusal_of_a_sync, tmp_path)[0]
