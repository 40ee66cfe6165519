"""The ways in which people start Lightning, under either of its packages."""

import copy
import os
import pickle
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
import yaml
from omegaconf import DictConfig, OmegaConf
from torch.utils.data import DataLoader

from tests.engine.kit import Net, Points, assert_same, make_trainer, run_on, shuffled
from tests.engine.test_resume_data import Stream
from tests.lightning.package import NAME, pl
from trainer import ChainStrategy
from trainer.blocks import Amp, Ema, Lamb, Recompute, Sharding

ROOT = Path(__file__).parents[2]


def test_the_strategy_has_a_name():
    trainer = make_trainer("chain", max_steps=1)
    trainer.fit(Net(), shuffled())
    assert isinstance(trainer.strategy, ChainStrategy) and trainer.global_step == 1


class Configured(pl.LightningModule):
    def __init__(self, config=None):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(4, 1 if config is None else config.model.width)

    def training_step(self, batch, batch_idx):
        return self.layer(batch[0]).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx), sync_dist=True)

    def train_dataloader(self):
        return DataLoader(Points(8, augment=False), batch_size=2)

    val_dataloader = train_dataloader

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.1)


def test_a_lightning_cli_file_names_blocks_and_so_does_the_file_that_it_writes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["main.py"])
    blocks = [
        {"class_path": "trainer.blocks.Ema", "init_args": {"decay": 0.9}},
        {"class_path": "trainer.blocks.Lamb"},
    ]
    arguments = {"blocks": blocks, "timeout": "0:10:00", "broadcast_buffers": None}
    strategy = {"class_path": "trainer.ChainStrategy", "init_args": arguments}
    settings = {"strategy": strategy, "accelerator": "cpu", "max_steps": 2, "enable_progress_bar": False}
    Path("run.yaml").write_text(yaml.safe_dump({"seed_everything": 0, "trainer": settings}))
    make_trainer(ChainStrategy([Ema(decay=0.9), Lamb()]), max_steps=2).fit(expected := Configured())
    for file in ("run.yaml", "lightning_logs/version_0/config.yaml"):
        cli = import_module(f"{NAME}.cli").LightningCLI(Configured, args=["fit", "--config", file])
        assert list(cli.trainer.strategy.blocks) == [Ema(decay=0.9), Lamb()]
        assert cli.trainer.strategy._ddp_kwargs.get("broadcast_buffers", True) is True
        assert cli.trainer.strategy._timeout.total_seconds() == 600
        assert_same(cli.model.state_dict(), expected.state_dict())


def test_a_notebook_forks_its_ranks_unless_told_otherwise(monkeypatch):
    monkeypatch.setattr(f"{NAME}.trainer.connectors.accelerator_connector._IS_INTERACTIVE", True)
    assert make_trainer(ChainStrategy([Ema()]), devices=2).strategy.launcher.is_interactive_compatible
    with pytest.raises(Exception, match="not compatible with an interactive"):
        make_trainer(ChainStrategy(start_method="popen"), devices=2)


class Failing(Configured):
    def training_step(self, batch, batch_idx):
        raise ArithmeticError("the user's own error")


@pytest.mark.long
def test_an_error_in_a_started_rank_reaches_the_caller():
    trainer = make_trainer(ChainStrategy(start_method="forkserver"), devices=2, max_steps=1)
    with pytest.raises(Exception, match="the user's own error"):
        trainer.fit(Failing())


@pytest.mark.parametrize("exact", [False, True])
def test_the_profiler_has_lightnings_rows_for_loading_batches(exact):
    rows = []
    for strategy in ("auto", ChainStrategy(exact_resume=exact)):
        trainer = make_trainer(strategy, max_epochs=1, profiler="simple")
        trainer.fit(Configured())
        rows.append({name for name in trainer.profiler.recorded_durations if name.endswith("_next")})
    assert len(rows[0]) == 2 and rows[0] == rows[1]


class Streamed(Configured):
    def train_dataloader(self):
        return DataLoader(Stream(8), batch_size=2)


def check_copies():
    for blocks in (
        [],
        [Ema(decay=0.5), Lamb(), Amp(), Recompute(checkpoints=["layer"])],
        [Sharding(), Ema()],
    ):
        for exact in (False, True):
            trainer = make_trainer(ChainStrategy(blocks, exact_resume=exact), max_epochs=1)
            trainer.fit(Streamed() if exact and not blocks else Configured())
            copies = [pickle.loads(pickle.dumps(trainer)), copy.deepcopy(trainer)]
            expected = trainer.validate(trainer.lightning_module, verbose=False)
            for other in copies:
                assert other.global_step == trainer.global_step
                assert other.validate(other.lightning_module, verbose=False) == expected
                other.fit_loop.max_epochs = 2
                other.fit(other.lightning_module)
                assert other.global_step == 2 * trainer.global_step


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_copy_of_a_trainer_evaluates_alike_and_trains_on(ranks):
    run_on(ranks, check_copies)


@pytest.mark.parametrize("strategy", [ChainStrategy, lambda: ChainStrategy([Sharding()], exact_resume=True)])
def test_a_config_comes_back_as_it_went_in(strategy, tmp_path):
    config = OmegaConf.create({"size": 3, "model": {"width": "${size}"}, "names": ["a", "b"]})
    OmegaConf.set_struct(config, True)
    trainer = make_trainer(strategy(), max_steps=1)
    trainer.fit(Configured(config))
    trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    make_trainer(strategy(), max_steps=2).fit(Configured(config), ckpt_path=path)
    if path.is_file():
        loaded = Configured.load_from_checkpoint(path).hparams.config
        assert isinstance(loaded, DictConfig) and OmegaConf.is_struct(loaded.model)
        assert OmegaConf.to_container(loaded) == OmegaConf.to_container(config)


OWN_PROJECT = """
import sys

import chain_trainer
import trainer
from chain_trainer.blocks import Ema, Lamb
from {package} import Trainer
from {package}.demos.boring_classes import BoringModel


def fit(steps, path=None):
    strategy = chain_trainer.ChainStrategy([Ema()], exact_resume=True)
    run = Trainer(strategy=strategy, accelerator="cpu", max_steps=steps, logger=False, limit_val_batches=0)
    run.fit(BoringModel(), ckpt_path=path)
    run.save_checkpoint("last.ckpt")
    return run.strategy.chain.runtimes["ema"].counts


assert (fit(1), fit(3, "last.ckpt")) == ([1], [3])
assert trainer.MINE and not [name for name in sys.modules if name.startswith("trainer.")]
"""


def test_a_project_with_its_own_trainer_module_trains_and_resumes(tmp_path):
    (tmp_path / "trainer.py").write_text("MINE = True\n")
    (tmp_path / "main.py").write_text(OWN_PROJECT.format(package=NAME))
    done = subprocess.run(
        [sys.executable, "main.py"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr


def test_the_second_name_gives_the_same_classes():
    assert import_module("chain_trainer.blocks").Ema is Ema
    assert import_module("chain_trainer").ChainStrategy is ChainStrategy
